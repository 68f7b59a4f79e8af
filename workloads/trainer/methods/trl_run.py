"""Runs one of TRL's trainers on an adapter, with the checkpoints, progress and measures that every method has."""

import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.utils import transformers_weight_conversion
from safetensors.torch import load_file, save_file
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, Trainer, TrainerCallback
from trl.kernels import chunked_logprob

from workloads.data.example import Example
from workloads.trainer import checkpoint, loop, memory, stopping
from workloads.trainer import device as devices
from workloads.trainer import model as models
from workloads.trainer.contract import Assignment, EvaluationResults, Outcome, Progress
from workloads.trainer.curve import Point
from workloads.trainer.evaluation import plain_engine
from workloads.trainer.evaluator import Evaluator
from workloads.trainer.fast import kernels
from workloads.trainer.methods import lora
from workloads.trainer.methods.fast_steps import FastGradient
from workloads.trainer.process_group import ProcessGroup
from workloads.trainer.schedule import learning_rate_factor
from workloads.trainer.validation import Plan, Validator
from workloads.trainer.weights import Snapshot

_STATE, _BEST = "state.json", "best.safetensors"
# The rest of what a Trainer saves is made again: the tokenizer, the reference adapter, and the random state.
_KEPT = ("adapter_config.json", "adapter_model.safetensors", "*.pt", "trainer_state.json")


