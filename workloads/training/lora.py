"""The LoRA method: a base model and rows in, a PEFT adapter out."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, PreTrainedModel

from workloads.data.chat import PLAIN_TEMPLATE
from workloads.data.example import Dataset
from workloads.errors import JobError
from workloads.training import checkpoint, evaluation, loop
from workloads.training import device as devices
from workloads.training import model as models
from workloads.training.checkpoint import State
from workloads.training.contract import Answer, Checkpoints, Outcome, Reporter
from workloads.training.engine import cause
from workloads.training.schedule import Schedule
from workloads.training.sharding import Sharded
from workloads.training.startup import Startup
from workloads.training.team import Team
from workloads.training.weights import Replicated, Weights

if TYPE_CHECKING:
    from workloads.job import Job


@dataclass(frozen=True)
class Adapted:
    """A base model with a new adapter, on this worker's device."""

    model: PreTrainedModel
    peft: PeftModel
    weights: Weights
    layers: dict[str, tuple[int, int]]


def train(
    job: "Job", model: Path, data: Dataset, out: Path, checkpoints: Checkpoints, reporter: Reporter
) -> Outcome | None:
    """Every worker calls it. Rank 0 writes the adapter and the tokenizer into `out`, and gets the outcome."""
    device = devices.find(job.device)
    try:
        return _train(job, model, data, out, checkpoints, reporter, Team.current(device))
    except torch.OutOfMemoryError as error:
        remedy = "more --workers" if job.sharding == "fsdp" else "--quantize 4bit or --sharding fsdp"
        raise JobError(
            f"{job.model} does not fit in the memory of {devices.name(device)}. "
            f"Use {remedy}, a lower --max-length or a larger card."
        ) from error
    finally:
        devices.release(device)


def adapt(job: "Job", folder: Path, precision: str, team: Team) -> Adapted:
    """Loads the base model, and adds an adapter to every linear layer but its head."""
    dtype, sharded = devices.DTYPES[precision], job.sharding == "fsdp" and team.size > 1
    model = models.load(folder, dtype, job.quantize, models.on(torch.device("cpu") if sharded else team.device))
    layers = models.linear_layers(model)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=job.lora_rank,
        lora_alpha=job.lora_alpha or 2 * job.lora_rank,
        lora_dropout=job.lora_dropout,
    )
    torch.manual_seed(job.seed)
    peft = get_peft_model(model, config)
    return Adapted(model, peft, (Sharded if sharded else Replicated)(model, dtype, team), layers)


def _train(
    job: "Job", folder: Path, data: Dataset, out: Path, checkpoints: Checkpoints, reporter: Reporter, team: Team
) -> Outcome | None:
    precision = devices.precision(job.precision, team.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    adapted = adapt(job, folder, precision, team)
    model, weights, note = adapted.model, adapted.weights, _notes(reporter, team)
    schedule = Schedule(data.train, job.batch_size, job.epochs, job.seed)
    loss_scale = loop.first_loss_scale(precision)
    engine = Startup(model, weights, team, loss_scale, note).engine(data, schedule, job.computation)
    shown = [data.held_out[i] for i in range(min(job.examples, len(data.held_out)))]

    def evaluate() -> tuple[float, list[str]]:
        model.eval()
        loss = engine.mean_loss(data.held_out)
        if not (team.leads or weights.in_lockstep):
            return loss, []
        try:
            return loss, evaluation.answer(model, tokenizer, shown, team.device)
        except Exception as error:  # examples are never worth a run
            if weights.in_lockstep:
                raise
            note(f"No example answers: {cause(error)}.")
            return loss, []

    restored = checkpoints.restore()
    state = checkpoint.load(restored, weights) if restored else State(*evaluate(), precision, loss_scale)
    if state.precision != precision:  # resumed on another kind of card
        state.precision, state.loss_scale = precision, loss_scale
    if not math.isfinite(state.loss_before):
        raise JobError(loop.not_finite("held-out loss", state, job))
    if team.leads:
        note(f"Held-out loss before training: {state.loss_before:.4f}")
        note(f"Training on {devices.name(team.device)} in {precision}, with {engine.ways[0].name}")

    model.train()
    loop.run(job, schedule, state, engine, weights, team, checkpoints, reporter)
    engine.give_back_memory()
    loss, answers = evaluate()
    if not math.isfinite(loss):
        raise JobError(loop.not_finite("held-out loss", state, job))
    tensors = {name: weights.whole(value) for name, value in weights.values().items()}
    if not team.leads:
        return None
    _save(adapted.peft, tensors, job, out)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.save_pretrained(out)
    return Outcome(
        loss_before=state.loss_before,
        loss_after=loss,
        steps=state.step,
        rows_per_second=state.rows / state.seconds,
        precision=precision,
        device=devices.name(team.device),
        answers=[
            Answer(*evaluation.prompt_and_expected(tokenizer, row), before, after)
            for row, before, after in zip(shown, state.answers_before, answers, strict=False)
        ],
        layers=adapted.layers,
    )


def _notes(reporter: Reporter, team: Team) -> Callable[[str], None]:
    if team.leads:
        return reporter.note
    return lambda text: logging.getLogger(__name__).warning("Worker %d: %s", team.rank, text)


def _save(peft: PeftModel, tensors: dict[str, torch.Tensor], job: "Job", out: Path) -> None:
    config = peft.peft_config["default"]
    config.base_model_name_or_path, config.revision = job.model, job.revision
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    # Left to decide about the embeddings, PEFT would ask the hub.
    peft.save_pretrained(str(out), state_dict=named, save_embedding_layers=False)
    (out / "README.md").unlink(missing_ok=True)
