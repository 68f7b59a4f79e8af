"""Estimates a fine-tune's steps, time and dollars, from the recent runs in its store or else from its GPUs' speed."""

import contextlib
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ValidationError

from workloads.artifacts import history
from workloads.artifacts.cost import duration, money
from workloads.artifacts.documents import DamagedError, NewerFormatError
from workloads.artifacts.runs import FrozenJob, RunFolder
from workloads.artifacts.timeline import Phase, added, held_seconds
from workloads.client import gpu_speed
from workloads.config import tuning
from workloads.config.kinds import KINDS, TrainSpec
from workloads.data.faults import counted
from workloads.errors import InputError, Reason
from workloads.storage.store import Store
from workloads.trainer.schedule import count_steps

# How many of the newest submissions are looked at, and how many of those are measured.
SEARCHED, MEASURED = 30, 5
# An earlier run gives a speed after this many steps, and one that can be relied on after that many steps and seconds.
FEWEST_STEPS, RELIABLE_STEPS, RELIABLE_SECONDS = 3, 20, 30
# The most by which the rows' mean length may differ, and by which a speed is expected to vary.
SIMILAR_LENGTH, VARIATION = 1.25, 1.1

_TRIAL = f"--max-steps {2 * RELIABLE_STEPS} --alias none"
_SAME_SPEED = ("model", "method", "quantize", "sharding", "precision", "computation")
_SAME_STEP = ("batch_size", "lora_rank", "target_modules", "workers_per_node")
_SAME_NODES = ("pool", "accelerator", "node_selector", "device", "cpu")


@dataclass(frozen=True)
class Estimate:
    """What a fine-tune is expected to take. Figures that nothing supports are None."""

    steps: int
    """The steps that are left. For `tune`, those of all candidates together. Early stopping may save some."""
    basis: str
    """What the figures rest on, in words."""
    dollars_per_hour: float | None
    max_hours: float | None
    seconds: float | None = None
    """From admission to release. Without `overhead_seconds`, only the training."""
    dollars: float | None = None
    overhead_seconds: float | None = None
    """The time besides training: start-up, verification and release."""
    runs: tuple[str, ...] = ()
    """The earlier runs that were measured."""
    rough: bool = True
    """Whether there were none, or they were short, or had other workers, batches or lengths of rows."""
    least_seconds: float | None = None
    """What the steps alone take, at the best speed of those runs. None for a rough estimate."""

    @property
    def summary(self) -> str:
        """The figures in one line."""
        line = counted(self.steps, "step")
        if self.seconds is not None:
            line += f", {'roughly' if self.rough else 'about'} {duration(self.seconds)}"
            line += "" if self.dollars is None else f" and {_rounded_money(self.dollars)}"
            overhead = "plus" if self.overhead_seconds is None else f"with {duration(self.overhead_seconds)} for"
            line += f", {overhead} start-up and verification"
        if self.dollars_per_hour is not None:
            line += f"; {money(self.dollars_per_hour)} an hour"
        if self.max_hours:
            most = "" if self.dollars_per_hour is None else f" ({money(self.dollars_per_hour * self.max_hours)})"
            line += f"; it is stopped after {_hours(self.max_hours)}{most}"
        return line

    def to_json(self) -> dict[str, Any]:
        """Returns the `estimate` of `check --json`."""
        return {key: value for key, value in asdict(self).items() if key != "least_seconds"}

    def warnings(self) -> list[str]:
        """Returns a warning if the job looks likely to reach its time limit."""
        if not (self.max_hours and self.seconds and self.seconds > self.max_hours * 3600):
            return []
        return [
            f"The job may need {duration(self.seconds)}, and is stopped after {_hours(self.max_hours)}. "
            "Raise --max-hours, or submit the same name again then, to resume."
        ]

    def require_enough_time(self) -> None:
        """Raises InputError if the job cannot finish within its time limit, even at the best speed that was seen."""
        if self.max_hours and self.least_seconds and self.least_seconds > VARIATION * self.max_hours * 3600:
            hours = 1.25 * max(self.seconds or 0, self.least_seconds) / 3600
            raise InputError(
                f"the job needs about {duration(self.seconds or 0)} for {self.steps:,} steps, going by "
                f"{', '.join(self.runs)}, and would be stopped after {_hours(self.max_hours)}. Pass --max-hours "
                f"{_two_digits(hours):g} if your team allows that, or use more --workers or fewer --epochs.",
                Reason.TIME_LIMIT,
            )


@dataclass(frozen=True)
class EarlierRun:
    """What one earlier fine-tune measured."""

    spec: TrainSpec
    steps: int
    training_seconds: float
    """The time of those `steps`, with the validations and checkpoints between them."""
    rows_per_second: float | None
    """The speed of its last steps alone."""
    overhead_seconds: float
    """The rest of the time that it held its GPUs, for one attempt."""
    has_finished: bool
    is_here: bool
    """Whether it ran on the same cluster or machine."""


