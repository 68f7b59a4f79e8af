"""Turns a step's rows into a gradient, in micro-batches that fit in memory."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from workloads.training import device as devices
from workloads.training.schedule import Rows, count_labels, deal
from workloads.training.team import Team
from workloads.training.weights import Weights


class Computation(Protocol):
    """A way to compute the loss."""

    prefix: int
    """How many tokens at the start of every row it computes only once."""

    def split(self, rows: Rows, tokens: int) -> list[Rows]:
        """Micro-batches that cost at most `tokens` each. A row that costs more is one by itself."""

    def loss(self, rows: Rows) -> Tensor:
        """The sum over one micro-batch's labels."""


class Engine:
    """Each worker is given all the rows, and computes its own share."""

    def __init__(self, computation: Computation, team: Team, tokens: int) -> None:
        self._computation, self._team, self._tokens = computation, team, tokens

    def backward(self, rows: Rows, weights: Weights, scale: float) -> Tensor:
        """Gives this worker's share of the rows' mean loss, and adds `scale` times its gradient to `weights`."""
        labels = count_labels(rows)

        def backward(batch: Rows) -> Tensor:
            loss = self._computation.loss(batch)
            weights.accumulate(loss * (scale / labels))
            return loss.detach()

        return self._sum(rows, backward) / labels

    @torch.no_grad()
    def mean_loss(self, rows: Rows) -> float:
        """Over the labels of all the rows."""
        return self._team.sum(float(self._sum(rows, self._computation.loss))) / count_labels(rows)

    def _sum(self, rows: Rows, compute: Callable[[Rows], Tensor]) -> Tensor:
        total = torch.zeros((), device=self._team.device)
        waiting = self._computation.split(deal(rows, self._team.size)[self._team.rank], self._tokens)
        while waiting:
            try:
                total += compute(waiting[0])
                del waiting[0]
                continue
            except torch.OutOfMemoryError:
                if len(waiting[0]) == 1:
                    raise
            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            devices.release(self._team.device)
            self._tokens //= 2
            waiting = self._computation.split([row for batch in waiting for row in batch], self._tokens)
        return total
