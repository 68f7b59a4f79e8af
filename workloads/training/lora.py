"""The LoRA method: a base model and rows in, a PEFT adapter out."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, PreTrainedModel

from workloads.data.example import Dataset
from workloads.errors import JobError
from workloads.training import checkpoint, evaluation, loop
from workloads.training import device as devices
from workloads.training import model as models
from workloads.training.checkpoint import State
from workloads.training.contract import Answer, Checkpoints, Outcome, Reporter
from workloads.training.engine import Engine
from workloads.training.plain import Plain
from workloads.training.schedule import Schedule
from workloads.training.team import Team
from workloads.training.weights import Replicated, Weights

if TYPE_CHECKING:
    from workloads.job import Job


def train(
    job: "Job", model: Path, data: Dataset, out: Path, checkpoints: Checkpoints, reporter: Reporter
) -> Outcome | None:
    """Every worker calls it. Rank 0 writes the adapter and the tokenizer into `out`, and gets the outcome."""
    device = devices.find(job.device)
    try:
        return _train(job, model, data, out, checkpoints, reporter, Team.current(device))
    except torch.OutOfMemoryError as error:
        raise JobError(
            f"{job.model} ran out of memory on {devices.name(device)}, even one row at a time. "
            f"Lower --max-length, or use a larger card."
        ) from error
    finally:
        devices.release(device)


def adapt(base: PreTrainedModel, job: "Job") -> PeftModel:
    """Adds a new adapter to every linear layer of `base` but its head."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=job.lora_rank,
        lora_alpha=job.lora_alpha or 2 * job.lora_rank,
        lora_dropout=job.lora_dropout,
    )
    torch.manual_seed(job.seed)
    return get_peft_model(base, config)


def _train(
    job: "Job", folder: Path, data: Dataset, out: Path, checkpoints: Checkpoints, reporter: Reporter, team: Team
) -> Outcome | None:
    precision = devices.precision(job.precision, team.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    model = models.load(folder, devices.DTYPES[precision], team.device)
    layers = models.linear_layers(model)
    adapted = adapt(model, job)
    weights = Replicated(model, devices.DTYPES[precision], team)
    schedule = Schedule(data.train, job.batch_size, job.epochs, job.seed)
    engine = Engine(Plain(model, team.device), team, 512 if team.device.type == "cpu" else 8192)
    shown = [data.held_out[i] for i in range(min(job.examples, len(data.held_out)))]

    def evaluate() -> tuple[float, list[str]]:
        model.eval()
        loss = engine.mean_loss(data.held_out)
        return loss, evaluation.answer(model, tokenizer, shown, team.device) if team.leads else []

    if restored := checkpoints.restore():
        state = checkpoint.load(restored, weights)
    else:
        state = State(*evaluate(), loop.first_loss_scale(precision))
    if not math.isfinite(state.loss_before):
        raise JobError(loop.not_finite("held-out loss", state, job))
    if team.leads:
        reporter.note(f"Held-out loss before training: {state.loss_before:.4f}")

    model.train()
    loop.run(job, schedule, state, engine, weights, team, checkpoints, reporter)
    loss, answers = evaluate()
    if not math.isfinite(loss):
        raise JobError(loop.not_finite("held-out loss", state, job))
    if not team.leads:
        return None
    _save(adapted, weights, job, out)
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
        layers=layers,
    )


def _save(adapted: PeftModel, weights: Weights, job: "Job", out: Path) -> None:
    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.revision = job.model, job.revision
    tensors = {f"base_model.model.{name}": weights.whole(value) for name, value in weights.values().items()}
    # Left to decide about the embeddings, PEFT would ask the hub.
    adapted.save_pretrained(str(out), state_dict=tensors, save_embedding_layers=False)
    (out / "README.md").unlink(missing_ok=True)
