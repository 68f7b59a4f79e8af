"""The job file, validated. Each key is declared once, in one of its three parts, and is also a flag."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from workloads.job.placement import Placement
from workloads.job.recipe import Recipe
from workloads.job.source import Source

__all__ = ["Job"]

# These say how the result is computed and not what it is, so a resume may change them.
FREE_ON_RESUME = {"checkpoint_seconds", "examples", "precision", "computation", "sharding"}


class Job(Placement, Source, Recipe):
    """One fine-tune. A key that is left out takes the platform's default, then that of the place where it runs."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    """The job file's format."""

    @classmethod
    def thaw(cls, settings: Mapping[str, Any]) -> Self:
        """Settings from a store, which a later release with more keys may have written."""
        return cls.model_validate(settings, extra="ignore")

    def identity(self, data_digest: str) -> dict[str, Any]:
        """All that a checkpoint and the job that resumes from it must agree on."""
        shaping = self.model_dump(mode="json", include=(Recipe.model_fields.keys() - FREE_ON_RESUME) | {"seed"})
        return shaping | {"data": data_digest}
