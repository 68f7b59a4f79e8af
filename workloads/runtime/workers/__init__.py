"""Runs one function on each of a task's workers: in this process, on Ray Train, or under torchrun."""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType

from workloads.config.placement import Placement
from workloads.runtime.workers import ray_train, torchrun
from workloads.runtime.workers.failures import WorkerLostError, with_plain_errors
from workloads.runtime.workers.ray_train import local_ray

__all__ = ["WorkerLostError", "all_have", "local_ray", "rank", "run"]


def rank() -> int:
    """Returns this worker's rank, inside a function that `run` called."""
    distributed = _distributed()
    return distributed.get_rank() if distributed else 0


def all_have(value: str) -> bool:
    """Returns whether every worker has called this with the same `value`."""
    if not (distributed := _distributed()):
        return True
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return len(set(values)) == 1


def run(function: Callable[[], None], placement: Placement) -> None:
    """Calls `function` on every worker, and waits for all of them.

    Args:
        function: What each worker calls. It must be picklable.
        placement: Where the job runs, and on how many workers.

    Raises:
        TuneyardError: The error that a worker raised, with its reason.
        WorkerLostError: If a worker's process or pod went away.
    """
    launcher = placement.launcher
    # Only a RayJob's one worker is in another pod than its head.
    if placement.workers == 0 or (placement.workers == 1 and not launcher.ray_cluster):
        with_plain_errors(function)
    elif launcher.torchrun:
        torchrun.run(function, placement)
    else:
        with contextlib.nullcontext() if launcher.ray_cluster else local_ray(placement.workers):
            ray_train.run(function, placement)


def _distributed() -> ModuleType | None:
    """Returns torch.distributed if this process is in a process group. It never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_initialized() else None
