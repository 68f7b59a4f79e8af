"""The plain computation: rows padded to one length and given to the model as they are. It is the reference."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from workloads.data.example import Example
from workloads.training.schedule import Rows


class Plain:
    prefix = 0

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._device = model, device

    def split(self, rows: Rows, tokens: int) -> list[Rows]:
        """Rows of like length go together, so that little is padding."""
        batches: list[list[Example]] = []
        for row in sorted(rows, key=lambda row: -len(row.ids)):
            if batches and (len(batches[-1]) + 1) * len(batches[-1][0].ids) <= tokens:
                batches[-1].append(row)
            else:
                batches.append([row])
        return list(batches)

    def loss(self, rows: Rows) -> Tensor:
        ids = self._padded([row.ids.astype(np.int64) for row in rows])
        real = self._padded([np.ones(len(row.ids), np.int64) for row in rows])
        trained = self._padded([row.trained for row in rows])[:, 1:]
        logits = self._model(input_ids=ids, attention_mask=real, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1][trained].float(), ids[:, 1:][trained], reduction="sum")

    def _padded(self, arrays: list[np.ndarray]) -> Tensor:
        longest = max(map(len, arrays))
        return torch.from_numpy(np.stack([np.pad(a, (0, longest - len(a))) for a in arrays])).to(self._device)
