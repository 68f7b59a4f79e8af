"""Whether vLLM can run a model on the GPUs that an endpoint would get."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from queues import GpuModel
from workloads.artifacts import hub
from workloads.client.checks import memory
from workloads.data.encoder import config_of
from workloads.errors import InputError, Reason
from workloads.launchers.kubernetes.topology import Topology
from workloads.serving.engine import EngineSpec
from workloads.serving.vllm import MAX_SEQUENCES
from workloads.trainer.targets import Kind

USABLE_SHARE = 0.9
"""About the part of a GPU's memory that vLLM takes."""
SHORTEST_CONTEXT = 2048
"""An engine that cannot keep this many tokens is of no use."""
_NEVER_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
"""On a GPU without bf16 vLLM runs these model types in fp32, which its LoRA kernels do not take."""
_GPU_COUNTS = (2, 4, 8)


def require_suitable(pods: Topology, *, is_the_makers_image: bool) -> None:
    """Raises InputError if the engine of `pods` would get an accelerator on which it cannot or must not run.

    Args:
        pods: The endpoint's pods.
        is_the_makers_image: Whether the engine has vLLM's own image, which is built for NVIDIA's GPUs.
    """
    accelerator = pods.training.accelerator
    if accelerator.time_sliced:
        raise InputError(
            "vLLM takes nearly all of a GPU's memory, which the jobs on a time-sliced GPU share. "
            "Choose a --pool with whole GPUs, or with HAMi's slices."
        )
    if is_the_makers_image and accelerator.device != "cuda":
        raise InputError(
            f"vLLM's image needs an NVIDIA GPU, and the engine would get the accelerator {accelerator.name}. "
            "Choose another --pool, or give an --engine-image that is built for it.",
            Reason.IMAGE_UNSUITABLE,
        )


def require_room(spec: EngineSpec, gpu: GpuModel, gpus: int, environ: Mapping[str, str]) -> None:
    """Checks that an engine fits its GPUs. It reads only the model's config and the headers of its weights.

    Args:
        spec: The engine.
        gpu: The model of its GPUs.
        gpus: How many share the weights.
        environ: Variables that open the store and the hub.

    Raises:
        InputError: The engine could not start. A model that only the pods can read passes.
    """
    if hub.is_folder(spec.model) and not Path(spec.model).is_dir():
        return
    folder = hub.fetch(spec.model, spec.revision, weights=False, environ=environ).folder
    config = config_of(folder) | {"model_type": json.loads((folder / "config.json").read_bytes()).get("model_type")}
    shape = memory.shape_of(hub.tensor_shapes(spec.model, spec.revision, environ), config)
    if fault := refusal(spec, shape, config, gpu, gpus):
        raise InputError(fault)


def refusal(
    spec: EngineSpec, shape: memory.Shape | None, config: Mapping[str, Any], gpu: GpuModel, gpus: int
) -> str | None:
    """Returns why an engine for a model of this `shape` and `config` cannot run on `gpus` of a `gpu`, or None."""
    heads = config.get("num_attention_heads")
    key_heads = config.get("num_key_value_heads") or heads or 1

    def divides(count: int) -> bool:
        return not heads or not (heads % count or (key_heads % count and count % key_heads))

    if not divides(gpus):
        return (
            f"the {heads} attention heads and {key_heads} key heads of {spec.model} do not divide among {gpus} GPUs. "
            "Change --gpus."
        )
    in_fp32 = not gpu.bf16 and config.get("model_type") in _NEVER_IN_FP16
    if in_fp32 and spec.max_rank:
        return (
            f"vLLM serves adapters of {spec.model} only in bf16, which the {gpu.name} lacks. "
            "Choose a --pool with newer GPUs, or run `merge` and serve the merged model."
        )
    if shape is None:
        return None
    per_rank = sum(module.per_rank for module in shape.adaptable.values() if module.kind is Kind.LINEAR)
    adapters = per_rank * spec.max_rank * spec.max_adapters
    cache = 2 * shape.layers * shape.keys * SHORTEST_CONTEXT
    size = (shape.parameters + adapters + cache) * (4 if in_fp32 else 2) + _state_bytes(config) * MAX_SEQUENCES

    def needed(count: int) -> float:
        return (size / count / memory.GIB + memory.RUNTIME_GIB) / USABLE_SHARE

    if needed(gpus) <= gpu.memory_gib:
        return None
    enough = [count for count in _GPU_COUNTS if needed(count) <= gpu.memory_gib and divides(count)]
    options = [*(f"--gpus {count}" for count in enough[:1]), f"a --pool whose GPUs have {math.ceil(needed(gpus))} GiB"]
    return (
        f"serving {spec.model} takes at least {needed(gpus):.1f} GiB on each GPU, and the {gpu.name} has "
        f"{gpu.memory_gib:.0f}. What would fit: {'; or '.join(options)}."
    )


def _state_bytes(config: Mapping[str, Any]) -> int:
    """Returns the size of the cache block that vLLM needs for each sequence of a model with linear attention, or 0.

    A block has the states of as many layers as have full attention.
    """
    state = math.prod(config.get(f"linear_{key}") or 0 for key in ("num_value_heads", "key_head_dim", "value_head_dim"))
    layers = (config.get("layer_types") or []).count("full_attention")
    return int(layers * state * (4 if config.get("mamba_ssm_dtype") == "float32" else 2))
