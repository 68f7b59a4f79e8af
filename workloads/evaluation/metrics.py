"""From two models' evaluation results to named metrics, and from those to a verdict on the result. Imports no torch."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workloads.artifacts.results import AnswerCounts, Metric, ScorerFailures
from workloads.config.assessment import Requirement, metric_of
from workloads.config.job import Job
from workloads.data.example import ValidationSet
from workloads.data.row import Row
from workloads.errors import JobError, Reason
from workloads.evaluation.scoring import Scorers
from workloads.trainer.contract import EvaluationResults

_SIDES = ("before", "after")
_ROUNDING = 1e-5
_MOST_NEW_RUNAWAYS = 0.25
"""The share of all answers by which training on a reward may raise those that never end."""


@dataclass(frozen=True)
class Comparison:
    """How a result did on the validation set, beside the model that it is compared with."""

    metrics: dict[str, Metric]
    answers: list[dict[str, Any]]
    """Each answered row, with both models' answers and their scores."""
    counts: AnswerCounts
    cut_off_before: int = 0
    """How many of the other model's answers reached the token limit."""


class Objection(NamedTuple):
    """Why a result is not published."""

    reason: Reason
    text: str


def names(job: Job, *, answered: bool, pairs: bool) -> list[str]:
    """Returns the names of the metrics that `compare` will give.

    Args:
        job: The job that measures.
        answered: Whether the validation rows have answers.
        pairs: Whether they are preference pairs.
    """
    measured = ["loss"] if answered else []
    if pairs:
        measured += ["preference_loss", "preference_accuracy"]
    measured += map(metric_of, job.scorers)
    if job.scorers and job.traits.needs_reward:
        measured.append("reward")
    if job.forgetting_data:
        measured += ["forgetting_loss", "forgetting"]
    return measured


def compare(
    job: Job, validation: ValidationSet, before: EvaluationResults, after: EvaluationResults, scorers: Scorers
) -> Comparison:
    """Scores two models' answers, and returns their metrics side by side.

    A scorer's metric is its mean over the answers that it could score, or None if there is none.

    Args:
        job: The job that measures.
        validation: The rows that both models were measured on.
        before: The results of the model that is compared with.
        after: The results of the tuned model.
        scorers: The job's scorers.

    Raises:
        JobError: The job has scorers, and resumed from a run that had none.
    """
    if job.scorers and len(before.answers) != len(validation.cases):
        raise JobError("the run began without scorers, so it has no answers to compare with. Leave them out.")
    cut_off = set(after.cut_off)
    answers: list[dict[str, Any]] = [
        {"row": case.row.place, "prompt": _prompt_of(case.row), "expected": case.row.expected or ""}
        | {"before": old, "after": new, "cut_off": index in cut_off, "scores": _scores(scorers, case.row, old, new)}
        for index, (case, old, new) in enumerate(zip(validation.cases, before.answers, after.answers, strict=False))
    ]
    found: dict[str, tuple[float | None, ...]] = {"loss": (before.loss, after.loss)}
    if validation.rejected:
        margins = np.array([before.margins, after.margins])
        # DPO's own loss, with the first model as its reference: ln 2 for that one, and less for any improvement.
        losses = np.logaddexp(0, -job.dpo_beta * (margins - margins[0])).mean(axis=1)
        found |= {"preference_loss": tuple(losses), "preference_accuracy": tuple((margins > 0).mean(axis=1))}
    scored, failures = list(map(metric_of, job.scorers)), {}
    for name in scored:
        old_scores, new_scores = ([answer["scores"][name][side] for answer in answers] for side in _SIDES)
        found[name] = (_mean_of_known(old_scores), _mean_of_known(new_scores))
        if None in old_scores + new_scores:
            failures[name] = ScorerFailures(before=old_scores.count(None), after=new_scores.count(None))
    found["reward"] = tuple(_mean_of_all(found[name][side] for name in scored) for side in (0, 1))
    if before.forgetting_loss is not None and after.forgetting_loss is not None:
        found["forgetting_loss"] = (before.forgetting_loss, after.forgetting_loss)
        found["forgetting"] = (0, after.forgetting_loss - before.forgetting_loss)
    answered = any(example.trained.any() for example in validation.examples)
    wanted = names(job, answered=answered, pairs=bool(validation.rejected))
    return Comparison(
        metrics={name: Metric(before=found[name][0], after=found[name][1]) for name in wanted},
        answers=answers,
        counts=AnswerCounts(answered=len(answers), cut_off=len(cut_off), scorer_failures=failures),
        cut_off_before=len(before.cut_off),
    )