@dataclass(frozen=True)
class Setup:
    """All that a method needs to build its TRL trainer."""

    work: Assignment
    model: PreTrainedModel
    peft: PeftModel
    """The model with its adapter."""
    tokenizer: PreTrainedTokenizerBase
    group: ProcessGroup
    rows: int
    """The number of rows that this worker takes in each step."""
    arguments: dict[str, Any]
    longest: int
    """The most tokens in a training row, with its answer."""
    fast: FastGradient | None
    """Takes each step's gradient, if the fast computation has passed its check. Otherwise TRL does."""

    def config(self, kind: Callable[..., Any], units: int, tokens: int, **own: Any) -> Any:
        """Returns a TRL config whose micro-batches are as large as memory allows.

        Args:
            kind: The config's class.
            units: How many sequences or pairs this worker passes through the model in a step.
            tokens: The most tokens in one of them.
            **own: The method's own settings.
        """
        budget = memory.budget(self.model, self.group.device, all_logits=False)
        room = max(1, min(budget.fits, budget.enough) // tokens)
        at_once = max(count for count in range(1, units + 1) if units % count == 0 and count <= room)
        config = kind(
            **self.arguments,
            **own,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=units // at_once,
            activation_checkpointing=tokens > budget.fits,
        )
        config._n_gpu = min(config.n_gpu, 1)  # a lone worker would otherwise spread over every GPU that it sees
        return config


def train(
    work: Assignment,
    group: ProcessGroup,
    build: Callable[[Setup], Trainer],
    longest_row: Callable[[Assignment], Example],
) -> Outcome | None:
    """Evaluates the model, trains an adapter or resumes its training, and then evaluates and saves the best one.

    Args:
        work: The job, its model and rows, and where to write.
        group: The workers, all of which must call this.
        build: Makes the method's TRL trainer.
        longest_row: Returns a row as long as any that the method trains on.

    Returns:
        The outcome on rank 0, and None on other ranks.
    """
    job, note = work.job, group.notes(work.reporter)
    precision, tokenizer = devices.precision(job.precision, group.device), models.tokenizer(work.model)
    model = models.load(work.model, devices.DTYPES[precision], job.quantize, models.on(group.device))
    layers = lora.layer_shapes(model)
    peft = lora.with_adapter(job, model, work.start)
    # At each checkpoint PEFT looks up the base that the adapter names, and for an earlier result it would ask the hub.
    peft.peft_config["default"].base_model_name_or_path = str(work.model)
    data, eos = stopping.apply(model, tokenizer, work.data, note)
    work = replace(work, data=data)
    longest, engine = longest_row(work), plain_engine(model, group)
    if fast := _checked_fast(work, model, longest, precision, group):
        engine.backends.insert(0, fast.backend)
    evaluator = Evaluator(job, work.data.validation, model, tokenizer, engine, group, note)

    # On a GPU TRL takes Triton for granted, and would fail at its first step in an image that has no C compiler.
    chunked_logprob._TRITON_AVAILABLE &= kernels.triton_works(group.device)

    restored = work.checkpoints.restore()
    state = _State.read(restored) if restored else _State(evaluator.evaluate(), end_token=eos)
    if restored:
        # TRL stores the optimiser's state by position, so the adapter must have the very same tensors.
        wanted = get_peft_model_state_dict(peft, save_embedding_layers=False)
        checkpoint.require_same_tensors(models.adapter_keys(restored), wanted)
        checkpoint.require_same_end_token(state.end_token, eos)
    loop.require_finite("validation loss", state.before.loss, 0, precision, job)
    # TRL gives each worker the same number of rows.
    count = len(work.data.cases or work.data.train)
    rows = max(1, min(math.ceil(job.batch_size / group.size), count // group.size))
    if group.is_rank_zero:
        changed = f", {rows * group.size} rows a step" if rows * group.size != job.batch_size else ""
        computation = fast.backend.name if fast else "TRL"
        note(f"Training on {devices.name(group.device)} in {precision}, with {computation}{changed}")

    plan, trained = Plan.of(job, work.data), {name: p for name, p in peft.named_parameters() if p.requires_grad}
    best_weights = Snapshot(lambda: trained, torch.float32)
    validator = Validator(plan, evaluator, state.before, state.curve, best_weights, work.reward)
    if not restored:
        validator.start()
    elif (restored / _BEST).exists():
        best_weights.tensors = load_file(restored / _BEST)

    with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch:
        steps = plan.steps
        arguments = _arguments(work, group, precision, steps, scratch)
        values = {parameter: parameter.data for parameter in trained.values()}
        with _adapter_config_as_it_is():
            trainer = build(Setup(work, model, peft, tokenizer, group, rows, arguments, len(longest.ids), fast))
        # Over 4-bit weights TRL has rounded the adapter to bf16, where small steps are lost.
        for parameter, value in values.items():
            parameter.data = value.float()
        # A Trainer's own warm-up spends the first step at a learning rate of zero. It also asks for one step too many.
        trainer.lr_scheduler = LambdaLR(
            trainer.create_optimizer(),
            lambda step: learning_rate_factor(min(step, steps - 1), steps, job.warmup, job.schedule),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Watch(work, group, state, validator, precision, rows * group.size))
        trainer.train(resume_from_checkpoint=str(restored) if restored else None)
        last_step = trainer.state.global_step
        del trainer, fast
    devices.release(group.device)

    best_step, after = validator.finish(last_step)
    loop.require_finite("validation loss", after.loss, last_step, precision, job)
    if not group.is_rank_zero:
        return None
    lora.save(peft, job, work.out)
    models.tokenizer(work.model).save_pretrained(work.out)  # TRL has changed the one that it was given
    return Outcome(
        before=state.before,
        after=after,
        held_out=evaluator.labelled(state.before.answers),
        steps=last_step,
        rows_per_second=state.rows / state.seconds,
        precision=precision,
        device=devices.name(group.device),
        layers=layers,
        best_step=best_step,
        curve=state.curve,
    )


def _checked_fast(
    work: Assignment, model: PreTrainedModel, longest: Example, precision: str, group: ProcessGroup
) -> FastGradient | None:
    if work.job.computation == "plain" or not FastGradient.suits(model, precision):
        return None
    validation = work.data.validation
    labelled = (row for row in chain(validation.examples, validation.rejected) if row.trained.any())
    # GRPO's answers end at the model's last position, whatever their own limit.
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    rows = sorted(
        [Example(longest.ids[:positions], longest.trained[:positions]), *labelled], key=lambda row: len(row.ids)
    )
    fast = FastGradient(model, group, group.notes(work.reporter))
    return fast if fast.passes_check(rows[-1], rows[0]) else None


def _adapter_config_as_it_is() -> AbstractContextManager[None]:
    """TRL adds a copy of the adapter as its reference, and PEFT would move that copy's MLP layers to fused experts."""
    keep = (vars(transformers_weight_conversion), "convert_peft_config_for_transformers", lambda *_, **__: None)
    return kernels.replaced([keep])


def _arguments(work: Assignment, group: ProcessGroup, precision: str, steps: int, scratch: str) -> dict[str, Any]:
    job = work.job
    return {
        "output_dir": scratch,
        "max_steps": steps,
        "learning_rate": job.learning_rate,
        "weight_decay": job.weight_decay,
        "max_grad_norm": loop.LARGEST_NORM,
        "seed": job.seed % 2**32,  # transformers gives it to NumPy, which takes 32 bits
        "use_cpu": group.device.type == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "ddp_backend": devices.backend(group.device) if group.size > 1 else None,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


@dataclass
class _State:
    """What a checkpoint holds beside TRL's own files."""

    before: EvaluationResults
    rows: int = 0
    seconds: float = 0
    end_token: int | None = None
    curve: list[Point] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "_State":
        state = checkpoint.read_state(folder / _STATE)
        before = state.pop("before")
        before.setdefault("cut_off", list(range(len(before["answers"]))))  # release 0.1 did not record which ended
        return cls(EvaluationResults(**before), **state)


class _Watch(TrainerCallback):
    """Seeds each step, validates, reports progress and stores checkpoints."""

    def __init__(
        self, work: Assignment, group: ProcessGroup, state: _State, validator: Validator, precision: str, rows: int
    ) -> None:
        self._work, self._group, self._state, self._precision, self._rows = work, group, state, precision, rows
        self._timer, self._last = checkpoint.Timer(work.job.checkpoint_seconds, work.checkpoints), time.monotonic()
        self._validator, self._steps = validator, validator.plan.steps
        self._validation: dict[str, Any] = {}
        self._tokens_seen, self._step_seconds = 0, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tokens_seen = state.num_input_tokens_seen

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._group.seed_step(self._work.job.seed, state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, self._step_seconds = state.global_step, time.monotonic() - self._last
        self._state.rows += self._rows
        self._state.seconds += self._step_seconds
        self._validation = self._validator.after_step(step)
        self._last = time.monotonic()
        loss = self._validation.get("eval_loss", 0)
        loop.require_finite("validation loss", loss, step, self._precision, self._work.job)
        if self._validation and self._validator.should_stop:
            self._steps, control.should_training_stop = step, True
        due = self._group.is_rank_zero and self._timer.is_due
        # Resumed at its last step, a Trainer would take one more.
        control.should_save = bool(self._group.all_reduce_max(due)) and step < self._steps

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if not logs or "loss" not in logs:
            return
        step, norm = state.global_step, logs.get("grad_norm", 0)
        # In fp16 a step whose gradient overflows is skipped, and the scale lowered.
        checked = logs["loss"] + (0 if self._precision == "fp16" else norm)
        loop.require_finite("loss", checked, step - 1, self._precision, self._work.job)
        if self._group.is_rank_zero:
            pace = self._state.rows / self._state.seconds
            tokens, self._tokens_seen = logs["num_tokens"] - self._tokens_seen, logs["num_tokens"]
            progress = Progress(
                step,
                self._steps,
                logs["loss"],
                logs["learning_rate"],
                rows_per_second=pace,
                seconds_left=(self._steps - step) * self._rows / pace,
                reward=logs.get("reward"),
                grad_norm=norm if math.isfinite(norm) else None,
                tokens_per_second=tokens / self._step_seconds,
                **self._validation,
            )
            self._work.reporter.progress(progress)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}")

        def write(folder: Path) -> None:
            for path in [path for pattern in _KEPT for path in saved.glob(pattern)]:
                shutil.move(path, folder / path.name)
            if best := self._validator.best_weights.tensors:
                save_file(best, folder / _BEST)
            (folder / _STATE).write_text(json.dumps({"version": checkpoint.VERSION, **asdict(self._state)}), "utf-8")

        if self._group.is_rank_zero:
            with self._timer.saving():
                self._work.checkpoints.save(state.global_step, write)
        shutil.rmtree(saved, ignore_errors=True)
