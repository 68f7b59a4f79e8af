"""DPO, in TRL's trainer: an adapter learns to prefer each pair's chosen answer more than the starting model does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import datasets
import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from trl import DPOConfig, DPOTrainer

from workloads.data.example import Example, largest
from workloads.trainer.contract import Assignment, Outcome
from workloads.trainer.fast import packing
from workloads.trainer.methods import trl_run
from workloads.trainer.methods.fast_steps import Batch, FastGradient, FastSteps, MicroBatch
from workloads.trainer.process_group import ProcessGroup


def train(work: Assignment, group: ProcessGroup) -> Outcome | None:
    """Trains an adapter on the pairs in `work`. Returns the outcome on rank 0 of `group`, and None on other ranks."""
    return trl_run.train(work, group, _trainer, _longest_row)


class _Trainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Returns `dataset` as it is, since the pairs already have the tokens that `check` showed."""
        return dataset


class _FastTrainer(_Trainer, FastSteps):
    def __init__(self, fast: FastGradient, model: PeftModel, **arguments: Any) -> None:
        # Copied before a checkpoint is loaded into the adapter.
        self._fast, self._start = fast, {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
        super().__init__(model, **arguments)

    def take_gradient(self, batches: tuple[Batch, ...]) -> Tensor:
        pairs = [pair for batch in batches for pair in _pairs(batch)]
        # TRL takes the mean of its micro-batches' means, and an epoch's last one may be short.
        sizes = [len(batch["input_ids"]) // 2 for batch in batches]
        shares = torch.tensor([1 / (size * len(sizes)) for size in sizes for _ in range(size)], device=self.args.device)

        def split(tokens: int) -> Iterator[MicroBatch]:
            for chosen in packing.split_pairs(pairs, tokens):
                rows = [row for index in chosen for row in pairs[index]]
                yield MicroBatch(rows, partial(self._loss, self._reference_losses(rows), shares[chosen]))

        tokens = sum(batch["attention_mask"].sum() for batch in batches)
        self._total_train_tokens += int(self.accelerator.reduce(tokens, "sum"))
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return self._fast.take([row for pair in pairs for row in pair], split)

    def _loss(self, reference: Tensor, shares: Tensor, losses: Tensor) -> Tensor:
        chosen_gain, rejected_gain = (reference - losses).view(-1, 2).unbind(1)
        return -(F.logsigmoid(self.beta * (chosen_gain - rejected_gain)) * shares).sum()

    def _reference_losses(self, rows: list[Example]) -> Tensor:
        with torch.no_grad(), _with_values(self._start):
            return self._fast.computation.row_losses(rows)


@contextmanager
def _with_values(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Returns a context in which each parameter has the given value. Nothing is copied."""
    own = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in own.items():
            parameter.data = value


def _pairs(batch: Batch) -> Iterator[tuple[Example, Example]]:
    """TRL's batch has all chosen rows and then all rejected ones, padded on the right."""
    columns = (batch["input_ids"].int(), batch["completion_mask"].bool(), batch["attention_mask"].sum(1))
    rows = [
        Example(ids[:length], trained[:length])
        for ids, trained, length in zip(*(column.cpu().numpy() for column in columns), strict=True)
    ]
    return zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True)


def _longest_row(work: Assignment) -> Example:
    return max(chain(largest(work.data.train), largest(work.data.rejected)), key=lambda row: len(row.ids))


def _trainer(setup: trl_run.Setup) -> DPOTrainer:
    data = setup.work.data

    def collate(pairs: list[dict[str, int]]) -> dict[str, torch.Tensor]:
        rows = [side[pair["pair"]] for side in (data.train, data.rejected) for pair in pairs]
        columns: dict[str, list[Any]] = {
            "input_ids": [row.ids for row in rows],
            "attention_mask": [[1] * len(row.ids) for row in rows],
            "completion_mask": [row.trained for row in rows],
        }
        return {
            name: pad_sequence([torch.tensor(values).long() for values in column], batch_first=True)
            for name, column in columns.items()
        }

    build = partial(_FastTrainer, setup.fast) if setup.fast else _Trainer
    return build(
        setup.peft,
        args=setup.config(DPOConfig, setup.rows, 2 * setup.longest, beta=setup.work.job.dpo_beta, max_length=None),
        train_dataset=datasets.Dataset.from_dict({"pair": range(len(data.train))}),
        data_collator=collate,
        processing_class=setup.tokenizer,
    )
