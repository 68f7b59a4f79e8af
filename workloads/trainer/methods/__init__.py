"""The entry point of training, for every method. A method's libraries are imported only if it is chosen."""

import pkgutil

import torch

from workloads.config.methods import METHODS
from workloads.errors import JobError, Reason
from workloads.trainer import device as devices
from workloads.trainer import heap, hub_kernels
from workloads.trainer.contract import Assignment, Outcome
from workloads.trainer.process_group import ProcessGroup


def train(work: Assignment) -> Outcome | None:
    """Trains with the job's method, or searches among its candidates. Every worker must call this.

    Args:
        work: The job, its model and rows, and where to write.

    Returns:
        The outcome on rank 0, which also writes the result and its tokenizer into `work.out`. None on other ranks.

    Raises:
        JobError: The model does not fit in memory, or training diverged.
    """
    job, method = work.job, METHODS[work.job.method]
    device = devices.find(job.device)
    hub_kernels.disable()
    if device.type == "cpu":
        heap.keep_freed_memory()
    trainer = "workloads.trainer.search:train" if work.candidates else f"{__package__}.{method.trainer}"
    try:
        return pkgutil.resolve_name(trainer)(work, ProcessGroup.current(device))
    except torch.OutOfMemoryError as error:
        advice = "more --workers" if job.sharding == "fsdp" else method.out_of_memory_advice
        raise JobError(
            f"{job.model} does not fit in the memory of {devices.name(device)}. "
            f"Use {advice}, a lower --max-length or a larger GPU.",
            Reason.OUT_OF_MEMORY,
        ) from error
    finally:
        devices.release(device)
