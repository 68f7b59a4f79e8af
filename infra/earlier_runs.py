"""Copies a team's runs, results and aliases from the shared store into its own, once the team has members.

A run is the team's if it was last submitted to the team's queue. Nothing in the shared store is changed, and nothing
that the team has made in its own is overwritten.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, Field

from workloads.artifacts import aliases, history
from workloads.artifacts.aliases import Alias, Move
from workloads.artifacts.documents import MANIFEST, DamagedError, Document, now
from workloads.artifacts.folders import ADAPTERS, MODELS, PREDICTIONS, RESERVED, RUNS, STAGED, UPLOADS
from workloads.artifacts.results import Manifest, ResultFolder, result_names
from workloads.artifacts.runs import JOB_FILE, FrozenJob, RunFolder
from workloads.config.placement import LATEST
from workloads.storage.schemes import is_inside
from workloads.storage.store import Store

RECEIPT = f"{UPLOADS}/.earlier-runs.json"
GRACE = timedelta(hours=1)
"""For how long after the first copy a job can still have reached the team's old queue, which `up` removes last."""

_WITH_URLS = re.compile(
    rf"{RUNS}/[^/]+/({JOB_FILE}|submissions/\d+\.json|checkpoints/[^/]+/{MANIFEST})"
    rf"|({ADAPTERS}|{MODELS})/[^/]+/{MANIFEST}"
)
_LARGE_BYTES = 1 << 20
_THREADS = 8


class Receipt(Document):
    """What has been copied, so that a run which the team has pruned or resumed is not copied again."""

    namespace_id: str = ""
    """The UID of the team's namespace. It is new if the team has been without members in between."""
    until: AwareDatetime = Field(default_factory=now)
    """No later submission is the team's, whatever it says: anyone in the shared namespace could have written it."""
    seen: AwareDatetime | None = None
    """The newest change among the shared store's runs when they were last looked through."""
    runs: dict[str, AwareDatetime | None] = {}
    """When each copied run was submitted. None for a result that has no run."""


