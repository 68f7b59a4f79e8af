"""Examples on disk, four bytes a token, so that memory does not grow with them."""

import hashlib
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np

from workloads.data.example import Example

_TOKEN = np.dtype("<i4")


class Shelf(Sequence[Example]):
    """It holds no open file, so it can be sent to another process on the same machine."""

    def __init__(self, path: Path | None) -> None:
        """With no path the examples are measured and not kept."""
        self._path = path
        self._ends = array("q", [0])
        self.labels = 0
        self.digest = b""
        if path:
            path.write_bytes(b"")

    def extend(self, examples: Sequence[Example]) -> None:
        # A trained token is stored as its complement, which is negative.
        packed = [np.where(trained, ~ids, ids).astype(_TOKEN).tobytes() for ids, trained in examples]
        for example, tokens in zip(examples, packed, strict=True):
            self._ends.append(self._ends[-1] + len(example.ids))
            self.labels += int(example.trained.sum())
            self.digest = hashlib.sha256(self.digest + tokens).digest()
        if self._path:
            with self._path.open("ab") as file:
                file.writelines(packed)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        assert self._path, "these examples were only measured"
        index = range(len(self))[index]
        start, end = self._ends[index], self._ends[index + 1]
        tokens = np.fromfile(self._path, _TOKEN, count=end - start, offset=start * _TOKEN.itemsize)
        return Example(np.where(tokens < 0, ~tokens, tokens), tokens < 0)
