"""From settled settings to a started task: every check first, then the first write."""

import logging
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from workloads import hub
from workloads.data.sources import shown
from workloads.job import Job
from workloads.launchers.task import Launcher, Task
from workloads.runner import SIGNED_URLS
from workloads.storage import checkpoints
from workloads.storage.results import ResultFolder
from workloads.storage.runs import FrozenJob, RunFolder
from workloads.storage.store import Store

if TYPE_CHECKING:
    from workloads.checks import Findings

log = logging.getLogger(__name__)

JOB_FILE = "job.json"


@dataclass(frozen=True)
class Checked:
    job: Job
    """With its name, and pinned to its model's commit."""
    findings: "Findings"

    @property
    def summary(self) -> str:
        job = self.job
        workers = f"{job.workers} workers" if job.workers > 1 else "1 worker"
        return f"{job.name}: {job.model} on {shown(str(job.data))}, {workers}, results in {job.store}"


def check(job: Job, launcher: Launcher, store: Store) -> Checked:
    """Changes nothing. The quick checks come first."""
    from workloads import checks

    job = _with_whole_paths(named(job), store)
    run, result = RunFolder(store, str(job.name)), ResultFolder(store, str(job.name))
    if result.manifest() or (result.has_files() and run.frozen_job() is None):  # the second is another trainer's
        raise result.taken()
    for warning in launcher.check(task_of(job)):
        log.warning(warning)
    checkpoint = checkpoints.newest_manifest(run)
    if checkpoint and job.revision is None and checkpoint.identity.get("model") == job.model:
        job = job.model_copy(update={"revision": checkpoint.identity.get("revision")})  # though its branch has moved on
    findings = checks.check(job, launcher.card(job), launcher.store_access())
    job = job.model_copy(update={"revision": findings.revision})
    if checkpoint:
        checkpoint.check_fits(run.name, job.identity(findings.digest))
    return Checked(job, findings)


def start(checked: Checked, launcher: Launcher, store: Store) -> None:
    task = task_of(checked.job)
    RunFolder(store, task.name).freeze(FrozenJob.model_validate_json(task.files[JOB_FILE]))
    launcher.start(task)


def named(job: Job) -> Job:
    return (
        job
        if job.name
        else job.model_copy(update={"name": f"llm-training-{random.SystemRandom().randrange(10**10):010}"})
    )


def task_of(job: Job) -> Task:
    secrets = {"HF_TOKEN": os.environ["HF_TOKEN"]} if os.environ.get("HF_TOKEN") else {}
    settings = job.model_dump(mode="json")
    for key, variable in SIGNED_URLS.items():
        if settings[key] and (public := shown(settings[key])) != settings[key]:
            secrets[variable], settings[key] = settings[key], public
    files = {JOB_FILE: FrozenJob(settings=settings).encode()}
    return Task(str(job.name), ("python", "-m", "workloads.runner", JOB_FILE), files, job, secrets=secrets)


def _with_whole_paths(job: Job, store: Store) -> Job:
    """The task runs in a folder of its own."""
    whole = {"store": store.url}
    if hub.is_folder(job.model):
        whole["model"] = str(Path(job.model).expanduser().resolve())
    for key in ("data", "eval_data"):
        location = getattr(job, key)
        if location and "://" not in location and (path := Path(location).expanduser()).exists():
            whole[key] = str(path.resolve())
    return job.model_copy(update=whole)
