"""From a spec to a started task: the one path for every kind of job. Every check comes before the first write."""

import contextlib
import logging
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from workloads.artifacts import hub
from workloads.artifacts.cost import Cost
from workloads.artifacts.runs import JOB_FILE, SIGNED_URLS, FrozenJob, Heartbeat, RunFolder, new_submission_id
from workloads.artifacts.tokens import discard as discard_tokens
from workloads.client import credentials, names, requirements, tracking, uploads
from workloads.client.destination import Destination
from workloads.client.remote_run import RemoteRun, run_at
from workloads.client.run import Run
from workloads.config.assessment import file_of
from workloads.config.kinds import ModelSpec, Spec, TrainSpec
from workloads.config.placement import NO_QUEUE, Placement
from workloads.config.secrets import is_secret
from workloads.data.sources import shown
from workloads.errors import InputError, Reason, TuneyardError
from workloads.evaluation import scoring
from workloads.launchers.task import Launcher, Task
from workloads.storage.folder import NotMountedError
from workloads.storage.schemes import claim_of, is_url
from workloads.storage.store import open_store

AnySpec = TypeVar("AnySpec", bound=Spec)
AnyModelSpec = TypeVar("AnyModelSpec", bound=ModelSpec)
AnyPlacement = TypeVar("AnyPlacement", bound=Placement)
log = logging.getLogger(__name__)


def check(spec: Spec, destination: Destination, files: Mapping[str, bytes] = {}) -> bool:
    """Checks that the job could run at `destination`, and logs warnings. It changes nothing.

    Args:
        spec: The job, with its name.
        destination: Where it would go.
        files: What travels with its code, by name.

    Returns:
        Whether its model and its data can be checked from this machine too.

    Raises:
        InputError: If it could never run.
    """
    store = destination.readable_store
    if store is None and uploads.local_data(spec):
        raise InputError(
            f"data on this machine goes to the pods through the store, and {spec.job.store} is not mounted here. "
            "Copy the data to the volume, and give it as pvc://CLAIM/PATH."
        )
    task = draft(spec, destination, files)
    for warning in [*destination.launcher.check(task), *_warnings(spec, destination.environ)]:
        log.warning(warning)
    tracking.announce(spec, destination.environ)
    if not isinstance(spec, ModelSpec):
        return False
    if hidden := _readable_only_in_pods(spec, destination):
        log.warning("%s cannot be read from here, so the data and the model are first checked inside the job", hidden)
    return not hidden


def launch(
    spec: Spec,
    destination: Destination,
    *,
    force: bool = False,
    files: Mapping[str, bytes] = {},
    large_files: Mapping[str, Path] = {},
    tokens: Path | None = None,
) -> Run:
    """Uploads what the job needs, wins its name, records it and starts it.

    Args:
        spec: The checked job, with its name.
        destination: Where it goes.
        force: Whether to take the name over from a live job, or from another user.
        files: What travels with its code, by name.
        large_files: What goes through the store, by name.
        tokens: The folder with a fine-tune's rows in tokens, which spares its workers making them.

    Returns:
        The started run.

    Raises:
        InputError: If its name is in use, or the launcher refuses it.
    """
    store, identity = destination.readable_store if spec.kind.is_recorded else None, identity_of(spec.job, destination)
    if store and spec.kind.keeps_its_name:
        identity["earlier"] = _cost_so_far(RunFolder(store, str(spec.job.name)), destination)
    task = task_of(spec, destination.environ, files, credentials.hub_token(spec, destination.environ), **identity)
    frozen = FrozenJob.model_validate_json(task.files[JOB_FILE])
    if store is None:
        _start(task, destination, force)
        return RemoteRun(destination, task.name, frozen)
    run = RunFolder(store, task.name)
    try:
        uploads.upload(spec, run, frozen.id)
        for name, path in large_files.items():
            store.write(run.upload_key(frozen.id, name), path)
        if tokens:
            uploads.upload_tokens(tokens, run, frozen.id)
        # Only now, since checks and uploads may have taken minutes.
        submissions_seen = names.require_free(destination, task.name, spec.kind, force=force)
        run.freeze(frozen, submissions_seen)
    except BaseException:
        with contextlib.suppress(TuneyardError):
            uploads.discard(run, frozen.id)
        raise
    try:
        run.require_current(frozen.id)  # or `force` would stop the submission that has just taken the name
        if tokens:
            discard_tokens(run, but=frozen.id)
        _start(task, destination, force)
    except BaseException as error:
        ending = {
            "cause": f"not started: {str(error) or 'interrupted'}",
            "exit_status": getattr(error, "exit_status", 1),
        }
        heartbeat = run.heartbeat() or Heartbeat(submission=frozen.id)
        if heartbeat.submission == frozen.id:
            run.beat(heartbeat.carried_over(state="failed", reason=Reason.NOT_STARTED, **ending))
        raise
    return run_at(destination, task.name, frozen)


