"""Keeps one engine's Job running for its gateway, within the team's own quota and its budget."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from queues.budgets import BudgetNotice
from queues.ledger import Ledger
from queues.resources import in_words
from queues.verdicts import Backlog, Outlook, condition, explain, is_admitted, pod_set
from workloads.errors import Reason
from workloads.launchers.kubernetes import pending
from workloads.launchers.kubernetes.api import Api, Object, RefusedError
from workloads.launchers.kubernetes.causes import Cause
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL, LEASE_SECONDS, gateway_name
from workloads.launchers.kubernetes.endpoint.quota import shortage
from workloads.launchers.kubernetes.kind import UNANSWERED_SECONDS, created
from workloads.launchers.kubernetes.parts import PRIORITY_LABEL
from workloads.launchers.kubernetes.pods import QUEUE_LABEL

log = logging.getLogger(__name__)

FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 10, 6 * 3600
NORMAL_STARTUP = (Cause.NO_PODS, Cause.UNSCHEDULED, Cause.STARTING_PODS, Cause.STARTING_RAY)
"""The causes that say no more than that a pod is starting. Their own words are about jobs."""
_RENEWAL_SECONDS = 60
_LOG_LINES_KEPT = "40"


class Wait(NamedTuple):
    """Why an engine does not run."""

    reason: Reason
    message: str
    retry_after: int = 10
    """In seconds."""
    is_final: bool = False
    """Whether it has failed without ever having run."""


WAKING = Wait(Reason.STARTING, "The endpoint is waking: its engine is starting.")


@dataclass
class Backoff:
    """Spaces out the starts of an engine that keeps failing, since each holds a GPU for minutes."""

    failure: Wait = WAKING
    seconds: int = 0
    until: float = 0.0

    def note(self, failure: Wait) -> None:
        """Records a failure. Each one in a row makes the next start wait four times as long."""
        self.seconds = min(max(FIRST_BACKOFF_SECONDS, 4 * self.seconds), LONGEST_BACKOFF_SECONDS)
        self.failure = failure._replace(retry_after=self.seconds, is_final=False)
        self.until = time.monotonic() + self.seconds

    def wait(self) -> Wait | None:
        """Returns the last failure while it is too early for another start."""
        return self.failure if time.monotonic() < self.until else None


class EngineJob:
    """One engine's Job. Its methods may be called from several threads, and raise what `Api.request` raises.

    Args:
        api: The endpoint's namespace.
        manifest: The Job. One that already has its name is adopted.
        startup_minutes: How long it may hold its quota before it answers.
        backoff: The failures of earlier Jobs with this manifest.

    Attributes:
        pod: The engine's pod while its container runs.
    """

    def __init__(self, api: Api, manifest: Object, startup_minutes: float, backoff: Backoff) -> None:
        self.name: str = manifest["metadata"]["name"]
        self.pod: Object | None = None
        self._api, self._manifest, self._startup_minutes, self._backoff = api, manifest, startup_minutes, backoff
        self._labels = manifest["metadata"]["labels"]
        self._queue = self._labels.get(QUEUE_LABEL)
        self._lock, self._has_run, self._has_ended = threading.Lock(), False, False

    def reconcile(self) -> Wait | None:
        """Creates, renews or deletes the Job as is due. Returns why the engine does not run, or None if it does."""
        with self._lock:
            wait, self.pod = (WAKING, None) if self._has_ended else self._step()
            if not wait:
                self._has_run, self._backoff.seconds = True, 0
            return wait

    def fail(self, reason: Reason, cause: str) -> Wait:
        """Deletes the Job for a failure that its pod does not show, and returns what callers are to be told."""
        with self._lock:
            return self._fail(self._api.get("Job", self.name), [], reason, cause)

    def end(self) -> None:
        """Deletes the Job, which gives its GPUs back, and never creates it again."""
        with self._lock:
            self._has_ended = True
            self._api.delete("Job", self.name)

    def _step(self) -> tuple[Wait | None, Object | None]:
        found = self._api.get("Job", self.name)
        job = found if found and "deletionTimestamp" not in found["metadata"] else None
        pods, events = self._observe(job) if job else ([], [])
        if job and (failure := self._failure(job, pods, events)):
            return self._fail(job, pods, *failure), None
        workloads = (self._api.visible("Workload") or []) if self._queue else []
        own = next((each for each in workloads if job and _belongs_to(each, job)), None)
        wait, ledger = self._limits(own, workloads) if self._queue else (None, Ledger([]))
        if wait:
            self._delete(job)
            return wait, None
        if not job:
            # A Job that is being deleted keeps the name until its pod has gone.
            return self._backoff.wait() or (WAKING if found else self._create()), None
        if self._queue and not (own and is_admitted(own)):
            return self._queued(job, own, Backlog(workloads), ledger), None
        running = next((pod for pod in pods if "running" in _container(pod).get("state", {})), None)
        return None if running and _container(running).get("started") else _starting(pods, events), running

    def _observe(self, job: Object) -> tuple[list[Object], list[Object]]:
        """Renews the Job's lease, and returns its pods and, unless one of them has started, its events."""
        due = _running_seconds(job) + LEASE_SECONDS
        if abs(job["spec"]["activeDeadlineSeconds"] - due) > _RENEWAL_SECONDS and not _has_failed(job):
            self._api.patch(job, {"/spec/activeDeadlineSeconds": due})
        selector = f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"
        pods = self._api.visible("Pod", labelSelector=selector) or []
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        if any(_container(pod).get("started") for pod in pods):
            return pods, []
        return pods, events_of(self._api, [job, *pods])

    def _failure(self, job: Object, pods: Sequence[Object], events: Sequence[Object]) -> tuple[Reason, str] | None:
        fault = pending.fault(pods, events, datetime.now(UTC))
        if _has_failed(job) or (fault and fault.terminal):
            if fault and fault.finding.reason is not Reason.CONTAINER_FAILED:
                return fault.finding.reason, str(fault.finding)
            ended = [_container(pod).get("state", {}).get("terminated", {}) for pod in pods]
            said = [*(pod["status"].get("message") for pod in pods), *(each.get("message") for each in ended)]
            return Reason.ENGINE_FAILED, next(filter(None, said), "its pod was removed").strip().splitlines()[-1]
        has_started = any(_container(pod).get("started") for pod in pods)
        if not has_started and _running_seconds(job) > self._startup_minutes * 60:
            last = _starting(pods, events).message
            return Reason.STARTUP_TIMEOUT, f"it did not start within {self._startup_minutes:.3g} minutes. {last}"
        return None

    def _fail(self, job: Object | None, pods: Sequence[Object], reason: Reason, cause: str) -> Wait:
        for pod in pods:  # its log goes with it
            if output := self._api.log(pod, tailLines=_LOG_LINES_KEPT):
                log.warning("The engine's last output:\n%s", output.rstrip())
        self._delete(job)
        failure = Wait(reason, f"The engine failed: {cause.rstrip('.')}.", is_final=not self._has_run)
        self._backoff.note(failure)
        self._has_run = False
        return failure._replace(retry_after=self._backoff.seconds)

    def _limits(self, own: Object | None, workloads: Sequence[Object]) -> tuple[Wait | None, Ledger]:
        """Returns why the engine may not hold a GPU now, whatever Kueue would allow, and the queue's ledger."""
        local = self._api.get("LocalQueue", str(self._queue))
        if (notice := BudgetNotice.on(local)) and notice.is_spent:
            return Wait(Reason.BUDGET_SPENT, f"{notice}.", 600), Ledger([])
        queue = self._api.get("ClusterQueue", local["spec"]["clusterQueue"]) if local else None
        if not queue:
            return None, Ledger([])
        ledger = Ledger([queue], self._api.visible("ResourceFlavor") or [])
        if not (queue["spec"].get("cohortName") or queue["spec"].get("cohort")):  # so it cannot borrow
            return None, ledger
        pod = pod_set(1, self._manifest["spec"]["template"]["spec"])
        priority = own["spec"].get("priority", 0) if own else self._priority()
        if not (short := shortage(queue, ledger.flavors, pod, workloads, priority=priority, own=own)):
            return None, ledger
        if short.is_permanent:
            return Wait(Reason.NEVER_ADMISSIBLE, f"The engine {short.never(str(self._queue))}.", 600, True), ledger
        quota = f"the own quota of queue {self._queue} ({in_words(short.resource, short.quota)}) is in use"
        return Wait(Reason.WAITING_FOR_QUOTA, f"No GPU is free: {quota}, and an endpoint does not borrow.", 30), ledger

    def _priority(self) -> int:
        name = self._labels.get(PRIORITY_LABEL)
        found = self._api.get("WorkloadPriorityClass", name) if name else None
        return int(found["value"]) if found else 0

    def _queued(self, job: Object, own: Object | None, backlog: Backlog, ledger: Ledger) -> Wait:
        if own is None:
            if (datetime.now(UTC) - created(job)).total_seconds() <= UNANSWERED_SECONDS:
                return WAKING
            finding = Cause.NO_WORKLOAD(queue=self._queue, kind="Job")
            return Wait(finding.reason, f"The engine is {finding}.", 60)
        verdict = explain(own, backlog, ledger, next((q["metadata"]["name"] for q in ledger.cluster_queues), ""))
        if verdict.outlook is Outlook.EVICTED:
            self._delete(job)  # Kueue would admit it again as soon as it could borrow
            return Wait(Reason.PREEMPTED, f"No GPU is free: the engine was {verdict.text}.", 30)
        if verdict.outlook is Outlook.NEVER:
            return self._fail(job, [], Reason.NEVER_ADMISSIBLE, f"it {verdict.text}")
        if verdict.outlook is not Outlook.WAITING:
            reason = Reason.QUEUE_INACTIVE if verdict.outlook is Outlook.QUEUE_INACTIVE else Reason.DEACTIVATED
            return Wait(reason, f"The engine is {verdict.text}.", 60)
        if not condition(own, "QuotaReserved"):  # Kueue has not looked at it yet
            return WAKING
        return Wait(Reason.WAITING_FOR_QUOTA, f"No GPU is free: the engine is {verdict.text}.", 30)

    def _create(self) -> Wait:
        gateway = self._api.get("Deployment", gateway_name(self._labels[ENDPOINT_LABEL]))
        if gateway is None or "deletionTimestamp" in gateway["metadata"]:
            return Wait(Reason.CANCELLED, "The endpoint has been cancelled.")
        try:
            self._api.create(owned_by(gateway, self._manifest))
        except RefusedError as error:
            if error.status != 409:
                return self._fail(None, [], Reason.JOB_REJECTED, f"the cluster refuses its Job: {error}")
        return WAKING

    def _delete(self, job: Object | None) -> None:
        if job:
            self._api.delete("Job", self.name, job["metadata"]["uid"])


