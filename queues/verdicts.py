"""Why Kueue has not admitted a Workload, or has taken it out again, as one sentence with the numbers and the fix."""

import bisect
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto

from queues.accelerators import device_of
from queues.ledger import Ledger, Never, Object, PodSet, uncovered
from queues.resources import in_words, quantity

_SHORT = re.compile(r"insufficient unused quota for (?P<resource>\S+) in flavor (?P<flavor>\S+), (?P<more>\S+) more")
_TOO_LARGE = re.compile(
    r"insufficient quota for (?P<resource>\S+) in flavor (?P<flavor>\S+), "
    r"(?P<asked>[^>]*)> maximum capacity \((?P<most>\S+?)\)"
)
_UNCOVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")
_EVICTIONS = {
    "PodsReadyTimeout": "put back in the queue because its pods were not ready within Kueue's limit",
    "ClusterQueueStopped": "put back because an administrator stopped the queue",
    "LocalQueueStopped": "put back because an administrator stopped the queue",
    "NodeFailures": "put back in the queue because a node failed",
}
_PREEMPTOR = re.compile(r"\(UID: ([^,)\s]+)")
_NAMES_SHOWN = 3


class Outlook(Enum):
    """What will become of a Workload that is not admitted."""

    WAITING = auto()
    QUEUE_INACTIVE = auto()
    """It waits until an administrator repairs or resumes its queue."""
    EVICTED = auto()
    """It was admitted, and will be again."""
    NEVER = auto()
    """It stays queued until someone changes the queues."""
    DEACTIVATED = auto()
    OUT_OF_TIME = auto()
    """Kueue deactivated it at its maximum execution time."""


@dataclass(frozen=True)
class Verdict:
    """Why a Workload is not admitted."""

    outlook: Outlook
    text: str
    waiting: str = ""
    """For an evicted Workload: what it waits for now. `text` then says only why it was evicted."""


class Backlog:
    """The Workloads of one namespace, indexed so that explaining all of them takes no more than sorting them.

    Args:
        workloads: Kueue's Workload objects.
    """

    def __init__(self, workloads: Sequence[Object]) -> None:
        self._by_uid = {workload["metadata"]["uid"]: workload for workload in workloads}
        self._holders: dict[tuple[str, str], list[Object]] = defaultdict(list)
        self._waiting: dict[str, list[Object]] = defaultdict(list)
        for workload in sorted(workloads, key=_rank):
            queue = workload["spec"].get("queueName", "")
            if _holds(workload, "Finished"):
                continue
            if _holds(workload, "QuotaReserved"):
                self._holders[queue, workload["status"]["admission"]["clusterQueue"]].append(workload)
            elif workload["spec"].get("active", True):
                self._waiting[queue].append(workload)

    def find(self, uid: str) -> Object | None:
        """Returns the Workload with this uid, or None."""
        return self._by_uid.get(uid)

    def ahead_of(self, workload: Object, cluster_queues: set[str]) -> tuple[list[str], int]:
        """Finds the jobs that a Workload waits behind: those that hold quota, then those in front in its queue.

        Args:
            workload: A Workload that holds no quota.
            cluster_queues: The ClusterQueues whose quota it competes for.

        Returns:
            The names of the first few jobs, and the number of all of them.
        """
        listed = self.find(workload["metadata"]["uid"])
        if listed and _holds(listed, "QuotaReserved") and not _holds(workload, "QuotaReserved"):
            return [], 0  # it got its quota between the two reads
        queue = workload["spec"].get("queueName", "")
        holders = [
            held for (local, cluster), held in self._holders.items() if local == queue or cluster in cluster_queues
        ]
        waiting = self._waiting.get(queue, [])
        in_front = bisect.bisect_left(waiting, _rank(workload), key=_rank)
        ahead = itertools.chain(heapq.merge(*holders, key=_rank), itertools.islice(waiting, in_front))
        return [_job_name(each) for each in itertools.islice(ahead, _NAMES_SHOWN)], sum(map(len, holders)) + in_front