def draft(spec: Spec, destination: Destination, files: Mapping[str, bytes] = {}) -> Task:
    """Returns a task to check or to show. It names its owner, since a team's namespace accepts no other."""
    return task_of(spec, destination.environ, files, owner=destination.user)


def task_of(
    spec: Spec,
    environ: Mapping[str, str] = {},
    files: Mapping[str, bytes] = {},
    secrets: Mapping[str, str] = {},
    **identity: Any,
) -> Task:
    """Returns the task for a new submission of `spec`. Whatever holds a credential moves into the task's secrets.

    Args:
        spec: The job, with its name.
        environ: The user's variables, from which the store's keys are taken.
        files: What travels with its code, by name.
        secrets: More variables for its Secret.
        identity: Fields of its `FrozenJob`, such as `owner`.
    """
    submission, job = new_submission_id(), spec.job
    secrets = {**secrets, **credentials.store_keys(spec, environ), **tracking.variables(spec, environ)}
    packages = (*requirements.of(spec), *(tracker.requirement for tracker in tracking.used_by(spec, environ)))
    secrets |= {name: value for name, value in job.env.items() if is_secret(name, value)}
    public: dict[str, Any] = {"env": {name: value for name, value in job.env.items() if name not in secrets}}
    for key, location in spec.data.items():
        if shown(location) != location:
            secrets[SIGNED_URLS[key]], public[key] = location, shown(location)
    volumes = sorted({*job.volumes, *filter(None, map(claim_of, spec.locations))})
    spec = spec.with_settings(**public, **uploads.urls(spec, submission), volumes=volumes)
    queue = job.queue if job.launcher.on_cluster and job.queue != NO_QUEUE else None
    frozen = FrozenJob.of(spec, id=submission, queue=queue, **identity)
    return Task(
        str(job.name),
        ("python", "-m", "workloads.runtime", JOB_FILE),
        {JOB_FILE: frozen.encode(), **files},
        spec.job.model_copy(update={"max_hours": job.time_limit}),
        packages,
        secrets,
        on_every_node=spec.kind.on_every_node,
        only_for_workers=requirements.NEEDING_TORCH if spec.kind.needs_trainer else (),
        warm_up=("python", "-m", "workloads.runtime.warm_up", JOB_FILE) if _gains_by_warming_up(spec) else (),
        submission=submission,
        owner=frozen.owner,
    )


def _gains_by_warming_up(spec: Spec) -> bool:
    downloads = isinstance(spec, TrainSpec) and not hub.is_folder(spec.job.model)
    return spec.kind.needs_trainer and (spec.job.install or downloads)


def identity_of(job: Placement, destination: Destination) -> dict[str, Any]:
    """Returns the fields of a `FrozenJob` that say whose `job` is, what it gets at `destination`, and at what price."""
    launcher = destination.launcher
    gpu = launcher.gpu(job)
    has_gpus = job.accelerator != "none" if job.launcher.on_cluster else gpu is not None
    return {
        "owner": destination.user,
        "cluster": destination.cluster,
        "gpus": max(1, job.workers) if has_gpus else 0,
        "gpu_model": f"{gpu.name} {gpu.memory_gib:.0f} GiB" if gpu else "",
        "price": launcher.price(job),
    }


