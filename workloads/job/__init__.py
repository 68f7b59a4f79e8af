"""The job file, validated. Each key is declared once, in one of its three parts, and is also a flag."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from workloads.job.placement import Placement
from workloads.job.recipe import Recipe
from workloads.job.source import Source

__all__ = ["Job"]

PATHS = ("model", "data", "eval_data", "store")
# These say how the result is computed and not what it is, so a resume may change them.
FREE_ON_RESUME = {"checkpoint_seconds", "examples", "precision", "computation", "sharding"}


class Job(Placement, Source, Recipe):
    """One fine-tune. A key that is left out takes the platform's default, then that of the place where it runs."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    """The job file's format."""

    @field_validator(*PATHS, mode="before")
    @classmethod
    def _is_text(cls, location: Any) -> Any:
        if not isinstance(location, str | os.PathLike):
            return location
        text = os.path.expanduser(location)  # noqa: PTH111 - Path would merge a URL's slashes
        if not text or text.startswith("~"):
            raise ValueError(f'"{text}" is in the home of a user who does not exist' if text else "it is empty")
        return text

    @classmethod
    def thaw(cls, settings: Mapping[str, Any]) -> Self:
        """Settings from a store, which a later release with more keys may have written."""
        return cls.model_validate(settings, extra="ignore")

    def identity(self, data_digest: str, weights: str | None) -> dict[str, Any]:
        """All that a checkpoint and the job that resumes from it must agree on."""
        shaping = self.model_dump(mode="json", include=(Recipe.model_fields.keys() - FREE_ON_RESUME) | {"seed"})
        return shaping | {"data": data_digest, "weights": weights}
