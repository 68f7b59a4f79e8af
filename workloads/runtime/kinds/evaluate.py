"""Measures a result and its base model on the same rows."""

import dataclasses
import json

from workloads.artifacts import followups, hub
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.result_tokenizer import with_tokenizer_of
from workloads.artifacts.runs import ANSWERS, Output
from workloads.artifacts.timeline import Phase
from workloads.config.kinds import EvaluateSpec
from workloads.data.example import label_ids
from workloads.evaluation import metrics, report
from workloads.evaluation.scoring import Scorers
from workloads.runtime.attempt import Attempt, conduct
from workloads.runtime.reporter import Reporter
from workloads.storage.store import Store

_FINDINGS = "evaluation.json"


def main(path: str) -> int:
    """Runs the evaluate job in the job.json at `path`, and returns the exit status."""
    return conduct(path, _lead, afterwards=lambda attempt: report.leave(attempt.run, attempt.job, attempt.frozen))


def _lead(attempt: Attempt[EvaluateSpec]) -> None:
    """Evaluates on the workers, and delivers what they found."""
    attempt.on_workers(work)
    with attempt.journal() as journal:
        journal.deliver(Output.model_validate_json(attempt.run.store.read(attempt.run.key(_FINDINGS)) or b""))


def work(attempt: Attempt[EvaluateSpec]) -> None:
    """Does one worker's part of the evaluation. Rank 0 also scores the answers, and stores the findings."""
    from workloads.data.dataset import validation_set
    from workloads.data.new_tokens import mark_as_new
    from workloads.trainer import device, evaluation

    device.find(attempt.job.device)
    spec, job, reference = followups.settle(attempt.spec, attempt.run.store, attempt.frozen.owner)
    with attempt.working() as (journal, scratch):
        reporter = Reporter(journal)
        reporter.phase("reading the data", Phase.DATA)
        scorers = Scorers(job.scorers, spec.scorers, reporter.note)
        base_files = hub.fetch(job.model, job.revision, weights=False).folder
        vocabulary = with_tokenizer_of(reference.store, base_files, scratch / "tokenizer")
        validation, sample = validation_set(
            attempt.signed(job), vocabulary, scratch / "data", rows=followups.wanted_rows(spec), cases=job.answered_rows
        )
        validation = dataclasses.replace(validation, trained_tokens=_trained_tokens(reference, attempt.run.store))
        reporter.phase(f"fetching {job.model} and {reference.url}", Phase.MODEL)
        base, result = hub.fetch(job.model, job.revision, weights=True).folder, reference.fetch(scratch / "result")
        base = with_tokenizer_of(reference.store, base, scratch / "model")
        if reference.manifest:
            mark_as_new(reference.manifest.settings.get("special_tokens") or (), base_files, base)
        reporter.phase(f"measuring both on {sample.counts['eval_rows']:,} rows", Phase.WORK)
        before, after = evaluation.compare(job, base, result, validation, reporter.note)
        if journal is None:
            return
        comparison = metrics.compare(job, validation, before, after, scorers)
        attempt.run.write_lines(ANSWERS, list(map(json.dumps, comparison.answers)))
        for warning in comparison.counts.warnings():
            reporter.note(warning)
        unmet = metrics.unmet(job, comparison)
        details = {
            "result": reference.url,
            "model": job.model,
            "rows": sample.counts["eval_rows"],
            "counts": sample.counts,
            "metrics": {name: metric.model_dump() for name, metric in comparison.metrics.items()},
            "answers": metrics.shown(comparison.answers, job.examples),
            "answer_counts": comparison.counts.model_dump(),
        }
        verdict = "; ".join(unmet) or f"measured {reference.url} against {job.model}, on {details['rows']:,} rows"
        findings = Output(verdict=verdict, details=details, failed=bool(unmet))
        attempt.run.store.write(attempt.run.key(_FINDINGS), findings.model_dump_json().encode())


def _trained_tokens(result: ResultReference, store: Store) -> set[int]:
    """Returns the labels in the validation rows that training kept. They show which end token the result learned."""
    kept = result.held_out(store) if result.manifest and result.manifest.data else None
    return label_ids(kept.examples) if kept else set()
