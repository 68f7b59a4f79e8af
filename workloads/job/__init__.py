"""The job file, validated. Each key is declared once, here, and is also a flag."""

from typing import Literal

from workloads.job.placement import Placement
from workloads.job.recipe import Recipe
from workloads.job.source import Source

__all__ = ["Job"]


class Job(Placement, Source, Recipe):
    """One fine-tune. A key that is left out takes the platform's default, then that of the place where it runs."""

    version: Literal[1, "1"] = 1
    """The job file's format."""
