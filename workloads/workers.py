"""Runs one function on each of a task's workers: in this process for a single one, and on Ray Train otherwise."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from workloads.errors import JobError, TuneyardError, UnavailableError
from workloads.job.placement import Placement

# A worker's first imports can be slow, on a cold disk. Ray Train's own limit is 60 s.
WORKER_START_SECONDS = 600
FIRST_ALL_REDUCE_SECONDS = 180.0


class WorkerLostError(UnavailableError):
    """A worker's process or pod went away. KubeRay replaces a pod."""


def rank() -> int:
    """This worker's number, in a function that `run` called."""
    distributed = sys.modules.get("torch.distributed")
    return distributed.get_rank() if distributed and distributed.is_initialized() else 0


def run(function: Callable[[], None], placement: Placement) -> None:
    """Raises the TuneyardError that a worker raised, or WorkerLostError."""
    if placement.workers == 0 or (placement.workers == 1 and placement.target == "local"):
        _with_plain_errors(function)
        return
    with _local_ray(placement.workers) if placement.target == "local" else contextlib.nullcontext():
        _on_ray_train(function, placement)


def first_all_reduce(device: str, seconds: float = FIRST_ALL_REDUCE_SECONDS) -> None:
    """Where cards claim a direct link that does not work, this hangs, and torch would wait half an hour."""
    import torch

    from workloads.training.device import find

    place, failures = find(device), []

    def reduce() -> None:
        try:
            total = torch.ones(1, device=place)
            torch.distributed.all_reduce(total)
            total.item()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=reduce, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise JobError(
            f"the workers' first all-reduce did not finish in {seconds:g} s. Consumer GPUs often need peer-to-peer "
            "turned off: pass --env NCCL_P2P_DISABLE=1. Between nodes, check that pods may reach each other's ports."
        )
    if failures:
        raise failures[0]


def _with_plain_errors(function: Callable[[], None]) -> None:
    """Sorts any other failure into one that would recur and one that may not."""
    try:
        function()
    except TuneyardError:
        raise
    except Exception as error:
        lost_peer = type(error).__name__.startswith("Dist") or "gloo/transport" in str(error)
        failure = (WorkerLostError if lost_peer else JobError)(f"{type(error).__name__}: {error}")
        failure.add_note(traceback.format_exc())  # a note survives the way from a worker to the head; a cause does not
        raise failure from None


def _on_ray_train(function: Callable[[], None], placement: Placement) -> None:
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(WORKER_START_SECONDS))
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.config import FailureConfig

    uses_gpus = _uses_gpus(placement)
    if placement.target != "local":
        _await_pods(placement)
        if uses_gpus:
            _require_gpus(placement.workers)

    def work() -> None:
        first_all_reduce("cuda" if uses_gpus else "cpu")
        function()

    with tempfile.TemporaryDirectory() as unused:  # checkpoints go to our store, but Ray Train wants a folder
        trainer = TorchTrainer(
            lambda: _with_plain_errors(work),
            scaling_config=ScalingConfig(num_workers=placement.workers, use_gpu=uses_gpus),
            run_config=RunConfig(storage_path=unused, failure_config=FailureConfig(controller_failure_limit=0)),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            raise _first_cause(list(getattr(error, "worker_failures", {}).values()) or [error]) from None


def _await_pods(placement: Placement) -> None:
    """KubeRay's start-up deadline has lapsed by now, and a lost pod may find no node while the others idle."""
    import ray

    ray.init(ignore_reinit_error=True, logging_level=logging.WARNING)
    give_up = time.monotonic() + placement.startup_minutes * 60
    while ray.cluster_resources().get("CPU", 0) < placement.workers:  # each pod offers one for each of its workers
        if time.monotonic() > give_up:
            raise UnavailableError(f"a lost worker was not replaced within {placement.startup_minutes:g} minutes")
        time.sleep(1)


def _require_gpus(count: int) -> None:
    """Ray believes the number of GPUs that it was told, and Ray Train would start its workers again and again."""
    import ray

    def fault() -> str:
        from workloads.training.device import find

        try:
            find("cuda")
        except JobError as error:
            return str(error)
        return ""

    ask = ray.remote(num_gpus=1, scheduling_strategy="SPREAD")(fault)
    try:
        faults = ray.get([ask.remote() for _ in range(count)], timeout=WORKER_START_SECONDS)
    except (ray.exceptions.GetTimeoutError, ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError):
        raise WorkerLostError("a worker was lost") from None
    if found := next(filter(None, faults), None):
        raise JobError(found)


def _uses_gpus(placement: Placement) -> bool:
    if placement.device != "auto" or placement.target != "local":
        return placement.device == "cuda"
    import torch

    return torch.cuda.is_available()


def _first_cause(failures: list[Exception]) -> TuneyardError:
    """When one worker fails, the others lose their peer: the failure that would recur is the cause."""
    ours = [failure for failure in failures if isinstance(failure, TuneyardError)]
    if ours:
        return min(ours, key=lambda each: (isinstance(each, WorkerLostError), isinstance(each, UnavailableError)))
    if any("running low on memory" in str(failure) for failure in failures):
        return JobError("a worker ran out of main memory. Give it more with --memory, or use fewer workers.")
    lost = WorkerLostError("a worker was lost")
    lost.add_note("\n".join(map(str, failures)))
    return lost


@contextlib.contextmanager
def _local_ray(workers: int) -> Iterator[None]:
    """A Ray of our own that asks nothing of the network, and takes orders only from this process."""
    threads = max(1, (os.cpu_count() or 1) // workers)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1/",  # Ray would report even that reporting is off
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this makes the node's address loopback
        RAY_AUTH_MODE="token",  # one listener binds every interface all the same
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_DEDUP_LOGS_SKIP_REGEX="State API may be temporarily unavailable",  # that is the dashboard, which is off
        RAY_worker_niceness="0",  # training is what the user is waiting for
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
    )
    import ray

    own_home = str(Path.home())
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home, Ray's head queries the clouds' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = home
        try:
            ray.init(
                "local",
                num_cpus=workers + 1,
                object_store_memory=100 << 20,  # nothing large passes through it
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": own_home}},  # workers need the user's logins and model cache
            )
        finally:
            os.environ["HOME"] = own_home
        try:
            yield
        finally:
            ray.shutdown()