def condition(found: Object, kind: str) -> Object:
    """Returns an object's condition of the type `kind`, or an empty one."""
    return next((c for c in found.get("status", {}).get("conditions", []) if c["type"] == kind), {})


def is_admitted(workload: Object) -> bool:
    """Returns whether a Workload may run. An evicted one may not, though it says Admitted until its pods are gone."""
    return _holds(workload, "Admitted") and not _holds(workload, "Evicted") and workload["spec"].get("active", True)


def is_out_of_time(workload: Object) -> bool:
    """Returns whether Kueue has deactivated a Workload at its maximum execution time."""
    said = [condition(workload, kind) for kind in ("Evicted", "DeactivationTarget") if _holds(workload, kind)]
    return any("MaximumExecutionTimeExceeded" in each["reason"] for each in said)


def explain(workload: Object, backlog: Backlog, ledger: Ledger, cluster_queue: str = "") -> Verdict:
    """Explains why a Workload is not admitted.

    Args:
        workload: The Workload to explain.
        backlog: All Workloads of its namespace.
        ledger: The cluster's queues, as far as the user may read them.
        cluster_queue: The name of the Workload's ClusterQueue, if it is known.

    Returns:
        The outlook, and a sentence with the numbers and the fix.
    """
    evicted = condition(workload, "Evicted") if _holds(workload, "Evicted") else {}
    if not workload["spec"].get("active", True):
        return _deactivation(workload, evicted)
    waiting = _waiting(workload, backlog, ledger, cluster_queue)
    if not evicted or waiting.outlook is Outlook.NEVER:
        return waiting
    cause = _preemption(workload, evicted, backlog) if evicted["reason"] == "Preempted" else None
    cause = cause or _EVICTIONS.get(evicted["reason"], f"put back in the queue ({evicted['message']})")
    return Verdict(Outlook.EVICTED, cause, "" if _holds(workload, "QuotaReserved") else waiting.text)


def pod_set(count: int, pod: Object) -> PodSet:
    """Returns the requests and node selector of `count` pods with the spec `pod`."""
    requests: dict[str, Decimal] = defaultdict(Decimal)
    for container in pod["containers"]:
        resources = container.get("resources", {})
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            requests[name] += quantity(amount) * count
    return PodSet(dict(requests), pod.get("nodeSelector", {}))


def _waiting(workload: Object, backlog: Backlog, ledger: Ledger, cluster_queue: str) -> Verdict:
    queue, message = workload["spec"].get("queueName", ""), condition(workload, "QuotaReserved").get("message", "")
    if _holds(workload, "QuotaReserved"):
        checks = [c["name"] for c in workload["status"].get("admissionChecks", []) if c["state"] != "Ready"]
        return Verdict(Outlook.WAITING, f"has its quota in {queue}, waiting for {', '.join(checks) or 'admission'}")
    if "Pending the preemption" in message:
        return Verdict(Outlook.WAITING, f"next in {queue}, waiting for the jobs that it preempted to stop")
    if closed := _closed(queue, message, ledger):
        return closed
    pod_sets = [pod_set(pods["count"], pods["template"]["spec"]) for pods in workload["spec"]["podSets"]]
    # Kueue's message tells of its last try alone, in which a head that fits its own flavor is offered the next, and
    # "doesn't match node affinity". So the numbers come from the queues wherever those can be read.
    if ledger.knows(cluster_queue):
        refusal, shortfall = ledger.refusal(cluster_queue, pod_sets), ledger.shortfall(cluster_queue, pod_sets)
    else:
        refusal, shortfall = _as_kueue_says(message, pod_sets)
    if refusal and message:  # with no message, Kueue has not looked yet, and may be set to overlook a resource
        return Verdict(Outlook.NEVER, refusal)
    behind = _behind(workload, backlog, ledger, cluster_queue)
    if shortfall:
        return Verdict(Outlook.WAITING, f"waiting for {in_words(*shortfall, more=True)} in {queue}{behind}")
    detail = f". Kueue says: {message}" if message and not _holds(workload, "Evicted") else ""
    return Verdict(Outlook.WAITING, f"queued in {queue}{behind}{detail}")