@dataclass
class EarlierRuns:
    """One team's work in the shared store.

    Args:
        shared: The shared store.
        own: The team's store.
        queue: The team's queue.
        namespace_id: The UID of the team's namespace.
        readable: The folders of the shared store that the team can still read.
    """

    shared: Store
    own: Store
    queue: str
    namespace_id: str
    readable: Collection[str] = ()
    _names: set[str] = field(default_factory=set)
    _notes: list[str] = field(default_factory=list)

    def is_copied(self) -> bool:
        """Returns whether `copy` has nothing left to do."""
        receipt = self._receipt()
        return receipt.seen is not None and not self._due(receipt)[0]

    def copy(self) -> list[str]:
        """Copies all that is due, and returns lines for the administrator. After a failure it can be called again."""
        receipt, self._notes = self._receipt(), []
        due, newest = self._due(receipt)
        self._names = {*receipt.runs, *due}
        for name, job in due.items():
            self._copy_run(name, job)
        if due:
            self._copy_aliases()
            self._notes.insert(0, f"The earlier runs of {self.queue} were copied to {self.own.url}: {len(due)} in all")
        copied = receipt.runs | {name: job.submitted if job else None for name, job in due.items()}
        self.own.write(RECEIPT, receipt.model_copy(update={"seen": newest, "runs": copied}).encode())
        return list(dict.fromkeys(self._notes))

    def copy_input(self, path: str) -> None:
        """Copies the file or folder at `path`, but for any file that the team's store has under the same name."""
        present = self.own.list(path)
        if files := self.shared.list(path):
            for name in files.keys() - present.keys():
                self._copy_file(f"{path}/{name}")
        elif path.rpartition("/")[2] not in self.own.list(path.rpartition("/")[0]):
            self._copy_file(path)

    def _receipt(self) -> Receipt:
        receipt = Receipt.read(self.own, RECEIPT) or Receipt()
        if receipt.namespace_id == self.namespace_id:
            return receipt
        return Receipt(namespace_id=self.namespace_id, until=now() + GRACE, runs=receipt.runs)

    def _due(self, receipt: Receipt) -> tuple[dict[str, FrozenJob | None], datetime]:
        """Returns the runs to copy, and the time of the newest change. It reads only runs that have changed."""
        changes = self.shared.modified(RUNS)
        names = {key.partition("/")[0] for key, at in changes.items() if receipt.seen is None or at >= receipt.seen}
        names |= result_names(self.shared) if receipt.seen is None else set()
        names = {name for name in names if changes.get(f"{name}/{JOB_FILE}", receipt.until) <= receipt.until}
        with ThreadPoolExecutor(_THREADS) as pool:
            jobs = dict(
                zip(sorted(names), pool.map(lambda name: _submission(self.shared, name), sorted(names)), strict=True)
            )
        due = {name: job for name, job in jobs.items() if self._is_ours(name, job) and self._is_due(name, job, receipt)}
        return due, max(changes.values(), default=history.UNDATED)

    def _is_ours(self, name: str, job: FrozenJob | None) -> bool:
        if job:
            return _queue_of(job) == self.queue
        return any(manifest.settings.get("queue") == self.queue for manifest in _manifests(self.shared, name))

    def _is_due(self, name: str, job: FrozenJob | None, receipt: Receipt) -> bool:
        here, submitted = _submission(self.own, name), job.submitted if job else None
        made = [manifest.submitted for manifest in _manifests(self.own, name)]
        if name not in receipt.runs:
            theirs = {submitted, *(manifest.submitted for manifest in _manifests(self.shared, name))}
            if {*made, *([here.submitted] if here else [])} <= theirs:  # nothing yet, or a copy that was cut short
                return True
            self._notes.append(f"{name} stays in {self.shared.url} only: {self.own.url} has another job of that name")
            return False
        if made or not here or here.submitted != receipt.runs[name]:
            return False
        ours, now_there = (RunFolder(store, name).heartbeat() for store in (self.own, self.shared))
        was_live = ours is None or ours.state in ("submitted", "running")
        return submitted != here.submitted or (was_live and ours != now_there)

    def _copy_run(self, name: str, job: FrozenJob | None) -> None:
        run = RunFolder(self.shared, name)
        prefixes = [f"{folder}/{name}" for folder in (ADAPTERS, MODELS, RUNS)]
        theirs, ours = (
            {f"{prefix}/{file}": size for prefix in prefixes for file, size in store.list(prefix).items()}
            for store in (self.shared, self.own)
        )
        foreign = list(self._of_other_teams(run, theirs))
        keys = [key for key in theirs if not any(is_inside(key, each) for each in foreign)]
        keys = [key for key in keys if theirs[key] < _LARGE_BYTES or theirs[key] != ours.get(key)]
        documents = [key for key in keys if _WITH_URLS.fullmatch(key)]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._copy_file, [*(set(keys) - set(documents)), run.predictions]))
        # A manifest makes its folder count, and job.json the run.
        for key in sorted(documents, key=lambda key: key == run.key(JOB_FILE)):
            self._copy_document(key, name)
        for key in ours.keys() - theirs.keys():
            if is_inside(key, run.key("")):  # checkpoints and parts of a log, which the job has removed since
                self.own.delete(key)
        if job:
            history.add(self.own, history.Entry(job.submitted, name, self.queue, history.owner_key(job.owner)))

    def _of_other_teams(self, run: RunFolder, keys: Collection[str]) -> Iterator[str]:
        """Yields the files and folders of the submissions that another team made under the same name, earlier."""
        for key in keys:
            with contextlib.suppress(DamagedError):
                job = FrozenJob.read(self.shared, key) if is_inside(key, run.key("submissions")) else None
                if job and _queue_of(job) != self.queue:
                    yield key
                    yield from (each for each in keys if f"/{job.id}/" in each)

    def _copy_file(self, key: str) -> None:
        with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch, contextlib.suppress(FileNotFoundError):
            self.shared.download(key, Path(scratch, "file"))
            self.own.write(key, Path(scratch, "file"))

    def _copy_document(self, key: str, name: str) -> None:
        """Copies a JSON document of the run `name`, with the URLs in it pointing at the team's copies."""
        if (content := self.shared.read(key)) is None:
            return
        try:
            document = json.loads(content)
        except ValueError:  # it is as damaged in the copy
            document = None
        moved = self._moved(document, name)
        if key == RunFolder(self.own, name).key(JOB_FILE) and isinstance(moved, dict) and not moved.get("id"):
            moved |= {"queue": self.queue}  # for `list`, since the first release has it only among the settings
        self.own.write(key, content if moved == document else json.dumps(moved, indent=2).encode() + b"\n")

    def _moved(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: self._moved(item, name) for key, item in value.items()}
        if isinstance(value, list):
            return [self._moved(item, name) for item in value]
        if not (isinstance(value, str) and is_inside(value, self.shared.url)):
            return value
        path = value.removeprefix(self.shared.url).strip("/")
        folder, item = [*path.split("/"), ""][:2]
        if folder in self.readable:
            return value
        if path and (folder not in RESERVED or (folder == STAGED and item)):
            self.copy_input(path)
        elif path and (item.removesuffix(".jsonl") if folder == PREDICTIONS else item) not in self._names:
            self._notes.append(f"{name} uses {value}, which is not of {self.queue}, and so was not copied")
            return value
        return self.own.url + value.removeprefix(self.shared.url)

    def _copy_aliases(self) -> None:
        """Points each alias at the last of the team's results that it had, unless the team has set it already."""
        for theirs in aliases.all_in(self.shared):
            target, ours = theirs.target(), Alias(self.own, theirs.name, theirs.full_weights)
            past = [ours.result_at(url) for url in ([target.url, *target.previous] if target else [])]
            past = [result for result in past if result.name in self._names and result.has_files()]
            if not past and theirs.name == LATEST:
                past = self._once_latest(theirs.full_weights)
            if not past:
                continue
            move = Move(result=past[0].url, by="", why=f"copied from {self.shared.url}")
            if target and target.at and target.name == past[0].name:
                move = Move(result=past[0].url, by=target.by, at=target.at, why=target.why)
            ours.start(move.model_copy(update={"previous": [result.url for result in past[1:]]}))

    def _once_latest(self, full_weights: bool) -> list[ResultFolder]:
        """Returns the team's results that were fit to be the latest, newest first."""
        found = [
            (manifest.created, name)
            for name in self._names
            for manifest in _manifests(self.own, name)
            if manifest.full_weights == full_weights
            if not manifest.objection and manifest.settings.get("alias", LATEST) == LATEST
        ]
        newest = sorted(found, reverse=True)[: aliases.ROLLBACK_DEPTH]
        return [ResultFolder(self.own, name, full_weights) for _, name in newest]


def _submission(store: Store, name: str) -> FrozenJob | None:
    return RunFolder(store, name).last_submission()[1]


def _queue_of(job: FrozenJob) -> str | None:
    # The first release has the queue only among the settings.
    return job.queue if job.id else job.settings.get("queue")


def _manifests(store: Store, name: str) -> Iterator[Manifest]:
    for full_weights in (False, True):
        with contextlib.suppress(DamagedError):
            if manifest := ResultFolder(store, name, full_weights).manifest():
                yield manifest
