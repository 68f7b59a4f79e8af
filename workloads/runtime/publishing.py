"""Offers a verified result to its job's alias, and ends the job."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workloads.artifacts import checkpoints, held_out
from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.journal import Journal
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.results import Manifest, ResultFolder
from workloads.artifacts.runs import Promotion
from workloads.config.job import Job
from workloads.config.kinds import TrainSpec
from workloads.config.placement import LATEST
from workloads.config.publishing import NO_ALIAS
from workloads.data.example import ValidationSet
from workloads.errors import InputError, JobError, Reason
from workloads.evaluation import promotion
from workloads.evaluation.formatting import format_score
from workloads.evaluation.promotion import Paired
from workloads.evaluation.scoring import Scorers
from workloads.runtime.attempt import Attempt
from workloads.trainer.contract import TOLERANCE, EvaluationResults

_FIRST = Verdict(True, "it is the first result under that name")
_NEXT_STEPS = {
    Reason.NOT_IMPROVED: "Try another --learning-rate or fewer --epochs, under another --name.",
    Reason.REQUIREMENT_NOT_MET: "Train on with --start-from {name}, under another --name.",
    Reason.SCORER_FAILED: "Make the scorer return a number for every answer. Then `evaluate {name}` measures the "
    "result again, and `promote {name}{flag}` publishes it.",
}


@dataclass(frozen=True)
class EvaluationSetup:
    """What a worker needs to measure a result on this job's validation rows."""

    base: Path
    """The base model's folder, with the tokenizer that encoded `validation`."""
    validation: ValidationSet
    scorers: Scorers
    scratch: Path


def needs_a_worker(attempt: Attempt[TrainSpec], result: ResultFolder) -> bool:
    """Returns whether `result` has yet to be trained, or to be measured against the result of its named alias."""
    manifest = result.manifest()
    if manifest is None:
        return True
    heartbeat = attempt.run.heartbeat()
    return _competes(attempt.job, manifest) and not (heartbeat and heartbeat.promotion)


def compete(attempt: Attempt[TrainSpec], result: ResultFolder, journal: Journal, setup: EvaluationSetup) -> None:
    """Offers the finished `result` to the job's alias, if that is a named one. Rank 0 calls it."""
    manifest = result.manifest()
    if manifest and _competes(attempt.job, manifest):
        alias = Alias(result.store, attempt.job.alias)
        journal.phase(f"comparing with {alias}")
        judge = functools.partial(_judge_by_measuring, attempt, result, manifest, setup)
        journal.decide(alias.offer(result, attempt.frozen.owner, judge))


def publish(attempt: Attempt[TrainSpec], result: ResultFolder, journal: Journal) -> None:
    """Offers `result` to latest if the job asks for that, and ends the `journal`. It needs no worker.

    Raises:
        JobError: If there is no result, or something speaks against publishing it.
    """
    manifest, job = result.manifest(), attempt.job
    if manifest is None or manifest.results is None:
        raise JobError("the workers ended without leaving a result")
    journal.record(f"result: {result.url}")
    for name, metric in ({"loss": manifest.results.eval_loss} | manifest.results.metrics).items():
        journal.record(f"validation {name} {format_score(metric.before)} before, {format_score(metric.after)} after")
    for note in filter(None, [*manifest.results.answer_counts.warnings(), manifest.serving.advice()]):
        journal.note(note)
    alias = Alias.named(result.store, LATEST if job.alias == NO_ALIAS else job.alias, full_weights=result.full_weights)
    if job.alias == NO_ALIAS:
        journal.decide(Promotion(alias=NO_ALIAS, promoted=False, text="it was offered to no alias"))
    elif job.alias == LATEST and not manifest.objection:
        judge = functools.partial(_judge_by_records, result, manifest)
        journal.decide(alias.offer(result, attempt.frozen.owner, judge))
    checkpoints.discard(attempt.run)
    if reason := manifest.objection_reason:
        effect = "" if job.alias == NO_ALIAS else f", so {alias} has not moved"
        next_step = _NEXT_STEPS[reason].format(name=result.name, flag=alias.flag)
        raise JobError(f"{manifest.objection}{effect}. The result is kept at {result.url}. {next_step}", reason)
    journal.end()


def _competes(job: Job, manifest: Manifest) -> bool:
    return job.alias not in (LATEST, NO_ALIAS) and not manifest.objection


