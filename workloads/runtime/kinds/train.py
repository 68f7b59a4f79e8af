"""What a fine-tune or a `tune` runs inside its job: fetch, train, verify, publish."""

import dataclasses
import functools
import importlib
import json
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from workloads.artifacts import checkpoints, hub, tokens
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.result_tokenizer import with_tokenizer_of
from workloads.artifacts.results import (
    Change,
    DataRecord,
    Figures,
    ResultFolder,
)
from workloads.artifacts.runs import ANSWERS
from workloads.artifacts.serving import TEMPLATE_FILE, Serving
from workloads.artifacts.timeline import Phase
from workloads.artifacts.verify import deep
from workloads.artifacts.verify.fingerprinting import Fingerprinting
from workloads.config import tuning
from workloads.config.job import Job
from workloads.config.kinds import TrainSpec
from workloads.data.example import Dataset, Prompting
from workloads.errors import JobError, TuneyardError
from workloads.evaluation import metrics, report, scoring
from workloads.evaluation.scoring import Scorers
from workloads.runtime import publishing, weights, workers
from workloads.runtime.attempt import Attempt, conduct
from workloads.runtime.reporter import Reporter
from workloads.runtime.storing import base_record, store_verified
from workloads.trainer.contract import Assignment, Candidate, Outcome
from workloads.trainer.model_files import write_chat_template


def main(path: str) -> int:
    """Runs the fine-tune in the job.json at `path`, and returns the exit status."""
    return conduct(path, fine_tune, afterwards=lambda attempt: report.leave(attempt.run, attempt.job, attempt.frozen))


def fine_tune(attempt: Attempt[TrainSpec]) -> None:
    """Trains on the workers, and then publishes their result."""
    attempt.spec.job = checkpoints.resumed(attempt.run, with_start_from_applied(attempt))
    result = ResultFolder(attempt.run.store, attempt.run.name, attempt.job.traits.full_weights)
    attempt.on_workers(work, done=lambda: not publishing.needs_a_worker(attempt, result))
    tokens.discard(attempt.run)
    if (manifest := result.manifest()) and manifest.winner:  # for the report
        attempt.spec = attempt.spec.with_settings(**manifest.winner)
    with attempt.journal() as journal:
        publishing.publish(attempt, result, journal)


def with_start_from_applied(attempt: Attempt[TrainSpec]) -> Job:
    """Returns the job with what it inherits from `start_from`, which the client may have been unable to read."""
    job = attempt.job
    return ResultReference.find(attempt.run.store, job.start_from).continued_by(job) if job.start_from else job


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a worker has fetched and prepared."""

    data: Dataset
    base: hub.Model
    model: Path
    """The base model's folder, with the tokenizer that encoded `data`."""
    start: Path | None
    """The adapter to go on from."""
    serving: Serving
    scorers: Scorers


def work(attempt: Attempt[TrainSpec]) -> None:
    """Does one worker's part of the training. Rank 0 also keeps the journal, and stores and offers the result."""
    from workloads.trainer import device

    device.find(attempt.job.device)  # a missing GPU should fail before the model downloads
    result = ResultFolder(attempt.run.store, attempt.run.name, attempt.job.traits.full_weights)
    with attempt.working() as (journal, scratch), ThreadPoolExecutor(1) as transfers:
        reporter = Reporter(journal)
        inputs = _fetch_inputs(attempt, reporter, scratch, transfers)
        if not result.manifest():  # or the last attempt was stopped between storing it and offering it
            if not workers.all_have(inputs.data.digest):
                raise JobError("the workers read different rows, so the data has changed. Submit the job again.")
            _train_and_store(attempt, inputs, reporter, scratch)
        if journal:
            setup = publishing.EvaluationSetup(inputs.model, inputs.data.validation, inputs.scorers, scratch)
            publishing.compete(attempt, result, journal, setup)


