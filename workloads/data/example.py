"""Rows as training takes them. This module needs numpy alone, so that training runs without the readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """One conversation in tokens. Token `i` is a label where `trained[i]`; the first token never is."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]


@dataclass(frozen=True)
class Dataset:
    train: Sequence[Example]
    held_out: Sequence[Example]
    digest: str
    """SHA-256 over every token and label of both, in order. A run resumes only on the same digest."""
    counts: dict[str, int]
    """For the manifest: train_rows, eval_rows, and each kind of row that was dropped or cut on request."""