def _judge_by_records(result: ResultFolder, ours: Manifest, present: ResultFolder | None) -> Verdict:
    if present is None:
        return _FIRST
    try:
        theirs = present.manifest()
        if theirs is None:
            return Verdict(True, f"{present.name} has no figures to compare with")
        same_rows = held_out.are_same(ours, theirs, map(held_out.read, (result, present)))
    except (InputError, JobError):  # another result's damage must not hold this one back
        return Verdict(True, f"the figures of {present.name} cannot be read")
    return promotion.judge_recorded(ours, theirs, same_rows=same_rows)


def _judge_by_measuring(
    attempt: Attempt[TrainSpec],
    result: ResultFolder,
    ours: Manifest,
    setup: EvaluationSetup,
    present: ResultFolder | None,
) -> Verdict:
    verdict = _FIRST
    if present:
        try:
            verdict = _measure(attempt.job, result, ours, present, setup)
        except (InputError, JobError) as error:
            verdict = Verdict(False, f"the two could not be compared ({str(error).rstrip('.')})")
    attempt.confirm()
    return verdict


def _measure(job: Job, result: ResultFolder, ours: Manifest, present: ResultFolder, setup: EvaluationSetup) -> Verdict:
    from workloads.trainer.evaluation import measure_alone

    theirs = present.manifest()
    if theirs and (mismatch := promotion.mismatch(ours, theirs, present.url)):
        return Verdict(False, mismatch)
    our_rows, their_rows = held_out.read(result), held_out.read(present)
    if not (theirs and theirs.results and their_rows and ours.results and our_rows):
        return Verdict(False, "it has no validation rows on which the two could be compared")
    their_job, same_rows = Job.thaw(theirs.settings), held_out.are_same(ours, theirs, (our_rows, their_rows))
    if their_job.traits.measure != "loss" and not same_rows:
        return Verdict(False, f"it was judged by its {their_job.traits.measure} on other rows, which are not kept")

    row_sets = [their_rows.examples] if same_rows else [their_rows.examples, our_rows.examples]
    validation = setup.validation if job.scorers or setup.validation.rejected else None
    # The new result is loaded and measured again too, so that neither rounding nor batching favours one of the two.
    measured = []
    for each, quantize in [(result, job.quantize), (present, their_job.quantize)]:
        folder = ResultReference.find(each.store, each.url).fetch(setup.scratch / "compared" / each.name)
        settings = job.model_copy(update={"quantize": quantize})
        measured.append(measure_alone(settings, setup.base, folder, row_sets, validation, ours.results.precision))
    new, old = measured
    # A model's name may have come to stand for other weights.
    allowed = sum(TOLERANCE[figures.precision] for figures in (ours.results, theirs.results))
    if not abs(np.mean(old.losses[0]) - theirs.results.eval_loss.after) <= allowed:
        return Verdict(
            False, f"it does not give its recorded loss on this job's {ours.base.model}, so the bases differ"
        )

    whose = ["the same validation rows"] if same_rows else [f"the rows of {present.name}", "the new rows"]
    pairs = [Paired("loss", *figures) for figures in zip(whose, new.losses, old.losses, strict=True)]
    if job.traits.measure != "loss":
        del pairs[-1]  # on this job's own rows its method's metric counts
    if new.results and old.results:
        pairs += _pairs_beyond_the_loss(job, setup, whose[-1], new.results, old.results)
    return promotion.judge_measured(pairs)


def _pairs_beyond_the_loss(
    job: Job, setup: EvaluationSetup, rows: str, new: EvaluationResults, old: EvaluationResults
) -> Iterator[Paired]:
    if new.margins:
        yield Paired("preference margin", rows, new.margins, old.margins, decides=job.row_kind == "pairs")
    if not job.scorers:
        return
    ours, theirs = (
        [setup.scorers.score(answer, case.row) for answer, case in zip(answers, setup.validation.cases, strict=True)]
        for answers in (new.answers, old.answers)
    )
    # Rows on which a scorer fails for either result are left out for both.
    whole = [both for both in zip(ours, theirs, strict=True) if None not in [*both[0].values(), *both[1].values()]]
    if not whole:
        raise JobError("a scorer fails on every answer of one of them")
    names = list(whole[0][0])
    scores = np.array([[list(side.values()) for side in both] for both in whole], float)  # by row, result and scorer
    for index, name in enumerate(names):
        yield Paired(name, rows, list(scores[:, 0, index]), list(scores[:, 1, index]), decides=False)
    if job.traits.needs_reward:
        yield Paired("reward", rows, list(scores[:, 0].mean(axis=1)), list(scores[:, 1].mean(axis=1)))