def reward(scorers: Scorers, answer: str, row: Row) -> float | None:
    """Returns the mean of the scorers' scores for an `answer` to `row`, or None if one of them fails."""
    return _mean_of_all(scorers.score(answer, row).values())


def objection(job: Job, comparison: Comparison) -> Objection | None:
    """Returns why the result of `job` must not be published, or None if it may be."""
    found = [Objection(Reason.NOT_IMPROVED, text) for text in _setbacks(job, comparison.metrics)]
    now, before, answered = comparison.counts.cut_off, comparison.cut_off_before, comparison.counts.answered
    if job.traits.needs_reward and now - before > _MOST_NEW_RUNAWAYS * answered:
        text = f"it has unlearned how to stop: {now:,} of {answered:,} answers reached the token limit"
        found.append(Objection(Reason.NOT_IMPROVED, f"{text}, and {before:,} did before training"))
    found += (Objection(Reason.REQUIREMENT_NOT_MET, text) for text in job.unmet(_tuned_values(comparison.metrics)))
    # Where the scorers decide whether the result is better, the figure that it must beat has to be whole too.
    failed = _failures(comparison.counts, list(comparison.counts.scorer_failures), also_before=job.traits.needs_reward)
    found = [*(Objection(Reason.SCORER_FAILED, text) for text in failed), *found]
    return Objection(found[0].reason, "; ".join(each.text for each in found)) if found else None


def unmet(job: Job, comparison: Comparison) -> list[str]:
    """Returns a phrase for each requirement of `job` that `comparison` misses, or that rests on a failed scorer."""
    required = {Requirement.parse(text).metric for text in job.require}
    scorers = [name for name in comparison.counts.scorer_failures if required & {name, "reward"}]
    return [*_failures(comparison.counts, scorers, also_before=False), *job.unmet(_tuned_values(comparison.metrics))]


def shown(answers: list[dict[str, Any]], count: int) -> list[dict[str, str]]:
    """Returns the first `count` of a comparison's `answers`, in the form that a status has."""
    return [{key: answer[key] for key in ("prompt", "expected", "before", "after")} for answer in answers[:count]]


def _setbacks(job: Job, metrics: Mapping[str, Metric]) -> Iterator[str]:
    """The method's own metric must improve, and no scorer may get worse."""
    for name in [job.traits.measure, *map(metric_of, job.scorers)]:
        before, after = metrics[name].before, metrics[name].after
        if before is None or after is None:
            continue
        if math.isclose(before, after, rel_tol=_ROUNDING):
            if name == job.traits.measure:
                yield f"the validation {name} stayed at {before:.4f}"
        elif metrics[name].gain(name) < 0:
            yield f"the validation {name} {'rose' if after > before else 'fell'} from {before:.4f} to {after:.4f}"


def _failures(counts: AnswerCounts, scorers: list[str], *, also_before: bool) -> Iterator[str]:
    for name in scorers:
        failures = counts.scorer_failures[name]
        if failures.after:
            yield f"the scorer {name} failed on {failures.after:,} of the tuned model's {counts.answered:,} answers"
        elif also_before:
            yield f"the scorer {name} failed on {failures.before:,} of the {counts.answered:,} answers before training"


def _tuned_values(metrics: Mapping[str, Metric]) -> dict[str, float]:
    return {name: metric.after for name, metric in metrics.items() if metric.after is not None}


def _mean_of_known(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None


def _mean_of_all(scores: Iterable[float | None]) -> float | None:
    listed = list(scores)
    return None if None in listed else _mean_of_known(listed)


def _prompt_of(row: Row) -> str:
    if len(row.messages) == 1:
        return row.messages[0]["content"] or ""
    return "\n".join(f"{turn['role']}: {turn['content'] or '(calls a tool)'}" for turn in row.messages)


def _scores(scorers: Scorers, row: Row, before: str, after: str) -> dict[str, dict[str, float | None]]:
    old, new = scorers.score(before, row), scorers.score(after, row)
    return {name: {"before": old[name], "after": new[name]} for name in old}