def _fetch_inputs(attempt: Attempt[TrainSpec], reporter: Reporter, scratch: Path, transfers: Executor) -> Inputs:
    """The tokens and the weights download while the libraries load. Each phase counts only the wait for its part."""
    job, stored = attempt.job, tokens.StoredTokens(attempt.run, attempt.frozen.id)
    token_download = transfers.submit(stored.download, scratch)
    reporter.phase(f"fetching {job.model}", Phase.MODEL)
    base_files = hub.fetch(job.model, job.revision, weights=False).folder
    weight_download = weights.start_download(job.model, job.revision)
    reporter.phase("loading the libraries", Phase.WORKERS)
    from workloads.data import dataset
    from workloads.data.new_tokens import with_new_tokens
    from workloads.trainer import hub_kernels

    hub_kernels.disable()
    importlib.import_module("workloads.trainer.model")
    if weight_download.done():
        weight_download.result()  # its failure should not wait for the rows
    reporter.phase("reading the data", Phase.DATA)
    scorers = Scorers(job.scorers, attempt.spec.scorers, reporter.note)
    previous = ResultReference.find(attempt.run.store, job.start_from) if job.start_from else None
    adapter = previous if previous and not previous.full_weights else None

    def with_own_tokenizer(base: Path, name: str) -> Path:
        files = with_tokenizer_of(adapter.store, base, scratch / name) if adapter else base
        return with_new_tokens(job, files, scratch / f"{name}-new-tokens", continues_adapter=bool(adapter))

    own_files = with_own_tokenizer(base_files, "tokenizer")
    if not (data := _stored_dataset(token_download, job, own_files, reporter)):
        reporter.phase("tokenising the rows")
        data = dataset.prepare(attempt.signed(job), own_files, scratch / "data")
        if reporter.journal:
            transfers.submit(_keep_tokens, attempt, stored, scratch / "data" / dataset.TOKENS, reporter)
    serving = _serving(job, data.prompting, base_files, own_files) if reporter.journal else Serving()
    reporter.phase(f"waiting for the weights of {job.model}", Phase.MODEL)
    base = weight_download.result()
    model = with_own_tokenizer(base.folder, "model")
    return Inputs(data, base, model, adapter.fetch(scratch / "start") if adapter else None, serving, scorers)


def _stored_dataset(token_download: Future[Path | None], job: Job, model: Path, reporter: Reporter) -> Dataset | None:
    """Returns the dataset that `token_download` fetches, if it is the one that `job` would make with `model`."""
    from workloads.data.dataset import reopen

    try:
        folder = token_download.result()
    except (TuneyardError, OSError) as error:
        reporter.note(f"The stored tokens are passed over: {error}")
        return None
    data = reopen(job, model, folder) if folder else None
    if folder and not data:
        reporter.note("The stored tokens are passed over: they were made with another tokenizer or other settings.")
    return data


def _keep_tokens(attempt: Attempt[TrainSpec], stored: tokens.StoredTokens, folder: Path, reporter: Reporter) -> None:
    try:
        attempt.confirm()
        stored.upload(folder)
    except TuneyardError as error:
        reporter.note(f"The tokens are not stored, so a resume would make them again: {error}")


def _train_and_store(attempt: Attempt[TrainSpec], inputs: Inputs, reporter: Reporter, scratch: Path) -> None:
    # A search reports no steps until it has a winner.
    reporter.phase("loading and measuring the base model", Phase.TRAINING if attempt.spec.grid else Phase.FIRST_STEP)
    from workloads.trainer import methods

    job, data, scorers, out = attempt.job, inputs.data, inputs.scorers, scratch / "result"
    kept = checkpoints.StoredCheckpoints(
        attempt.run,
        str(attempt.token),
        job.identity(data.digest, hub.fingerprint(job.model))
        | scoring.identity(job, attempt.spec.scorers)
        | {"--try": attempt.spec.grid},
        scratch,
        tokens_corrected=data.tokens_corrected,
        note=reporter.note,
        saved=reporter.checkpointed,
    )
    reward = functools.partial(metrics.reward, scorers)
    tried = tuning.candidates(attempt.spec.grid) if attempt.spec.grid else []
    candidates = [Candidate(settings, job.model_copy(update=settings)) for settings in tried]
    assignment = Assignment(
        job, inputs.model, data, out, kept, reporter, inputs.start, reward, inputs.base.folder, candidates
    )
    try:
        if outcome := methods.train(assignment):
            if outcome.trials:
                attempt.spec = attempt.spec.with_settings(**outcome.trials[0]["settings"])
            _store(attempt, inputs, outcome, out, reporter)
    finally:
        kept.finish()