def owned_by(deployment: Object, manifest: Object) -> Object:
    """Returns `manifest` as a part of an endpoint, which Kubernetes deletes with the endpoint's `deployment`."""
    owner = {"apiVersion": "apps/v1", "kind": "Deployment", **{k: deployment["metadata"][k] for k in ("name", "uid")}}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def events_of(api: Api, objects: Sequence[Object]) -> list[Object]:
    """Returns the events about `objects`, oldest first."""
    selectors = [f"involvedObject.uid={each['metadata']['uid']}" for each in objects]
    found = [event for selector in selectors for event in api.visible("Event", fieldSelector=selector) or []]
    found.sort(key=lambda event: event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
    return [{"reason": "", "message": ""} | event for event in found]


def _starting(pods: Sequence[Object], events: Sequence[Object]) -> Wait:
    finding = pending.combined(pending.pending_reason(pods, events, None, False), pending.fault(pods, events))
    if finding.cause in NORMAL_STARTUP:
        return WAKING
    return Wait(finding.reason, f"The endpoint is waking. Its engine: {finding}.", 30)


def _belongs_to(workload: Object, job: Object) -> bool:
    return any(owner["uid"] == job["metadata"]["uid"] for owner in workload["metadata"].get("ownerReferences", []))


def _container(pod: Object) -> Object:
    return next(iter(pod.get("status", {}).get("containerStatuses", [])), {})


def _has_failed(job: Object) -> bool:
    return any(condition(job, kind).get("status") == "True" for kind in ("FailureTarget", "Failed", "Complete"))


def _running_seconds(job: Object) -> int:
    """Returns for how long a Job has been admitted. Its deadline counts from then."""
    start = None if job["spec"].get("suspend") else job.get("status", {}).get("startTime")
    return max(0, int((datetime.now(UTC) - datetime.fromisoformat(start)).total_seconds())) if start else 0
