"""One module for each kind of job. Its `main(path)` runs the job.json at `path`, and returns the exit status."""

import importlib
from pathlib import Path

from workloads.artifacts.runs import FrozenJob
from workloads.config.kinds import KINDS


def main(path: str) -> int:
    """Runs the job.json at `path`, whatever its kind, and returns the exit status."""
    kind = KINDS[FrozenJob.model_validate_json(Path(path).read_bytes()).kind]
    return int(importlib.import_module(f"{__name__}.{kind.module}").main(path))
