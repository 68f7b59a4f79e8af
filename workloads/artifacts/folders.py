"""The folders at the top of a store that Tuneyard writes to."""

RUNS, HISTORY, ALIASES, ENDPOINTS = "runs", "history", "aliases", "endpoints"
# Apart, because readers of lora/ expect an adapter.
ADAPTERS, MODELS = "lora", "models"
PREDICTIONS, STAGED, SMOKE, UPLOADS = "predictions", "staged", "smoke", "uploads"

RESERVED = frozenset({RUNS, HISTORY, ALIASES, ENDPOINTS, ADAPTERS, MODELS, PREDICTIONS, STAGED, SMOKE, UPLOADS})
"""No dataset may take one of these names."""
