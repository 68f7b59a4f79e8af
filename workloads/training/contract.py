"""What a training method is given and what it returns. Imports no torch, so that any layer can use these types."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}
"""By precision, how far a reproduced held-out loss may be from training's: an absolute difference, in nats per label.

The two differ by rounding alone, since they batch the rows differently and PEFT computes the adapter in fp32.
"""


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float
    learning_rate: float
    rows_per_second: float
    seconds_left: float


class Checkpoints(Protocol):
    """Somewhere to keep checkpoints. A checkpoint is a folder whose content only the method understands."""

    def restore(self) -> Path | None:
        """A local copy of the newest complete checkpoint. Every rank calls it, before any rank saves."""

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """Rank 0 only. Has `write` fill an empty folder, and returns while that folder uploads."""


class Reporter(Protocol):
    """Somewhere to report. Only rank 0 reports."""

    def progress(self, progress: Progress) -> None: ...

    def note(self, text: str) -> None:
        """One line for the user and the log."""


@dataclass(frozen=True)
class Answer:
    prompt: str
    expected: str
    before: str
    after: str


@dataclass(frozen=True)
class Outcome:
    loss_before: float
    loss_after: float
    steps: int
    rows_per_second: float
    precision: str
    """fp32, bf16 or fp16: what `auto` became."""
    device: str
    """The card's name, or cpu."""
    answers: list[Answer]
    layers: dict[str, tuple[int, int]]
    """The base model's linear layers by module name, as (outputs, inputs): verification needs no model with these."""
