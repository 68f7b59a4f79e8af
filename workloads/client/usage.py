"""Sums up what the controller has recorded: GPU hours and dollars by team, user or job, and idle node time."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

from workloads.artifacts.documents import now
from workloads.artifacts.usage import JOBS, NODES, SIGN_OF_LIFE, Booking, UsageFolder
from workloads.client.destination import Destination
from workloads.config import record
from workloads.config.job import Job
from workloads.config.record import Record
from workloads.controller import settings
from workloads.errors import InputError, Reason
from workloads.launchers.kubernetes import tunnel
from workloads.launchers.kubernetes.api import RefusedError
from workloads.storage import schemes
from workloads.storage.store import open_store

GROUPINGS = {"team": ("team",), "user": ("user",), "job": ("team", "job", "kind", "user")}
"""The fields of a row that each value of `by` fills in."""


@dataclass(frozen=True, kw_only=True)
class UsageRow:
    """What one team, user or job was admitted to. The fields that the rows are not grouped by are None."""

    team: str | None = None
    user: str | None = None
    job: str | None = None
    kind: str | None = None
    """job or endpoint."""
    gpu_hours: float
    dollars: float | None
    """What it cost in the pools that had a price, as a budget counts it. None if none of its GPUs had one."""
    unpriced_gpu_hours: float = 0
    """The part of `gpu_hours` that `dollars` leaves out."""
    budget: float | None = None
    """The team's, in a report by team that covers exactly this month."""
    estimated: bool = False
    """Whether some of it ended while the controller was down, at a time that is not known exactly."""


@dataclass(frozen=True)
class IdleTime:
    """The GPUs of one pool that were up, and that no job was admitted to."""

    pool: str
    gpu_hours: float
    dollars: float | None


@dataclass(frozen=True)
class Usage:
    """A report of usage, from the day `since` up to and including the day `until`. Days are in UTC."""

    since: date
    until: date
    by: str
    rows: list[UsageRow]
    """The most expensive first."""
    idle: list[IdleTime] | None
    """None for someone who may not read every team's usage."""
    notes: list[str] = field(default_factory=list)
    """What the figures leave out."""

    def to_json(self) -> dict[str, Any]:
        """Returns the document that `--json` prints."""
        return dataclasses.asdict(self) | {"since": self.since.isoformat(), "until": self.until.isoformat()}


@dataclass(frozen=True)
class _Readable:
    """The parts of a usage store that the caller may read."""

    jobs: dict[str, UsageFolder]
    """By namespace."""
    nodes: UsageFolder | None = None
    budgets: Mapping[str, float | None] = field(default_factory=dict)
    watched: Sequence[str] = ()
    """The namespaces that the controller should be booking now, if they are known."""


def report(
    job: Job,
    platform: Record | None,
    destination_of: Callable[[Job], Destination],
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    by: str = "team",
    store: str | None = None,
) -> Usage:
    """Reads the usage that the caller may see: all of it for an administrator, and otherwise their teams'.

    Args:
        job: The client's settings.
        platform: The record of its platform, if it has one.
        destination_of: Returns the cluster and the credentials for such settings.
        since: The first day, in UTC. By default the first of the month of `until`.
        until: The last day, in UTC. By default today.
        by: team, user or job.
        store: The URL of a usage store, to read with the caller's own keys and with no cluster.

    Raises:
        InputError: If an argument is invalid, or there is no usage store that the caller may read.
    """
    if by not in GROUPINGS:
        raise InputError(f'usage cannot be grouped by "{by}". Choose from: {", ".join(GROUPINGS)}')
    today = now().date()
    first, last = _period(since, until, today)
    if store:
        readable = _whole(store, schemes.isolated(destination_of(job).environ))
        if not readable.jobs:
            raise InputError(f"there is no usage in {store}. Give the URL that has {JOBS}/ in it.", Reason.NOT_FOUND)
    elif platform and job.launcher.on_cluster and platform.context == job.context:
        readable = _as_administrator(platform, destination_of(job)) or _as_member(job, platform, destination_of)
    else:
        fix = "Run `connect`, or name a usage store: usage URL"
        raise InputError(f"usage is recorded by a platform, and this folder has none. {fix}", Reason.NOT_FOUND)
    bookings = [booking for folder in readable.jobs.values() for booking in folder.since(first, last)]
    budgets = readable.budgets if by == "team" and (first, last) == (today.replace(day=1), today) else {}
    idle = idle_time(readable.nodes.since(first, last), bookings) if readable.nodes else None
    notes = [*_outages(readable, last), *_unpriced(bookings)]
    return Usage(first, last, by, summed(bookings, by, budgets), idle, notes)


