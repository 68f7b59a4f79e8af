"""Batch inference. Answers are stored in parts as they come, so that a preempted job goes on where it was."""

import hashlib
import json
import math
import tempfile
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from workloads.artifacts import followups, hub
from workloads.artifacts.result_tokenizer import with_tokenizer_of
from workloads.artifacts.runs import Output
from workloads.artifacts.timeline import Phase
from workloads.config.kinds import PredictSpec
from workloads.data.example import WITHOUT_AN_EXPECTED_ANSWER, usual_length
from workloads.errors import JobError
from workloads.runtime import workers
from workloads.runtime.attempt import Attempt, conduct
from workloads.runtime.reporter import Reporter

ROWS_IN_A_PART = 256
_PLAN, _PARTS = "parts/plan.json", "parts"


class _Plan(BaseModel):
    """What the head needs to know to join the workers' parts."""

    keys: list[str]
    result: str
    counts: dict[str, int]


def main(path: str) -> int:
    """Runs the predict job in the job.json at `path`, and returns the exit status."""
    return conduct(path, _lead)


def _lead(attempt: Attempt[PredictSpec]) -> None:
    """Answers the rows on the workers, and joins their parts into one file."""
    attempt.on_workers(work)
    run, totals = attempt.run, Counter[str]()
    plan = _Plan.model_validate_json(run.store.read(run.key(_PLAN)) or b"")
    with attempt.journal() as journal, tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch:
        journal.phase("joining the answers")
        with Path(scratch, "all").open("w", encoding="utf-8") as file:
            for line in (line for key in plan.keys for line in run.lines(key)):
                row = json.loads(line)
                totals.update(rows=1, cut_off=not row["complete"])
                file.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n")
        if totals["rows"] != plan.counts["eval_rows"]:
            raise JobError(f"the store has {totals['rows']:,} answers to {plan.counts['eval_rows']:,} rows")
        attempt.confirm()
        run.store.write(run.predictions, Path(scratch, "all"))
        url = run.store.url_of(run.predictions)
        verdict = f"answered {totals['rows']:,} rows, in {url}"
        if totals["cut_off"]:
            verdict += f"; {totals['cut_off']:,} answers were cut off, so raise --max-new-tokens"
        details = {"predictions": url, "result": plan.result, **totals, "counts": plan.counts}
        journal.deliver(Output(verdict=verdict, details=details))
    run.store.remove(run.key(_PARTS))


def work(attempt: Attempt[PredictSpec]) -> None:
    """Answers this worker's share of the parts that are not stored yet."""
    from workloads.data.dataset import validation_set
    from workloads.trainer import device as devices
    from workloads.trainer import evaluation, generation
    from workloads.trainer import model as models

    device, run = devices.find(attempt.job.device), attempt.run
    spec, job, reference = followups.settle(attempt.spec, attempt.run.store, attempt.frozen.owner)
    with attempt.working() as (journal, scratch):
        reporter = Reporter(journal)
        reporter.phase("reading the data", Phase.DATA)
        base_files = hub.fetch(job.model, job.revision, weights=False).folder
        vocabulary = with_tokenizer_of(reference.store, base_files, scratch / "tokenizer")
        validation, sample = validation_set(
            attempt.signed(job), vocabulary, scratch / "data", rows=followups.wanted_rows(spec), cases=None
        )
        sample.require_prompts()
        cases, worker_count = validation.cases, max(1, job.workers)
        usual = usual_length(case.expected_tokens for case in cases)
        length = job.max_new_tokens or max(usual, WITHOUT_AN_EXPECTED_ANSWER)
        size = min(ROWS_IN_A_PART, math.ceil(len(cases) / worker_count))
        parts = [range(start, min(start + size, len(cases))) for start in range(0, len(cases), size)]
        # A part is named by a hash of its rows and settings, so no other part is ever taken for it.
        settings = [reference.url, job.model, job.precision, job.quantize, length]
        keys = [f"{_PARTS}/{_digest([settings, [cases[index] for index in part]])}.jsonl" for part in parts]
        if journal:
            plan = _Plan(keys=keys, result=reference.url, counts=sample.counts)
            run.store.write(run.key(_PLAN), plan.model_dump_json().encode())

        def stored() -> set[str]:
            return {f"{_PARTS}/{name}" for name in run.store.list(run.key(_PARTS))}

        done = stored()
        shard = list(zip(keys, parts, strict=True))[workers.rank() :: worker_count]
        mine = [(key, part) for key, part in shard if key not in done]
        if done.intersection(keys):
            reporter.note(f"Going on from {len(done.intersection(keys))} of {len(keys)} parts")
        if not mine:
            return
        reporter.phase(f"fetching and loading {reference.url}", Phase.MODEL)
        base = base_files if reference.full_weights else hub.fetch(job.model, job.revision, weights=True).folder
        result, tokenizer = reference.fetch(scratch / "result"), models.tokenizer(vocabulary)
        model = evaluation.load(job, base, result, devices.precision(job.precision, device), device)
        reader = generation.AnswerReader(model, tokenizer, job.chat_template_kwargs)
        for key, part in mine:
            if journal:
                finished = len(stored().intersection(keys))
                journal.phase(
                    f"answering: {min(finished * size, len(cases)):,} of {len(cases):,} rows are done", Phase.WORK
                )
            chosen = [cases[index] for index in part]
            prompts = [case.prompt for case in chosen]
            written = generation.answer(model, reader, prompts, length, device, computation=job.computation)
            lines = [
                {"row": row.place, "answer": text, "complete": complete, "expected": row.expected}
                | {"input": row.columns or {"messages": row.messages}}
                for (_, _, row), (text, complete) in zip(chosen, written, strict=True)
            ]
            attempt.confirm()
            run.write_lines(key, list(map(json.dumps, lines)))


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, default=vars).encode()).hexdigest()[:24]
