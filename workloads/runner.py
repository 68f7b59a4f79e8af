"""What runs inside the job: fetch, train, verify, publish. `python -m workloads.runner job.json`, once, on the head."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import logging
import os
import platform
import sys
import tempfile
from collections import Counter
from datetime import datetime
from pathlib import Path

from workloads import hub, verify, workers
from workloads.data.example import Dataset
from workloads.errors import JobError, TuneyardError, UnavailableError
from workloads.job import Job
from workloads.storage import checkpoints
from workloads.storage.documents import Files
from workloads.storage.journal import Journal
from workloads.storage.results import BaseModelRecord, DataRecord, EvalLoss, Figures, Manifest, ResultFolder
from workloads.storage.runs import FrozenJob, Heartbeat, RunFolder
from workloads.storage.store import open_store
from workloads.training.contract import Outcome, Progress
from workloads.verify import deep

# A URL that carries a credential stays out of the frozen job, and arrives in one of these variables.
SIGNED_URLS = {"data": "TUNEYARD_DATA_URL", "eval_data": "TUNEYARD_EVAL_DATA_URL"}
HELD_OUT = "held_out.safetensors"
LIBRARIES = ("tuneyard", "torch", "transformers", "peft", "ray")
# A spot pool may take any number of workers from a job that gets on. One that gets nowhere is started afresh.
LOSSES_AT_ONE_STEP = 3


def main(path: str) -> int:
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    frozen = FrozenJob.model_validate_json(Path(path).read_bytes())
    job = Job.thaw(frozen.settings)
    attempt = None
    try:
        run = _folder_of(job)
        result, losses = ResultFolder(run.store, run.name), Counter[int | None]()
        if (manifest := result.manifest()) and manifest.submitted != frozen.submitted:  # finished while this queued
            raise result.taken()
        heartbeat = run.heartbeat()
        if heartbeat and heartbeat.state == "succeeded":  # restarted just after its end; a rollback since must stand
            return 0
        attempt = run.claim()
        while result.manifest() is None:
            with Journal(run, attempt) as journal:
                journal.phase("lost a worker; starting again from the last checkpoint" if losses else "starting")
            try:
                workers.run(functools.partial(_work, job, frozen.submitted, attempt), job)
                break
            except workers.WorkerLostError:
                step = (run.heartbeat() or Heartbeat()).checkpoint_step
                losses[step] += 1
                if job.target == "local" or losses[step] == LOSSES_AT_ONE_STEP:
                    raise
                attempt = run.claim()
        with Journal(run, attempt) as journal:
            _publish(run, result, journal)
    except TuneyardError as error:
        return _report(job, attempt, error)
    return 0


def _work(job: Job, submitted: datetime, attempt: str) -> None:
    """One worker's part. Rank 0 also keeps the journal, and stores and verifies the result."""
    from workloads.training import device

    device.find(job.device)  # a missing GPU should fail before the model downloads
    run = _folder_of(job)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tuneyard-")))
        reporter = _Reporter(stack.enter_context(Journal(run, attempt)) if workers.rank() == 0 else None)
        reporter.phase("reading the data")
        data = _prepare(job, scratch / "data")
        reporter.phase(f"fetching {job.model}")
        model = hub.fetch(job.model, job.revision, weights=True)
        reporter.phase("loading and measuring the base model")
        from workloads.training.lora import train

        kept = checkpoints.StoredCheckpoints(
            run,
            attempt,
            job.identity(data.digest, hub.fingerprint(job.model)),
            scratch,
            note=reporter.note,
            saved=reporter.checkpointed,
        )
        stack.callback(kept.finish)
        outcome = train(job, model.folder, data, scratch / "adapter", kept, reporter)
        if outcome is None:
            return
        reporter.phase("uploading and verifying")
        run.confirm(attempt)
        result = ResultFolder(run.store, run.name)
        manifest = _manifest(job, submitted, model, data, outcome, result.upload(scratch / "adapter"))
        run.store.write(run.key(HELD_OUT), deep.pack(data.held_out))
        verified = verify.read_back(run.store, result.prefix, manifest, scratch / "read back")
        reporter.note(str(deep.reproduce_loss(verified, manifest, scratch / "read back", data.held_out)))
        run.confirm(attempt)
        result.seal(manifest)


def _prepare(job: Job, folder: Path) -> Dataset:
    from workloads.data.dataset import prepare

    signed = {key: os.environ[variable] for key, variable in SIGNED_URLS.items() if variable in os.environ}
    folder.mkdir()
    return prepare(job.model_copy(update=signed), hub.fetch(job.model, job.revision, weights=False).folder, folder)


def _publish(run: RunFolder, result: ResultFolder, journal: Journal) -> None:
    """A step of its own, so that a job which is killed after its verification does not train again."""
    manifest = result.manifest()
    if manifest is None:
        raise JobError("the workers ended without leaving an adapter")
    loss = manifest.results.eval_loss
    journal.record(f"held-out loss {loss.before:.4f} before, {loss.after:.4f} after")
    if not loss.is_worse:
        result.point_latest()
    checkpoints.discard(run)
    if loss.is_worse:
        raise JobError(
            f"the held-out loss rose from {loss.before:.4f} to {loss.after:.4f}, so latest.txt has not moved. The "
            f"adapter is kept at {result.url}. Try a lower --learning-rate or fewer --epochs, under another --name."
        )
    journal.end()


def _report(job: Job, attempt: str | None, error: TuneyardError) -> int:
    """Leaves the cause in the store if it can, and in the pod's log otherwise."""
    try:
        if attempt is None:
            raise error
        with Journal(_folder_of(job), attempt) as journal:
            for details in getattr(error, "__notes__", []):
                journal.record(details)
            journal.end(str(error), error.exit_status)
    except TuneyardError:
        print(f"error: {error}", flush=True)
    return os.EX_TEMPFAIL if isinstance(error, UnavailableError) else error.exit_status


def _folder_of(job: Job) -> RunFolder:
    assert job.store and job.name, "a frozen job has both"
    return RunFolder(open_store(job.store), job.name)


def _manifest(
    job: Job, submitted: datetime, model: hub.Model, data: Dataset, outcome: Outcome, files: Files
) -> Manifest:
    libraries = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            libraries[name] = importlib.metadata.version(name)
    loss = EvalLoss(before=outcome.loss_before, after=outcome.loss_after)
    return Manifest(
        name=str(job.name),
        submitted=submitted,
        base=BaseModelRecord(model=job.model, revision=model.revision, layers=outcome.layers),
        data=DataRecord(sha256=data.digest, counts=data.counts),
        settings=job.model_dump(mode="json", exclude={"env"}),  # a result is there to be shared
        libraries=libraries,
        results=Figures(eval_loss=loss, **dataclasses.asdict(outcome)),
        files=files,
    )


@dataclasses.dataclass(frozen=True)
class _Reporter:
    """Only rank 0 has a journal."""

    journal: Journal | None

    def phase(self, text: str) -> None:
        if self.journal:
            self.journal.phase(text)

    def note(self, text: str) -> None:
        if self.journal:
            self.journal.note(text)

    def progress(self, progress: Progress) -> None:
        if self.journal:
            self.journal.progress(dataclasses.asdict(progress))

    def checkpointed(self, step: int) -> None:
        if self.journal:
            self.journal.checkpointed(step)


if __name__ == "__main__":
    # By its own name, so that workers import these functions and are not sent copies.
    from workloads import runner

    sys.exit(runner.main(sys.argv[1]))
