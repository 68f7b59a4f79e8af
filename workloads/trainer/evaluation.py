"""Loads and measures a finished result as its users will: with plain transformers and PEFT."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from accelerate.utils import align_module_device
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from workloads.data.example import ValidationSet
from workloads.errors import InputError, JobError
from workloads.trainer import adapter, new_tokens, stopping
from workloads.trainer import device as devices
from workloads.trainer import model as models
from workloads.trainer.backends import plain_backend
from workloads.trainer.contract import EvaluationResults, is_adapter
from workloads.trainer.engine import Engine
from workloads.trainer.evaluator import Evaluator
from workloads.trainer.process_group import ProcessGroup
from workloads.trainer.schedule import Rows, count_labels

if TYPE_CHECKING:
    from workloads.config.job import Job

# Enough for a standard error, and few enough that rows are still batched.
_GROUPS = 32


def load(
    job: "Job", base: Path, result: Path | None, precision: str, device: torch.device, *, offload: bool = False
) -> PreTrainedModel:
    """Loads a result for inference.

    Args:
        job: Says whether to quantize the model.
        base: The base model's folder.
        result: The folder of an adapter or a whole model. With None, the base is loaded alone.
        precision: fp32, bf16 or fp16.
        device: Where to compute.
        offload: Whether layers that do not fit on the GPU stay in RAM. They also do for a job that shards its model,
            since one GPU cannot hold that.

    Returns:
        The model in evaluation mode, with any adapter attached.

    Raises:
        JobError: If the result does not load, or has tensors that would be ignored.
        InputError: If the adapter is a learned prompt.
    """
    placement = models.spilling_from(device) if offload or job.sharding != "none" else models.on(device)
    if result and not is_adapter(result):
        return models.load(result, devices.DTYPES[precision], job.quantize, placement, strict=True).eval()
    model = models.load(base, devices.DTYPES[precision], job.quantize, placement)
    if result:
        peft = adapter.attach(model, result, max_memory=placement.get("max_memory"))
        if peft.active_peft_config.is_prompt_learning:  # it lives in PEFT's wrapper, so `model` would be the base
            raise InputError("the adapter is a learned prompt. Only adapters that change layers, like LoRA, can run.")
    return model.eval()


def reproduce(
    job: "Job",
    base: Path,
    result: Path | None,
    examples: Rows,
    precision: str,
    *,
    offload: bool = False,
    afterwards: Callable[[PreTrainedModel], None] = lambda model: None,
) -> float:
    """Returns the mean loss on `examples`, computed by this worker alone.

    `afterwards` is given the model, so that it need not be loaded twice. The other arguments are those of `load`.
    """
    group = ProcessGroup(devices.find(job.device))
    try:
        model = load(job, base, result, precision, group.device, offload=offload)
        if result is None:
            make_room(model, max(int(example.ids.max()) for example in examples))
        loss = plain_engine(model, group).mean_loss(examples)
        afterwards(model)
        return loss
    finally:
        devices.release(group.device)


def compare(
    job: "Job", base: Path, result: Path, validation: ValidationSet, note: Callable[[str], None]
) -> tuple[EvaluationResults, EvaluationResults]:
    """Evaluates a result and its base model on the same rows. Every worker must call it.

    Args:
        job: Says where and how to compute.
        base: The base model's folder, with the tokenizer that encoded `validation`.
        result: The folder of an adapter or a whole model.
        validation: The rows.
        note: Shows a line to the user.

    Returns:
        The base model's evaluation results, and then the result's.
    """
    group = ProcessGroup.current(devices.find(job.device))
    precision, tokenizer = devices.precision(job.precision, group.device), models.tokenizer(base)

    def evaluate(model: PreTrainedModel, before: EvaluationResults | None) -> EvaluationResults:
        return Evaluator(job, validation, model, tokenizer, plain_engine(model, group), group, note).evaluate(before)

    devices.release(group.device)
    model = load(job, base, None, precision, group.device)
    new_tokens.add(model, base)
    if not (job.traits.full_weights or adapter.trains_whole_head(result)):  # those learn the template's own end token
        validation = _with_the_trained_end_token(validation, model, tokenizer)
    make_room(model, len(tokenizer) - 1)
    before = evaluate(model, None)
    del model
    devices.release(group.device)
    return before, evaluate(load(job, base, result, precision, group.device), before)


class Measured(NamedTuple):
    """What `measure_alone` finds."""

    losses: list[list[float]]
    """For each set of rows, one figure for each group of them. Their mean is the set's loss per label."""
    results: EvaluationResults | None


