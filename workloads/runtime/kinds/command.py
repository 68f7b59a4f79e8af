"""What `run` runs inside the job: the user's command, in a copy of their folder, and what it leaves there."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import workloads
from workloads.artifacts import documents, verify
from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.journal import Journal
from workloads.artifacts.results import BaseModelRecord, ResultFolder
from workloads.artifacts.runs import ARCHIVE, OUTPUT, UNVERIFIED, Output
from workloads.artifacts.timeline import Phase
from workloads.artifacts.verify import Verified
from workloads.config.kinds import CommandSpec
from workloads.config.placement import LATEST, Placement
from workloads.errors import InputError, JobError, Reason, TuneyardError
from workloads.runtime import process, workers
from workloads.runtime.attempt import Attempt, conduct, print_failure
from workloads.storage.store import Store, open_store

RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def main(path: str) -> int:
    """Runs the command that the job.json at `path` holds, and returns the exit status. Only node 0 reports."""
    if os.environ.get("PET_NODE_RANK", "0") == "0":
        return conduct(path, _lead)
    try:
        _carry_out(Attempt.read(path), process.Transcript(None))
    except TuneyardError as error:
        return print_failure(error)
    return 0


def _lead(attempt: Attempt[CommandSpec]) -> None:
    """The head's part, or the first node's."""
    spec, run, details = attempt.spec, attempt.run, {}
    result, verdict = ResultFolder(run.store, run.name), "the command ended well"
    with attempt.journal() as journal:
        if not result.manifest():  # or an earlier attempt was stopped just short of its end
            _carry_out_and_keep(attempt, journal)
        if spec.adapter:
            unmeasured = Verdict(True, "it is the adapter of a command, which has no figures to compare")
            journal.decide(Alias(run.store, LATEST).offer(result, attempt.frozen.owner, lambda present: unmeasured))
            details["adapter"] = result.url
            verdict += (
                ", and its adapter is published. Its files and tensors are verified, but nothing has loaded it: "
                f"`verify {run.name} --deep` does"
            )
        if spec.output and run.store.list(run.key(OUTPUT)):
            details["output"] = run.store.url_of(run.key(OUTPUT))
            verdict += f"; its output is in {details['output']}"
        elif spec.output:
            verdict += f", but left nothing in {spec.output}. Check --output"
        failed = bool(spec.output) and "output" not in details
        journal.deliver(Output(verdict=verdict, details=details, failed=failed), Reason.NO_RESULT)


def _carry_out_and_keep(attempt: Attempt[CommandSpec], journal: Journal) -> None:
    spec, folder = attempt.spec, _folder()
    try:
        with process.Transcript(journal) as transcript:
            _carry_out(attempt, transcript)
    finally:  # what a failed command wrote may say why
        if spec.output:
            _keep(attempt, folder / spec.output, OUTPUT)
    if spec.adapter:
        transcript.phase("uploading and verifying", Phase.VERIFICATION)
        with contextlib.chdir(folder):  # the adapter may name its base model by a path from there
            journal.record(str(_store(attempt, Path(spec.adapter), spec.model)))


def _carry_out(attempt: Attempt[CommandSpec], transcript: process.Transcript) -> None:
    spec, folder, archive = attempt.spec, _folder(), Path(ARCHIVE).absolute()
    if spec.archive_in_store:
        attempt.run.store.download(attempt.run.upload_key(attempt.frozen.id, ARCHIVE), archive)
    _unpack(archive, folder)
    for url in spec.fetch:
        transcript.phase(f"fetching {url}", Phase.DATA)
        try:
            _fetch(open_store(url), folder / url.rpartition("/")[2])
        except OSError as error:
            raise InputError(f"cannot copy {url} into the command's folder: {error}. Check --fetch.") from None
    transcript.phase("running the command", Phase.WORK)
    with _ray(attempt.job, archive) as for_ray:
        process.run(spec.command, folder, _environment(attempt.job) | for_ray, transcript)


def _folder() -> Path:
    return Path("folder").absolute()


def _unpack(archive: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # on this machine, an earlier attempt's
    folder.mkdir()
    with zipfile.ZipFile(archive) as packed:
        for entry in packed.infolist():
            Path(packed.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777 | 0o600)


def _fetch(source: Store, path: Path) -> None:
    for name in source.file_names():
        if source.folder:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / name, path / name)
        else:
            source.download(name, path / name)


@contextlib.contextmanager
def _ray(job: Placement, archive: Path) -> Iterator[dict[str, str]]:
    """The variables with which a `ray.init()` in the command joins the job's Ray, whose workers get the folder too."""

    def joining(**more: object) -> dict[str, str]:
        config = json.loads(os.environ.get(RAY_JOB, "{}"))
        config["runtime_env"] = config.get("runtime_env", {}) | {"working_dir": str(archive), **more}
        return {RAY_JOB: json.dumps(config), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}  # the command's own settings win

    if not job.launcher.on_cluster and job.workers > 1:
        with workers.local_ray(job.workers):
            import ray

            address = str(ray.get_runtime_context().gcs_address)
            yield joining(env_vars={"HOME": str(Path.home())}) | {"RAY_ADDRESS": address}
    else:
        yield joining() if job.launcher.ray_cluster else {}


def _environment(job: Placement) -> dict[str, str]:
    # The command may be another environment's Python, which must not import this one's packages.
    ours = str(Path(workloads.__file__).parents[1])
    paths = os.environ.get("PYTHONPATH", "").removeprefix(ours + os.pathsep)
    return {
        **os.environ,
        "PYTHONPATH": "" if paths == ours else paths,
        "TUNEYARD_JOB": str(job.name),
        "TUNEYARD_STORE": str(job.store),
        "TUNEYARD_WORKERS": str(max(1, job.workers)),
        "TUNEYARD_DEVICE": job.device,
    }


def _store(attempt: Attempt[CommandSpec], folder: Path, model: str | None) -> Verified:
    if not folder.is_dir():
        raise JobError(f"the command ended well, but left no folder {folder}. Check --adapter.", Reason.NO_RESULT)
    if (theirs := folder / documents.MANIFEST).exists():
        theirs.rename(theirs.with_stem("trainer-manifest"))
    try:
        return _upload_and_verify(attempt, folder, model)
    except TuneyardError as error:  # it may have cost hours, and the fault may be only in its base model's name
        kept = _keep(attempt, folder, UNVERIFIED)
        raise JobError(f"{error}\nThe folder is kept at {kept}", Reason.VERIFICATION_FAILED) from error


def _upload_and_verify(attempt: Attempt[CommandSpec], folder: Path, model: str | None) -> Verified:
    result = ResultFolder(attempt.run.store, attempt.run.name)
    base = BaseModelRecord(**verify.base_of_adapter(folder, model)._asdict())
    attempt.confirm()
    manifest = attempt.manifest(base=base, files=result.upload(folder))
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch, result.verifying():
        verified = verify.read_back(result.store, result.prefix, manifest, Path(scratch))
    attempt.confirm()
    result.seal(manifest)
    return verified


def _keep(attempt: Attempt[CommandSpec], path: Path, name: str) -> str:
    attempt.confirm()
    documents.upload(attempt.run.store, attempt.run.key(name), path)
    if path.is_file():
        attempt.run.store.write(attempt.run.key(f"{name}/{path.name}"), path)
    return attempt.run.store.url_of(attempt.run.key(name))
