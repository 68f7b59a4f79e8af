"""Loading the base model."""

from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging


def load(folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device}, local_files_only=True)


def linear_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Each one's (outputs, inputs), by module name."""
    return {
        name: (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
