"""Finds the device that a worker trains on, and the precision that it trains in."""

import gc
import importlib.util
import os

import torch

from workloads.errors import JobError
from workloads.trainer import heap

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def present() -> str:
    """Returns the kind of device that "auto" means on this machine."""
    return next((kind for kind in ("cuda", "npu") if not _absence(kind)), "cpu")


def find(wanted: str) -> torch.device:
    """Returns this worker's device, and makes it the current one.

    Args:
        wanted: The job's `device`: auto, cpu, cuda or npu.

    Raises:
        JobError: The machine has no such device, or too few for its workers.
    """
    kind = present() if wanted == "auto" else wanted
    if kind == "cpu":
        return torch.device("cpu")
    if absence := _absence(kind):
        raise JobError(f"{absence}, or train on the CPU with --device cpu.")
    module = torch.get_device_module(kind)
    count = module.device_count()
    # Some launchers show each worker its own GPU alone.
    index = int(os.environ.get("LOCAL_RANK", 0)) if count > 1 else 0
    if index >= count:
        raise JobError(f"each worker needs a GPU of its own, and this machine has {count}. Lower --workers.")
    module.set_device(index)
    return torch.device(kind, index)


def backend(device: torch.device) -> str:
    """Returns the torch.distributed backend for workers on `device`."""
    return _BACKENDS[device.type]


def name(device: torch.device) -> str:
    """Returns the name of the GPU `device`, or "cpu"."""
    return device.type if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)


def is_ampere_or_newer(device: torch.device) -> bool:
    """Returns whether `device` has bf16 and flash attention.

    torch.cuda.is_bf16_supported() will not do: it is true on a T4, which only emulates bf16.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def precision(wanted: str, device: torch.device) -> str:
    """Returns the precision that a job's `wanted` one means on `device`: fp32, bf16 or fp16.

    Raises:
        JobError: The job wants bf16, and the GPU does not support it.
    """
    if device.type == "cpu":
        return "fp32" if wanted == "auto" else wanted
    if torch.get_device_module(device).is_bf16_supported() if device.type == "npu" else is_ampere_or_newer(device):
        return "bf16" if wanted == "auto" else wanted
    if wanted == "bf16":
        raise JobError(f"a {name(device)} does not compute in bf16. Use --precision fp16, or leave it on auto.")
    return "fp16" if wanted == "auto" else wanted


def seed(device: torch.device, value: int) -> None:
    """Seeds the random generator of `device` with `value`. torch.manual_seed is slower, since it seeds every device."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(value)
    else:
        torch.get_device_module(device).default_generators[device.index].manual_seed(value)


def release(device: torch.device) -> None:
    """Frees the memory on `device` of tensors that are no longer referenced."""
    gc.collect()
    if device.type == "cpu":
        heap.trim()
    else:
        torch.get_device_module(device).empty_cache()


def _absence(kind: str) -> str:
    """Returns why there is no device of this `kind` and what to check, or "" if there is one."""
    if kind == "cuda":
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        fix = "Check that nvidia-smi works there and that the driver suits this torch"
        return "" if torch.cuda.is_available() else f"the job needs a GPU, but torch {torch.__version__} {cause}. {fix}"
    if importlib.util.find_spec("torch_npu") is None:
        return "the job needs an NPU, but there is no torch_npu. Use an image that has CANN and torch_npu"
    try:
        importlib.import_module("torch_npu")  # which gives torch the device, and the hccl backend
    except (ImportError, OSError) as error:
        fix = "Check that the image has CANN's set_env.sh, and that the pod has Ascend's runtime"
        return f"the job needs an NPU, but torch_npu cannot be imported ({error}). {fix}"
    found = torch.get_device_module("npu").is_available()
    return "" if found else "the job needs an NPU, but torch_npu sees none. Check that npu-smi info works there"
