"""What trains, and in which precision."""

import gc
import os

import torch

from workloads.errors import JobError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def find(wanted: str) -> torch.device:
    """This worker's device, for a job's `device`: auto, cpu or cuda."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise JobError(
            f"the job needs a GPU, but torch {torch.__version__} {cause}. Check that nvidia-smi works there and that "
            f"the driver suits this torch, or train on the processor with --device cpu."
        )
    cards = torch.cuda.device_count()
    # Some launchers show each worker its own card alone.
    index = int(os.environ.get("LOCAL_RANK", 0)) if cards > 1 else 0
    if index >= cards:
        raise JobError(f"each worker needs a GPU of its own, and this machine has {cards}. Lower --workers.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def backend(device: torch.device) -> str:
    """The torch.distributed backend that workers on `device` talk through."""
    return _BACKENDS[device.type]


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def is_ampere_or_newer(device: torch.device) -> bool:
    """Whether it has bf16 and flash attention. torch.cuda.is_bf16_supported() says yes to a T4, which only emulates."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def precision(wanted: str, device: torch.device) -> str:
    """What a job's `precision` means on `device`."""
    if device.type == "cpu":
        return "fp32" if wanted == "auto" else wanted
    if is_ampere_or_newer(device):
        return "bf16" if wanted == "auto" else wanted
    if wanted == "bf16":
        raise JobError(f"a {name(device)} does not compute in bf16. Use --precision fp16, or leave it on auto.")
    return "fp16" if wanted == "auto" else wanted


def seed(device: torch.device, value: int) -> None:
    """Fixes what dropout draws next. torch.manual_seed does this for every kind of device, which takes a while."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(value)


def release(device: torch.device) -> None:
    """Hands back the memory of tensors that nothing refers to any more."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