def _closed(queue: str, message: str, ledger: Ledger) -> Verdict | None:
    """Returns a verdict if the queue would not take even the smallest job."""
    if missing := re.search(r"(LocalQueue|ClusterQueue) (\S+) (doesn't exist|not found)", message):
        return Verdict(Outlook.NEVER, f"can never start: there is no {missing[1]} {missing[2]}. Choose another queue")
    if "namespace doesn't match" in message:
        text = f"can never start: {queue} takes no jobs from this namespace. Have its namespaceSelector changed"
        return Verdict(Outlook.NEVER, text)
    if inactive := re.search(r"(ClusterQueue|LocalQueue) (\S+) is inactive", message):
        why = condition(ledger.queue(inactive[2]) or {}, "Active").get("message", "").rpartition("workloads: ")[2]
        text = f"waiting for {inactive[1]} {inactive[2]}, which is inactive" + (f" ({why.rstrip('.')})" if why else "")
        return Verdict(Outlook.QUEUE_INACTIVE, f"{text}. Its administrator must repair or resume it")
    return None


def _as_kueue_says(message: str, pod_sets: Sequence[PodSet]) -> tuple[str, tuple[str, Decimal] | None]:
    """Returns the refusal or the shortfall that Kueue's message tells of, if any."""

    def gpus_first(matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
        return min(matches, key=lambda match: not device_of(match["resource"]), default=None)

    too_small = {match["flavor"] for match in _TOO_LARGE.finditer(message)}
    if short := gpus_first(match for match in _SHORT.finditer(message) if match["flavor"] not in too_small):
        return "", (short["resource"], quantity(short["more"]))
    if large := gpus_first(_TOO_LARGE.finditer(message)):
        asked = Decimal(sum(quantity(part) for part in re.findall(r"\((\S+?)\)", large["asked"])))
        return str(Never(large["resource"], asked, quantity(large["most"]), has_head=len(pod_sets) > 1)), None
    if lacking := _UNCOVERED.search(message):
        return uncovered(lacking[1], Decimal(sum(pods.requests.get(lacking[1], 0) for pods in pod_sets))), None
    return "", None


def _behind(workload: Object, backlog: Backlog, ledger: Ledger, cluster_queue: str) -> str:
    names, count = backlog.ahead_of(workload, ledger.peers(cluster_queue))
    if not count:
        return ""
    rest = f" and {count - len(names)} more" if count > len(names) else ""
    return f", behind job{'s' if count > 1 else ''} {', '.join(names)}{rest}"


def _preemption(workload: Object, evicted: Object, backlog: Backlog) -> str:
    named = _PREEMPTOR.search(evicted["message"])
    winner = backlog.find(named[1]) if named else None
    if condition(workload, "Preempted").get("reason") == "InClusterQueue":
        return f"preempted by {f'job {_job_name(winner)}, of' if winner else 'a job of'} higher priority"
    if winner:
        return f"preempted by {winner['spec']['queueName']}"
    path = re.search(r"preemptor path: \S*/([^/;\s]+)", evicted["message"])
    return f"preempted by {path[1].removesuffix('-cq') if path else 'another team'}"


def _deactivation(workload: Object, evicted: Object) -> Verdict:
    if is_out_of_time(workload):
        hours = workload["spec"].get("maximumExecutionTimeSeconds", 0) / 3600
        return Verdict(Outlook.OUT_OF_TIME, f"stopped at its limit of {hours:.3g} hours")
    return Verdict(Outlook.DEACTIVATED, f"deactivated in Kueue ({evicted.get('message', 'spec.active is false')})")


def _rank(workload: Object) -> tuple[int, str]:
    """Times are in whole seconds, so of two Workloads with the same rank neither is known to be in front."""
    return -workload["spec"].get("priority", 0), workload["metadata"]["creationTimestamp"]


def _holds(workload: Object, kind: str) -> bool:
    return condition(workload, kind).get("status") == "True"


def _job_name(workload: Object) -> str:
    return str(workload["metadata"].get("ownerReferences", [workload["metadata"]])[0]["name"])