def summed(bookings: Iterable[Booking], by: str, budgets: Mapping[str, float | None]) -> list[UsageRow]:
    """Returns one row for each team, user or job in `bookings`, as `by` says, and for each team in `budgets`."""
    groups: dict[tuple[str, ...], list[Booking]] = defaultdict(list, {(team,): [] for team in budgets})
    for booking in bookings:
        holder = booking.holder
        names = {"team": holder.team, "user": holder.owner, "job": holder.name, "kind": holder.kind}
        groups[tuple(names[key] for key in GROUPINGS[by])].append(booking)

    def row(key: tuple[str, ...], group: list[Booking]) -> UsageRow:
        names: dict[str, Any] = dict(zip(GROUPINGS[by], key, strict=True))
        held = [(booking.hours, share) for booking in group for share in booking.shares]
        # The few cents for Ray's heads must not pass for the cost of GPUs that have no price.
        prices = [share.price for _, share in held if share.gpus] or [share.price for _, share in held]
        is_priced = not group or any(price is not None for price in prices)
        return UsageRow(
            **names,
            gpu_hours=sum(booking.gpu_hours for booking in group),
            dollars=sum(booking.dollars for booking in group) if is_priced else None,
            unpriced_gpu_hours=sum(hours * share.gpus for hours, share in held if share.price is None),
            budget=budgets.get(key[0]),
            estimated=any(booking.estimated for booking in group),
        )

    rows = [row(key, groups[key]) for key in sorted(groups)]
    return sorted(rows, key=lambda row: (-(row.dollars or 0), -row.gpu_hours))


def idle_time(nodes: Sequence[Booking], jobs: Sequence[Booking]) -> list[IdleTime]:
    """Returns each pool's GPU time in `nodes` that `jobs` did not hold.

    It is compared moment by moment, because a job is admitted, and booked, before its node is up.
    """
    pools = sorted({share.pool for booking in nodes for share in booking.shares})
    return [_idle_in(pool, nodes, jobs) for pool in pools]


def _idle_in(pool: str, nodes: Sequence[Booking], jobs: Sequence[Booking]) -> IdleTime:
    changes: list[tuple[datetime, int, float, int]] = []  # to the GPUs that are up, their price, and those held
    is_priced = False
    for booking, is_node in [*((node, True) for node in nodes), *((job, False) for job in jobs)]:
        for share in (share for share in booking.shares if share.pool == pool):
            is_priced |= is_node and share.price is not None
            gpus, price, held = (share.gpus, share.price or 0, 0) if is_node else (0, 0, share.gpus)
            changes += [(booking.start, gpus, price, held), (booking.end, -gpus, -price, -held)]
    up, up_price, in_use, gpu_hours, dollars = 0, 0.0, 0, 0.0, 0.0
    for (time, gpus, price, held), (until, *_) in itertools.pairwise(sorted(changes)):
        up, up_price, in_use = up + gpus, up_price + price, in_use + held
        if up > max(0, in_use):
            unused = (up - in_use) * (until - time).total_seconds() / 3600
            gpu_hours, dollars = gpu_hours + unused, dollars + unused * up_price / up
    return IdleTime(pool, gpu_hours, dollars if is_priced else None)


def _period(since: date | str | None, until: date | str | None, today: date) -> tuple[date, date]:
    last = today if until is None else _day("--until", until, today)
    first = last.replace(day=1) if since is None else _day("--since", since, today)
    if first > today:
        raise InputError(f"the report would start on {first}, which has not begun. In UTC it is {today}.")
    if first > last:
        raise InputError(f"--until is {last}, which is before --since, {first}. Swap them.")
    return first, min(last, today)