def estimate(
    new: FrozenJob, rows: int, steps_done: int, store: Store | None, parameters: int | None = None
) -> Estimate:
    """Returns the estimate for a fine-tune. It makes at most `1 + SEARCHED + 2 * MEASURED` requests.

    Args:
        new: The submission that it would be.
        rows: How many rows it trains on.
        steps_done: The step of the checkpoint that it resumes from, or 0.
        store: Where the earlier runs are, if it can be read from here.
        parameters: How many of the model's parameters each token passes through, if that is known.
    """
    spec = new.spec()
    assert isinstance(spec, TrainSpec)
    steps = max(0, _planned_steps(spec, rows) - steps_done)
    recent = _recent_fine_tunes(store) if store else []
    alike = [each for each in recent if _has_the_speed_of(new, spec, *each)]
    alike.sort(key=lambda each: not _has_the_steps_of(spec, each[1]))
    chosen = alike or [each for each in recent if _is_in_the_same_place(new, each[0])]
    with ThreadPoolExecutor(MEASURED) as pool:
        runs = pool.map(lambda each: _measured(store, new, *each), chosen[:MEASURED]) if store else ()
    found = from_runs(spec, new.price, steps, list(filter(None, runs)), are_alike=bool(alike))
    return _from_data_sheet(found, spec, new.gpu_model, parameters) if found.seconds is None else found


def from_runs(
    spec: TrainSpec, price: float | None, steps: int, runs: Sequence[EarlierRun], *, are_alike: bool
) -> Estimate:
    """Returns the estimate that earlier runs support.

    Args:
        spec: The fine-tune.
        price: What it costs, in US dollars an hour.
        steps: How many steps it has to take.
        runs: The earlier runs.
        are_alike: Whether they trained the same model in the same way on the same hardware. Otherwise only their
            start-up says anything.
    """
    # One that was stopped has not spent the time for verification, and another cluster starts at another pace.
    best = max(((run.is_here, run.has_finished) for run in runs), default=None)
    overheads = [run.overhead_seconds for run in runs if (run.is_here, run.has_finished) == best]
    overhead = statistics.median(overheads) if overheads else None
    timed = [run for run in runs if are_alike and run.steps >= FEWEST_STEPS and spec.tokens_per_row]
    if not timed or overhead is None:
        basis = (
            f"The rows alone: no recent job has timed this model with {spec.job.method} on this hardware. "
            f"For a time, run one with {_TRIAL}."
        )
        if overhead is not None:
            overhead = _two_digits(overhead)
            basis += f" Earlier jobs took about {duration(overhead)} besides training."
        return Estimate(steps, basis, price, spec.job.time_limit, overhead_seconds=overhead, runs=_names(runs))

    reliable = [run for run in timed if not _why_rough(spec, run)]
    timed = reliable or timed
    seconds = overhead + steps * statistics.median(
        run.training_seconds / run.steps * _relative_step(spec, run.spec) for run in timed
    )
    least = [
        steps * run.spec.job.batch_size / run.rows_per_second * _relative_step(spec, run.spec)
        for run in reliable
        if run.rows_per_second
    ]
    basis = f"The speed of {', '.join(_names(timed))}, with this model on this hardware, scaled by tokens and workers."
    if not reliable:
        basis += f" It is rough, because {_why_rough(spec, timed[0])}."
    return Estimate(
        steps,
        basis,
        price,
        spec.job.time_limit,
        seconds=_two_digits(seconds),
        dollars=None if price is None else _two_digits(price * seconds / 3600),
        overhead_seconds=_two_digits(overhead),
        runs=_names(timed),
        rough=not reliable,
        least_seconds=min(least, default=None),
    )


def _from_data_sheet(untimed: Estimate, spec: TrainSpec, gpu_model: str, parameters: int | None) -> Estimate:
    """Returns `untimed` with the time that arithmetic gives, if it gives one. No job is refused on such a figure."""
    if not (spec.tokens_per_row and (speed := gpu_speed.tokens_per_second(spec.job, gpu_model, parameters))):
        return untimed
    seconds = (untimed.overhead_seconds or 0) + untimed.steps * _tokens_per_step(spec) / speed
    price = untimed.dollars_per_hour
    return replace(
        untimed,
        basis=f"Arithmetic: the tokens, the model's size, and {gpu_speed.SHARE_OF_PEAK:.0%} of the peak speed of each "
        f"{gpu_model}. It can be off by a factor of three. For a measured time, run a job with {_TRIAL}.",
        seconds=_two_digits(seconds),
        dollars=None if price is None else _two_digits(price * seconds / 3600),
    )


def _planned_steps(spec: TrainSpec, rows: int) -> int:
    job = spec.job
    steps = count_steps(rows, job.batch_size, job.epochs, job.max_steps)
    # A search's first round takes the steps of one whole run. Each later round, and then the winner, adds half as many.
    rounds = (len(tuning.candidates(spec.grid)) - 1).bit_length() if spec.grid else 0
    return round(steps * (1 + rounds / 2))


