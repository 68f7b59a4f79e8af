"""Fine-tuning jobs: their settings, data, training, storage and launchers."""
