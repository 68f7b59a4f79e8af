"""Takes the gradient of a TRL trainer's step with the fast computation.

TRL still orders the rows, runs the optimiser and writes the checkpoints. So a checkpoint does not depend on which
computation wrote it, and a model that the fast one does not suit trains with TRL alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, Trainer

from workloads.data.example import Example
from workloads.trainer import adapter, memory
from workloads.trainer import device as devices
from workloads.trainer.backends import BackendSelector
from workloads.trainer.engine import Backend
from workloads.trainer.fast import packing
from workloads.trainer.fast.computation import Fast
from workloads.trainer.process_group import ProcessGroup
from workloads.trainer.schedule import Rows, common_prefix
from workloads.trainer.weights import Replicated

Batch = dict[str, Tensor]
"""One of TRL's micro-batches."""


class MicroBatch(NamedTuple):
    """Rows that pass through the model together, and their part of the step's loss."""

    rows: Rows
    objective: Callable[[Tensor], Tensor]
    """Is given each row's loss, summed over its labels, and returns that part."""


class FastGradient:
    """Computes the gradient of the adapter of `model`, summed over the workers of `group`.

    Args:
        model: The model, whose adapter is in fp32.
        group: The workers.
        note: Tells the user when the fast computation cannot be used, or takes smaller passes.
    """

    def __init__(self, model: PreTrainedModel, group: ProcessGroup, note: Callable[[str], None]) -> None:
        self._model, self._group, self._note = model, group, note
        self._weights = Replicated(model, torch.float32, group)
        self._weights.optimiser.state.clear()  # TRL has moments of its own
        self.computation = Fast(model, group.device)
        self._budget = memory.budget(model, group.device, all_logits=False)

    @staticmethod
    def suits(model: PreTrainedModel, precision: str) -> bool:
        """Returns whether the check covers all of TRL's step for `model` in `precision`.

        It covers plain LoRA, and neither a loss that balances experts nor the loss scale that TRL keeps in fp16.
        """
        balances_experts = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
        return precision != "fp16" and adapter.is_plain_lora(model) and not balances_experts

    def passes_check(self, longest: Example, other: Example) -> bool:
        """Returns whether every worker's gradient agrees with the plain one. Every worker must call this.

        Args:
            longest: The run's longest row.
            other: Any row.
        """
        selector = BackendSelector(self._model, self._weights, self._group, 1, self._note)
        return selector.agrees_by_row(self.computation, longest, other)

    @property
    def backend(self) -> Backend:
        """The fast computation, for validation."""
        return Backend("the fast computation", self.computation, self._budget)

    def take(self, rows: Rows, split: Callable[[int], Iterator[MicroBatch]], temperature: float = 1) -> Tensor:
        """Sets the `grad` of each trained parameter. Every worker must call this.

        Args:
            rows: This worker's rows of the step.
            split: Yields those rows in micro-batches of at most so many tokens.
            temperature: Divides the logits.

        Returns:
            The step's loss. It and the gradient are means over the workers.
        """
        self._model.eval()  # no dropout, and no gradient checkpointing but ours
        while (loss := self._accumulate(rows, split, temperature)) is None:
            devices.release(self._group.device)
            self._note(f"Out of memory: going on with at most {self._budget.fits:,} tokens at a time.")
        self._model.train()
        total, _, _ = self._weights.combine(loss, False)
        for name, gradient in self._weights.gradients().items():
            self._model.get_parameter(name).grad = gradient
        return torch.tensor(total / self._group.size, device=self._group.device)

    def _accumulate(
        self, rows: Rows, split: Callable[[int], Iterator[MicroBatch]], temperature: float
    ) -> Tensor | None:
        """Returns this worker's loss. If memory runs out, it lowers the budget and returns None."""
        self._weights.clear()
        loss, factor = (torch.full((), float(value), device=self._group.device) for value in (0, 1 / self._group.size))
        for batch, objective in split(self._budget.tokens(common_prefix(rows))):
            tokens = packing.shape_of(packing.group_by_prefix(batch)).tokens
            outgrown = tokens > self._budget.fits
            try:
                with memory.recomputing(self._model, needed=outgrown):
                    loss += self.computation.backward_by_row(batch, self._weights, objective, factor, temperature)
            except torch.OutOfMemoryError:
                if outgrown:
                    raise
                self._budget = replace(self._budget, fits=tokens // 2)
                return None
        return loss


class FastSteps(Trainer):
    """Collects a step's micro-batches, so that all their rows can share prefixes. List it after TRL's trainer."""

    _collected: tuple[Batch, ...] = ()

    def take_gradient(self, batches: tuple[Batch, ...]) -> Tensor:
        """Sets the gradient to that of the loss of a step's `batches`, and returns that loss."""
        raise NotImplementedError

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Tensor:  # type: ignore[override]
        """Returns zero for all but a step's last micro-batch, for which it does the work of the whole step."""
        model.train()
        self._collected += (self._prepare_inputs(inputs),)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._collected = self._collected, ()
        return self.take_gradient(batches)