def _store(attempt: Attempt[TrainSpec], inputs: Inputs, outcome: Outcome, out: Path, reporter: Reporter) -> None:
    from workloads.artifacts.verify.prompts import PromptWriter
    from workloads.trainer.adapter import has_trained_tokens

    job, data, scorers, serving = attempt.job, inputs.data, inputs.scorers, inputs.serving
    for name, count in scorers.failures.items():
        reporter.note(f"In training, the scorer {name} failed on {count:,} of {scorers.scored:,} answers.")
    if serving.chat_template:
        write_chat_template(out, data.prompting.template)
    serving = serving.model_copy(update={"needs_merge": has_trained_tokens(out)})
    reporter.phase("uploading and verifying", Phase.VERIFICATION)
    manifest = attempt.manifest(
        full_weights=job.traits.full_weights,
        base=base_record(job.model, inputs.base.revision, outcome.layers, outcome.tensors),
        data=DataRecord(sha256=data.digest, counts=data.counts),
        results=_figures(attempt, data, outcome, scorers),
        serving=serving.for_whole_model() if job.traits.full_weights else serving,
        files={},
    )
    writer = PromptWriter(inputs.model, manifest.settings)
    chosen, held_out = writer.from_cases(data.fingerprint_cases), deep.HeldOut(outcome.held_out, data.pool)
    fingerprinting = Fingerprinting(job, inputs.base.folder, out, writer, chosen, outcome.precision)
    verified = store_verified(attempt, manifest, out, held_out, inputs.base.folder, fingerprinting, reporter)
    reporter.phase("publishing")
    reporter.note(str(verified))


def _serving(job: Job, prompting: Prompting, base: Path, own: Path) -> Serving:
    """What a server that has the model in `base` must be told of rows that were tokenised with the files in `own`."""
    from workloads.data import tokenizer

    theirs = tokenizer.load(base)
    return Serving(
        chat_template=TEMPLATE_FILE if prompting.template not in ("", theirs.template) else None,
        own_tokenizer=own != base and not tokenizer.load(own).has_the_tokens_of(theirs),
        chat_template_kwargs=job.chat_template_kwargs,
        stop_token_ids=list(prompting.stop_token_ids),
        skip_special_tokens=not prompting.answers_have_special_tokens,
    )


def _figures(attempt: Attempt[TrainSpec], data: Dataset, outcome: Outcome, scorers: Scorers) -> Figures:
    job = attempt.job
    comparison = metrics.compare(job, data.validation, outcome.before, outcome.after, scorers)
    attempt.run.write_lines(ANSWERS, list(map(json.dumps, comparison.answers)))
    objection = metrics.objection(job, comparison)
    return Figures(
        eval_loss=Change(before=outcome.before.loss, after=outcome.after.loss),
        metrics=comparison.metrics,
        objection=objection.text if objection else None,
        objection_reason=objection.reason if objection else None,
        steps=outcome.steps,
        best_step=outcome.best_step,
        validation_curve=outcome.curve,
        trials=outcome.trials,
        rows_per_second=outcome.rows_per_second,
        precision=outcome.precision,
        device=outcome.device,
        answers=metrics.shown(comparison.answers, job.examples),
        answer_counts=comparison.counts,
    )
