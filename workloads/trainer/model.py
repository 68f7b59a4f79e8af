"""Loads a base model, and finds its parts. This is the only place that chooses a model's class."""

from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging
from transformers.utils.quantization_config import Mxfp4Config

from workloads.data.chat_template import PLAIN_TEMPLATE
from workloads.errors import InputError, JobError, require_extra
from workloads.trainer import hub_kernels, targets
from workloads.trainer.tensor_names import ADAPTER_WEIGHTS

_GPU_SHARE_FOR_WEIGHTS = 0.6
# These formats compute only with kernels from the hub, and MXFP4's has no backward pass.
_DEQUANTISED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def on(device: torch.device) -> dict[str, Any]:
    """Returns a placement for `load` that puts the whole model on `device`."""
    return {"device_map": {"": device}}


def spilling_from(device: torch.device) -> dict[str, Any]:
    """Returns a placement for `load` that offloads to RAM the layers that do not fit on `device`."""
    if device.type == "cpu":
        return on(device)
    room = int(_GPU_SHARE_FOR_WEIGHTS * torch.get_device_module(device).mem_get_info(device)[0])
    return {"device_map": "auto", "max_memory": {device.index: room, "cpu": psutil.virtual_memory().total}}


def tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Returns the tokenizer in `folder`, with the chat template that the rows were rendered in."""
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    loaded.chat_template = loaded.chat_template or PLAIN_TEMPLATE
    return loaded


def load(
    folder: Path, dtype: torch.dtype, quantize: str, placement: dict[str, Any], *, strict: bool = False
) -> PreTrainedModel:
    """Loads a model as the architecture that its checkpoint names. It makes no request and runs no downloaded code.

    Args:
        folder: The model's files.
        dtype: The precision to compute in. MXFP4 and FP8 weights are dequantised to it.
        quantize: "4bit" or "none".
        placement: From `on` or `spilling_from`.
        strict: Whether to refuse missing and unexpected tensors, which transformers initialises or ignores.

    Raises:
        JobError: With `strict`, the files and the architecture have different tensors.
        InputError: The files lack a weight matrix of the language model, which transformers would fill at random.
    """
    hub_kernels.disable()
    logging.disable_progress_bar()
    # cuDNN's attention plans anew for each shape, which takes longer than the pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    options = placement | _quantisation(config, quantize, dtype)
    model, found = _auto_class(config).from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, local_files_only=True, output_loading_info=True, **options
    )
    for kind in ("missing", "unexpected") if strict else ():
        if names := sorted(found[f"{kind}_keys"]):
            raise JobError(f"plain transformers finds {len(names)} {kind} tensors in the model, such as {names[0]}")
    matrices = {name for name, parameter in model.named_parameters() if parameter.ndim > 1}
    if lacking := sorted(filter(targets.is_in_language_model, matrices.intersection(found["missing_keys"]))):
        raise InputError(
            f"model: its files have no {lacking[0]}, so that weight would be random ({len(lacking)} missing in all). "
            "Use a complete copy of the model, with its own config.json."
        )
    for module in model.modules():
        # On such a CPU, evaluating would repack 4-bit weights into a form that cannot be trained through.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def adapter_keys(adapter: Path) -> list[str]:
    """Returns the names of the tensors in an adapter's folder."""
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return list(file.keys())


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the model's transformer blocks."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def linear_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Returns the (outputs, inputs) of each linear layer, by module name."""
    return {
        name: (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }


def _auto_class(config: PreTrainedConfig) -> Any:
    """AutoModelForCausalLM would take only the text part of some checkpoints, under names that vLLM does not know."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    has_causal_class = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if multimodal and (multimodal in (config.architectures or ()) or not has_causal_class):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _quantisation(config: PreTrainedConfig, quantize: str, dtype: torch.dtype) -> dict[str, Any]:
    stored = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if stored in _DEQUANTISED:
        return {"quantization_config": _DEQUANTISED[stored](dequantize=True)}
    if quantize == "none":
        return {}
    require_extra("train", "bitsandbytes")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": nf4}