def named(spec: AnySpec) -> AnySpec:
    """Returns `spec` with a generated name, unless it has one."""
    generated = f"{spec.kind.name_prefix}-{random.SystemRandom().randrange(10**10):010}"
    return spec.with_settings(name=spec.job.name or generated)


def fitted(job: AnyPlacement, launcher: Launcher) -> AnyPlacement:
    """Returns `job` with no more workers than `launcher` has room for, unless somebody chose their number."""
    most = None if "workers" in job.model_fields_set else launcher.most_workers(job)
    if most is None or most >= job.workers:
        return job
    log.info("Using %d of the usual %d workers, to fit the cluster. --workers chooses.", most, job.workers)
    return job.model_copy(update={"workers": most})


def single_pod(job: Placement, destination: Destination | None = None) -> Placement:
    """Returns `job` as a command or a workspace runs it: in one pod, unless somebody chose its workers.

    With a `destination`, the store becomes its absolute URL.
    """
    changes: dict[str, Any] = {"store": destination.store_url} if destination else {}
    if "workers" not in job.model_fields_set:
        changes["workers"] = 0 if job.launcher.ray_cluster else 1
    return job.placement().model_copy(update=changes)


def self_contained(spec: AnyModelSpec, destination: Destination, stored: Mapping[str, str] = {}) -> AnyModelSpec:
    """Returns `spec` with absolute paths and its scorers' code, since the job runs in a folder of its own.

    `stored` has the text to use for a scorer's file that is not on this machine.
    """
    job = spec.job
    paths: dict[str, Any] = {"store": destination.store_url}
    if hub.is_folder(job.model) and Path(job.model).expanduser().exists():
        paths["model"] = str(Path(job.model).expanduser().resolve())
    paths["scorers"] = [str(Path(each).expanduser().absolute()) if file_of(each) else each for each in job.scorers]
    for key, location in spec.data.items():
        if not is_url(location) and (path := Path(location).expanduser()).exists():
            paths[key] = str(path.resolve())
    return spec.with_settings(**paths).model_copy(update={"scorers": scoring.read_files(paths["scorers"], stored)})


def _start(task: Task, destination: Destination, force: bool) -> None:
    launcher = destination.launcher
    if force and (live := launcher.status(task.name)) and not live.state.final:
        launcher.cancel(task.name, submission=live.submission, by=destination.user)
    launcher.start(task)


def _cost_so_far(run: RunFolder, destination: Destination) -> Cost:
    """Returns what the submissions of `run` have cost. The next one replaces the figures from which that is known."""
    status = Run(destination, run.name).status() if run.store.read(run.key(JOB_FILE)) else None
    if not (status and status.cost):
        return Cost()
    return Cost(phases=status.phases, gpu_hours=status.cost["gpu_hours"], dollars=status.cost["dollars"])


def _warnings(spec: Spec, environ: Mapping[str, str]) -> Iterator[str]:
    if spec.job.launcher.on_cluster and isinstance(spec, ModelSpec):
        model = spec.job.model
        if hub.is_folder(model) and Path(model).exists():
            fix = "`stage` copies it to the store"
            yield f"the model is a folder, which does not travel: the job's pods must have {model} too. {fix}."
    yield from credentials.warnings(spec, environ)


def _readable_only_in_pods(spec: ModelSpec, destination: Destination) -> str | None:
    job = spec.job
    if not job.launcher.on_cluster:
        return None
    if job.model.startswith("/") and not Path(job.model).exists():
        return job.model
    for location in filter(claim_of, spec.locations):
        try:
            open_store(location, destination.store_environ)
        except NotMountedError:
            return location
    return None if destination.readable_store else job.start_from