def _recent_fine_tunes(store: Store) -> list[tuple[FrozenJob, TrainSpec]]:
    """Returns the plain fine-tunes among the newest submissions, newest first. A search's steps are not timed."""

    def read(name: str) -> tuple[FrozenJob, TrainSpec] | None:
        with contextlib.suppress(DamagedError, NewerFormatError, ValidationError):
            frozen = RunFolder(store, name).frozen_job()
            spec = frozen.spec() if frozen and frozen.kind in KINDS else None
            if frozen and isinstance(spec, TrainSpec) and not spec.grid:
                return frozen, spec.with_settings(name=name)
        return None

    with ThreadPoolExecutor(8) as pool:
        return list(filter(None, pool.map(read, history.newest_names(store, SEARCHED))))


def _measured(store: Store, new: FrozenJob, frozen: FrozenJob, spec: TrainSpec) -> EarlierRun | None:
    """Returns what the submission `frozen` measured, or None if it has not reached its first step."""
    folder = RunFolder(store, str(spec.job.name))
    try:
        heartbeat = folder.heartbeat()
    except NewerFormatError:
        return None
    timeline = heartbeat.timeline if heartbeat and heartbeat.submission == frozen.id else None
    if not (heartbeat and timeline and (timeline.steps or heartbeat.state == "succeeded")):
        return None
    own = timeline.totals()
    phases = added(own, folder.unreported(frozen.id) if frozen.queue else {})
    return EarlierRun(
        spec,
        timeline.steps,
        own.get(Phase.TRAINING, 0),
        heartbeat.progress["rows_per_second"] if heartbeat.progress else None,
        (held_seconds(phases) - phases.get(Phase.TRAINING, 0)) / (timeline.restarts + 1),
        has_finished=Phase.VERIFICATION in own,
        is_here=_is_in_the_same_place(new, frozen),
    )


def _is_in_the_same_place(new: FrozenJob, earlier: FrozenJob) -> bool:
    """Jobs on users' own machines can share a store."""
    return new.cluster == earlier.cluster and bool(new.cluster or new.owner == earlier.owner)


def _has_the_speed_of(new: FrozenJob, spec: TrainSpec, earlier: FrozenJob, theirs: TrainSpec) -> bool:
    if not (theirs.tokens_per_row and _agree(spec, theirs, _SAME_SPEED) and new.gpu_model == earlier.gpu_model):
        return False
    return bool(new.gpu_model) or (_is_in_the_same_place(new, earlier) and _agree(spec, theirs, _SAME_NODES))


def _has_the_steps_of(spec: TrainSpec, theirs: TrainSpec) -> bool:
    shorter, longer = sorted([spec.tokens_per_row or 0, theirs.tokens_per_row or 0])
    return (
        _workers(spec) == _workers(theirs) and _agree(spec, theirs, _SAME_STEP) and longer <= SIMILAR_LENGTH * shorter
    )


def _why_rough(spec: TrainSpec, run: EarlierRun) -> str:
    """Returns why the speed of `run` is only a rough guide for `spec`, or "" if it can be relied on."""
    if spec.grid:
        return "it is not known which candidates will last"
    if spec.job.traits.needs_reward:
        return "the time of a step depends on how long the model's answers are"
    if not _has_the_steps_of(spec, run.spec):
        return "the workers, the batches, the adapter or the rows' lengths differ"
    if run.steps < RELIABLE_STEPS or run.training_seconds < RELIABLE_SECONDS:
        return "so little training was timed"
    return ""


def _relative_step(spec: TrainSpec, theirs: TrainSpec) -> float:
    """Returns how many times as many tokens each worker has in a step of `spec` as in one of `theirs`."""
    return _tokens_per_step(spec) / _tokens_per_step(theirs)


def _tokens_per_step(spec: TrainSpec) -> float:
    """Returns the tokens of one worker in one step."""
    sequences = spec.job.batch_size * (spec.job.generations if spec.job.traits.needs_reward else 1)
    return sequences * (spec.tokens_per_row or 1) / _workers(spec)


def _workers(spec: TrainSpec) -> int:
    return max(1, spec.job.workers)


def _agree(one: TrainSpec, other: TrainSpec, keys: Sequence[str]) -> bool:
    return all(getattr(one.job, key) == getattr(other.job, key) for key in keys)


def _names(runs: Sequence[EarlierRun]) -> tuple[str, ...]:
    return tuple(str(run.spec.job.name) for run in runs)


def _hours(hours: float) -> str:
    return f"{hours:g} hour{'' if hours == 1 else 's'}"


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _rounded_money(dollars: float) -> str:
    return f"${dollars:,.0f}" if dollars >= 10 else money(dollars)
