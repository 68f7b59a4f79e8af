"""`python -m workloads.runtime.warm_up job.json`: what a worker's pod does while its Ray is still starting.

Nothing depends on it. A worker finds the work done, waits for it, or does it again and reports the failure.
"""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

from workloads.artifacts import hub
from workloads.config.kinds import TrainSpec
from workloads.runtime.attempt import Attempt
from workloads.runtime.kinds.train import with_start_from_applied


def main(path: str) -> None:
    """Fetches the base model of the job.json at `path`, and compiles the modules that were just installed."""
    attempt = Attempt.read(path)
    with ThreadPoolExecutor(1) as beside:  # once the main thread has ended, the hub's library can start no download
        if isinstance(attempt.spec, TrainSpec):
            beside.submit(_fetch_model, attempt)
        if attempt.job.install:
            importlib.import_module("workloads.trainer.model")


def _fetch_model(attempt: Attempt[TrainSpec]) -> None:
    job = with_start_from_applied(attempt)
    if not hub.is_folder(job.model):
        hub.fetch(job.model, job.revision, weights=True)


if __name__ == "__main__":
    main(sys.argv[1])