def _day(flag: str, given: date | str, today: date) -> date:
    try:
        return date.fromisoformat(given) if isinstance(given, str) else date(given.year, given.month, given.day)
    except ValueError:
        raise InputError(f'{flag} is "{given}". Give a day, as in {today}.') from None


def _whole(url: str, environ: Mapping[str, str]) -> _Readable:
    root = open_store(url, environ, wait_out_outages=False)
    jobs = {name: UsageFolder(open_store(root.url_of(f"{JOBS}/{name}"), environ)) for name in root.folders(JOBS)}
    return _Readable(jobs, UsageFolder(open_store(root.url_of(NODES), environ)))


def _as_administrator(platform: Record, destination: Destination) -> _Readable | None:
    """Returns None unless the caller may read the controller's own settings and keys."""
    metadata = {"name": settings.NAME, "namespace": settings.home_of(platform.name)}
    with contextlib.suppress(RefusedError):
        found = destination.api.send("GET", {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        given = settings.Settings.model_validate_json(found["data"][settings.KEY]) if found else None
        if given and given.usage_store:
            keys = tunnel.reachable(given.store_environ(destination.api), destination.api)
            whole = _whole(given.usage_store, {**schemes.isolated(destination.environ), **keys})
            budgets = {team: budget for each in given.namespaces for team, budget in each.budgets.items()}
            return dataclasses.replace(whole, budgets=budgets, watched=[each.name for each in given.namespaces])
    return None


def _as_member(job: Job, platform: Record, destination_of: Callable[[Job], Destination]) -> _Readable:
    folders, budgets = {}, dict[str, float | None]()
    for known in platform.each:
        place = {"namespace": known.namespace, "store": known.store, "store_secret": known.store_secret}
        destination = destination_of(job.model_copy(update=place))
        # This machine's copy of the record may be older than the budgets, or than the controller.
        try:
            published = destination.api.get("ConfigMap", record.CONFIGMAP)
        except RefusedError as error:
            if error.status != 403:
                raise
            fix = "If your teams have changed, run `connect` again"
            raise InputError(f"you may no longer use namespace {known.namespace}. {fix}.", Reason.FORBIDDEN) from None
        own = Record.from_configmap(published) if published else known
        if own.usage and own.queues and not schemes.claim_of(own.usage):
            folders[own.namespace] = UsageFolder(open_store(own.usage, destination.store_environ))
            budgets |= {queue: own.teams[queue].budget if queue in own.teams else None for queue in own.queues}
    if not folders:
        fix = "That needs Kueue, a bucket or a container as the store, and an `up` with this release"
        raise InputError(f"platform {platform.name} records no usage. {fix}.", Reason.NOT_FOUND)
    return _Readable(folders, budgets=budgets, watched=list(folders))


def _outages(readable: _Readable, last_day: date) -> Iterator[str]:
    """Yields a note for what the controller has not brought up to date, as far as that touches the report."""
    seen = {namespace: folder.seen() for namespace, folder in readable.jobs.items()}
    newest, recently = max(filter(None, seen.values()), default=None), now() - 3 * SIGN_OF_LIFE
    if newest is None:
        yield "The controller has recorded nothing yet, so no budget holds. `doctor` says whether it runs."
        return
    times = (
        {f" of namespace {name}": seen.get(name) for name in readable.watched} if newest > recently else {"": newest}
    )
    for which, time in times.items():
        if time is None:
            yield f"The controller has recorded nothing{which} yet."
        elif time <= recently and time.date() <= last_day:
            yield f"The controller has recorded nothing{which} since {time:%Y-%m-%d %H:%M} UTC."


def _unpriced(bookings: Sequence[Booking]) -> Iterator[str]:
    if pools := {share.pool for booking in bookings for share in booking.shares if share.gpus and share.price is None}:
        yield f"The cost leaves out time in a pool that had no price: {', '.join(sorted(pools))}."
