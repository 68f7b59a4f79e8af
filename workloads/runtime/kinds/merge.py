"""Folds an adapter into its base model. The result is stored and verified like any whole model."""

import numpy as np

from workloads.artifacts import fingerprint, followups, hub
from workloads.artifacts.result_tokenizer import with_tokenizer_of
from workloads.artifacts.results import Change, Figures, ResultFolder
from workloads.artifacts.runs import Output
from workloads.artifacts.serving import Serving
from workloads.artifacts.timeline import Phase
from workloads.artifacts.verify import deep
from workloads.artifacts.verify.fingerprinting import Fingerprinting
from workloads.config.job import Job
from workloads.config.kinds import MergeSpec
from workloads.data.example import Example
from workloads.runtime.attempt import Attempt, conduct
from workloads.runtime.reporter import Reporter
from workloads.runtime.storing import base_record, store_verified

ROWS_COMPARED = 8
# Without the adapter's own validation rows, any tokens show whether the two compute the same.
_PROBE = deep.HeldOut([Example(np.arange(64, dtype=np.int32), np.arange(64) > 0)])


def main(path: str) -> int:
    """Runs the merge job in the job.json at `path`, and returns the exit status."""
    return conduct(path, _lead)


def _lead(attempt: Attempt[MergeSpec]) -> None:
    """Has a worker merge the adapter, and then reports the result. It runs on the head."""
    result = ResultFolder(attempt.run.store, attempt.run.name, full_weights=True)
    attempt.on_workers(work, done=result.manifest)
    with attempt.journal() as journal:
        journal.deliver(Output(verdict="merged and verified", details={"adapter": result.url, "full_weights": True}))


def work(attempt: Attempt[MergeSpec]) -> None:
    """Merges the adapter, and stores the whole model once that gives the same loss as the adapter on its base."""
    from workloads.artifacts.verify.prompts import Chosen, PromptWriter
    from workloads.trainer import device as devices
    from workloads.trainer import evaluation
    from workloads.trainer.methods import full

    device = devices.find(attempt.job.device)
    _, job, reference = followups.settle(attempt.spec, attempt.run.store, attempt.frozen.owner)
    precision = devices.precision(job.precision, device)
    with attempt.working() as (journal, scratch):
        reporter = Reporter(journal)
        reporter.phase(f"fetching {job.model} and {reference.url}", Phase.MODEL)
        base, adapter = hub.fetch(job.model, job.revision, weights=True), reference.fetch(scratch / "adapter")
        reporter.phase("measuring the model with and without its adapter", Phase.WORK)
        held_out = reference.held_out(attempt.run.store)
        kept, pool = held_out or _PROBE
        rows = kept[:ROWS_COMPARED]
        before, after = (
            evaluation.reproduce(job, base.folder, each, rows, precision, offload=True) for each in (None, adapter)
        )
        reporter.phase("merging")
        tokenizer = with_tokenizer_of(reference.store, base.folder, scratch / "tokenizer")
        layers, specs = full.merge(base.folder, adapter, tokenizer, precision, scratch / "result")
        reporter.phase("uploading and verifying", Phase.VERIFICATION)
        # The merged model inherits the adapter's rows and settings, and any reason to keep it from being the latest.
        source, loss = reference.manifest, Change(before=before, after=after)
        own = {"eval_loss": loss, "precision": precision, "device": devices.name(device)}
        figures = source.results.model_dump() if source and source.results else {"metrics": {"probe_loss": loss}}
        settings = source.settings if source and source.data else job.model_dump(mode="json", exclude={"env"})
        manifest = attempt.manifest(
            full_weights=True,
            base=base_record(job.model, base.revision, layers, specs),
            data=source and source.data,
            settings=settings | {"start_from": reference.url, "quantize": "none", "device": job.device},
            results=Figures.model_validate({"steps": 0, "rows_per_second": 0, "answers": []} | figures | own),
            serving=source.serving.for_whole_model() if source else Serving(),
            files={},
        )
        writer, out = PromptWriter(tokenizer, source.settings if source else {}), scratch / "result"
        if known := fingerprint.read(reference.store, source):
            chosen = Chosen([probe.prompt for probe in known.probes], known.has_users_rows)
        else:
            chosen = writer.from_tokens(held_out.examples if held_out else [])
        fingerprinting = Fingerprinting(Job.thaw(manifest.settings), base.folder, out, writer, chosen, precision)
        verified = store_verified(
            attempt, manifest, out, deep.HeldOut(rows, pool), base.folder, fingerprinting, reporter
        )
        reporter.note(str(verified))