def measure_alone(
    job: "Job", base: Path, result: Path, row_sets: Sequence[Rows], validation: ValidationSet | None, precision: str
) -> Measured:
    """Measures a result on this worker alone, finely enough to tell a difference from noise.

    Args:
        job: Says where and how to compute.
        base: The base model's folder, with the tokenizer that encoded `validation`.
        result: The folder of an adapter or a whole model.
        row_sets: The rows to take the loss on.
        validation: Rows to answer and to rank as well, if any.
        precision: fp32, bf16 or fp16.

    Returns:
        The losses on `row_sets`, and the evaluation results if `validation` is given.

    Raises:
        JobError: If the result does not load, or lacks some of the rows' tokens.
    """
    group = ProcessGroup(devices.find(job.device))
    try:
        model = load(job, base, result, precision, group.device)
        largest_token = max(int(example.ids.max()) for rows in row_sets for example in rows)
        if largest_token >= adapter.vocabulary_size(model):
            raise JobError("one of them has tokens that the other lacks")
        engine, results = plain_engine(model, group), None
        if validation:
            results = Evaluator(
                job, validation, model, models.tokenizer(base), engine, group, lambda _: None
            ).evaluate()
        return Measured([_grouped_losses(engine, rows) for rows in row_sets], results)
    finally:
        devices.release(group.device)


def probe_logits(base: Path, result: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs a base model and its result over a few arbitrary tokens, on the CPU and in the base's own precision.

    Args:
        base: The base model's folder.
        result: The folder of an adapter or a whole model.

    Returns:
        The logits of the base and of the result, for the tokens that both have.
    """
    dtype = AutoConfig.from_pretrained(base, trust_remote_code=False, local_files_only=True).dtype or torch.float32
    tokens, placement = torch.arange(16)[None], models.on(torch.device("cpu"))
    model = models.load(base, dtype, "none", placement)
    with torch.no_grad():
        before = model(input_ids=tokens).logits
        if is_adapter(result):
            after = adapter.attach(model, result)(input_ids=tokens).logits
        else:
            del model
            after = models.load(result, dtype, "none", placement, strict=True)(input_ids=tokens).logits
    shared = min(before.shape[-1], after.shape[-1])
    return before[..., :shared], after[..., :shared]


def plain_engine(model: PreTrainedModel, group: ProcessGroup) -> Engine:
    """Returns an engine that runs `model` on the workers of `group` with the plain computation only."""
    return Engine(model, [plain_backend(model, group.device)], group)


def make_room(model: PreTrainedModel, largest_token: int) -> None:
    """Lets a base `model` read rows with the tokens that its result added, up to the id `largest_token`."""
    adapter.resize_vocabulary(model, max(largest_token + 1, adapter.vocabulary_size(model)))


def _grouped_losses(engine: Engine, rows: Rows) -> list[float]:
    count = min(len(rows), _GROUPS)
    groups = [[rows[index] for index in range(first, len(rows), count)] for first in range(count)]
    return [engine.mean_loss(group) * count_labels(group) * count / count_labels(rows) for group in groups]


def _with_the_trained_end_token(
    validation: ValidationSet, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> ValidationSet:
    """Returns the rows as an adapter of `base` is trained on them, so that the loss is the one that training saw."""
    with contextlib.suppress(JobError), align_module_device(base.get_output_embeddings()):  # it may be offloaded
        if replacement := stopping.find_replacement(base.requires_grad_(False), tokenizer):
            return replacement.in_validation(validation)
    return validation
