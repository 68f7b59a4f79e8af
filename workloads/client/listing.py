"""Finds jobs: by name, the caller's newest, or the recent ones. None of it reads more as old runs pile up."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from workloads.artifacts import aliases, history
from workloads.artifacts.folders import RUNS
from workloads.artifacts.history import Entry, owner_key
from workloads.artifacts.runs import RunFolder
from workloads.client import endpoint
from workloads.client.destination import Destination
from workloads.client.remote_run import run_at
from workloads.client.run import Run
from workloads.client.status import RunRecord, Status, join
from workloads.errors import InputError, Reason, did_you_mean
from workloads.launchers.task import State, TaskStatus

RECENT = 20
"""How many jobs `list` shows by default, besides the live ones."""


@dataclass(frozen=True)
class Filter:
    """Which jobs are wanted. None stands for any."""

    owner: str | None = None
    queue: str | None = None
    state: str | None = None

    def __post_init__(self) -> None:
        if self.state and self.state not in list(State):
            raise InputError(f'there is no state "{self.state}". Choose from: {", ".join(State)}')

    def may_match(self, entry: Entry) -> bool:
        """Returns whether `entry` has the wanted owner and queue."""
        return (not self.owner or entry.owner_key == owner_key(self.owner)) and self.queue in (None, entry.queue)

    def matches(self, status: Status) -> bool:
        """Returns whether `status` has the wanted owner, queue and state."""
        return (
            self.owner in (None, status.owner)
            and self.queue in (None, status.queue)
            and self.state in (None, status.state)
        )


def named(destination: Destination, name: str) -> Run:
    """Returns the run that has `name` at `destination`. Raises InputError if there is none."""
    store = destination.readable_store
    is_a_name = "/" not in name and name not in (".", "..")
    if is_a_name and ((store and store.list(RunFolder(store, name).key(""), 1)) or destination.launcher.status(name)):
        return run_at(destination, name)
    if endpoint.named(destination, name):
        raise InputError(f"{name} is an endpoint, and no job. `status`, `logs` and `cancel` take it.")
    names = {*(store.folders(RUNS) if store else ()), *(task.name for task in destination.launcher.tasks())}
    names |= {each.name for each in endpoint.live(destination)}
    names.discard(name)  # SeaweedFS goes on listing a folder that `prune` has emptied
    if not names:
        raise _no_jobs(destination)
    names.update(aliases.references(store) if store else ())
    hint = did_you_mean(name, names) or ". `list` shows those that there are."
    raise InputError(f'there is no job "{name}" in {destination.store_url}{hint}', Reason.NOT_FOUND)


def newest_own(destination: Destination, *, or_unowned: bool) -> Run:
    """Returns the caller's newest job.

    Args:
        destination: Where to look.
        or_unowned: Whether a caller who has no job gets the newest of those whose owner was not recorded.

    Raises:
        InputError: If there is no such job.
    """
    tasks, unowned, has_others = {task.name: task for task in destination.launcher.tasks()}, list[str](), False
    for entry in _entries(destination, tasks):
        if entry.owner_key == owner_key(destination.user):
            if (status := _status(destination, entry.name, tasks)).owner == destination.user:
                return run_at(destination, status.name)
        elif not entry.owner_key and len(unowned) < RECENT:
            unowned.append(entry.name)
        has_others = True
    if unowned and or_unowned:  # a file's time only hints at when its job was submitted
        return run_at(destination, max(_statuses(destination, unowned, tasks), key=lambda found: found.created).name)
    if not has_others:
        raise _no_jobs(destination)
    raise InputError(
        f"you ({destination.user}) have no job in {destination.store_url}. Give a job's name: `list` shows them.",
        Reason.NOT_FOUND,
    )


def recent(destination: Destination, wanted: Filter, limit: int | None) -> list[Status]:
    """Returns the `wanted` jobs at `destination`, newest first: all live tasks, and up to `limit` other jobs."""
    tasks = {task.name: task for task in destination.launcher.tasks()}
    live = [name for name, task in tasks.items() if not task.state.final and wanted.may_match(_entry_of(task))]
    found = list(filter(wanted.matches, _statuses(destination, live, tasks)))
    shown, others = set(live), list[Status]()
    names = (
        entry.name for entry in _entries(destination, tasks) if entry.name not in shown and wanted.may_match(entry)
    )
    while batch := list(itertools.islice(names, limit and limit - len(others))):
        statuses = _statuses(destination, batch, tasks)
        others += [status for status in statuses if wanted.matches(status) and status.reason is not Reason.NOT_FOUND]
    return sorted(found + others, key=lambda status: status.created, reverse=True)


def _entries(destination: Destination, tasks: Mapping[str, TaskStatus]) -> Iterator[Entry]:
    """Yields one entry for each name, newest first."""
    store, seen = destination.readable_store, set()
    launched = sorted(map(_entry_of, tasks.values()), key=lambda entry: entry.submitted, reverse=True)
    stored = history.newest_first(store) if store else ()
    for entry in heapq.merge(stored, launched, key=lambda entry: entry.submitted, reverse=True):
        if entry.name not in seen:
            seen.add(entry.name)
            yield entry


def _entry_of(task: TaskStatus) -> Entry:
    return Entry(task.created, task.name, task.queue, owner_key(task.owner))


def _statuses(destination: Destination, names: list[str], tasks: Mapping[str, TaskStatus]) -> list[Status]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda name: _status(destination, name, tasks), names))


def _status(destination: Destination, name: str, tasks: Mapping[str, TaskStatus]) -> Status:
    task = tasks.get(name)
    if task and task.state is State.QUEUED:  # it has not run, so the store adds nothing
        return join(RunRecord(name), task)
    run = Run(destination, name) if destination.readable_store else run_at(destination, name)
    return run.status_given(task)


def _no_jobs(destination: Destination) -> InputError:
    message = f"there is no job in {destination.store_url}. Submit one, or name another store with --store."
    return InputError(message, Reason.NOT_FOUND)
