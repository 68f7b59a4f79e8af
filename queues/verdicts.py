"""Why Kueue has not admitted a Workload, or has taken it out again, as one sentence with the numbers and the fix."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto

from queues.accelerators import CARD_RESOURCES
from queues.ledger import Ledger, Never, Object, PodSet
from queues.resources import in_words, quantity

_SHORT = re.compile(r"insufficient unused quota for (?P<resource>\S+) in flavor (?P<flavor>\S+), (?P<more>\S+) more")
_TOO_LARGE = re.compile(
    r"insufficient quota for (?P<resource>\S+) in flavor (?P<flavor>\S+), "
    r"(?P<asked>[^>]*)> maximum capacity \((?P<most>\S+?)\)"
)
_UNCOVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")
_NO_FLAVOR = re.compile(r"flavor (\S+) doesn't match node affinity|untolerated taint .*? in flavor ([^\s,;]+)")
_EVICTIONS = {
    "PodsReadyTimeout": "put back in the queue because its pods were not ready within Kueue's limit",
    "ClusterQueueStopped": "put back because an administrator stopped the queue",
    "LocalQueueStopped": "put back because an administrator stopped the queue",
    "NodeFailures": "put back in the queue because a node failed",
}


class Outlook(Enum):
    WAITING = auto()
    EVICTED = auto()
    """It was admitted, and will be again."""
    NEVER = auto()
    """It stays queued until someone changes the queues."""
    DEACTIVATED = auto()


@dataclass(frozen=True)
class Verdict:
    outlook: Outlook
    text: str


def condition(found: Object, kind: str) -> Object:
    """An object's condition of this type, or an empty one."""
    return next((c for c in found.get("status", {}).get("conditions", []) if c["type"] == kind), {})


def is_admitted(workload: Object) -> bool:
    """An evicted Workload still says Admitted until its pods are gone."""
    return _holds(workload, "Admitted") and not _holds(workload, "Evicted") and workload["spec"].get("active", True)


def explain(workload: Object, others: Sequence[Object], ledger: Ledger, cluster_queue: str = "") -> Verdict:
    """For a Workload that is not admitted. `others` are those of its namespace."""
    evicted = condition(workload, "Evicted") if _holds(workload, "Evicted") else {}
    if not workload["spec"].get("active", True):
        return Verdict(Outlook.DEACTIVATED, _deactivation(workload, evicted))
    waiting = _waiting(workload, others, ledger, cluster_queue)
    if not evicted or waiting.outlook is Outlook.NEVER:
        return waiting
    cause = _preemption(workload, evicted, others) if evicted["reason"] == "Preempted" else None
    cause = cause or _EVICTIONS.get(evicted["reason"], f"put back in the queue ({evicted['message']})")
    return Verdict(Outlook.EVICTED, cause if _holds(workload, "QuotaReserved") else f"{cause}; {waiting.text}")


def pod_set(count: int, pod: Object) -> PodSet:
    """Of `count` pods with this spec."""
    requests: dict[str, Decimal] = defaultdict(Decimal)
    for container in pod["containers"]:
        resources = container.get("resources", {})
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            requests[name] += quantity(amount) * count
    return PodSet(dict(requests), pod.get("nodeSelector", {}))


def _waiting(workload: Object, others: Sequence[Object], ledger: Ledger, cluster_queue: str) -> Verdict:
    queue, message = workload["spec"].get("queueName", ""), condition(workload, "QuotaReserved").get("message", "")
    if _holds(workload, "QuotaReserved"):
        checks = [c["name"] for c in workload["status"].get("admissionChecks", []) if c["state"] != "Ready"]
        return Verdict(Outlook.WAITING, f"has its quota in {queue}, waiting for {', '.join(checks) or 'admission'}")
    if "Pending the preemption" in message:
        return Verdict(Outlook.WAITING, f"next in {queue}, waiting for the jobs that it preempted to stop")
    too_large = list(_TOO_LARGE.finditer(message))
    short = [m for m in _SHORT.finditer(message) if m["flavor"] not in {large["flavor"] for large in too_large}]
    if short:
        lack = min(short, key=lambda match: match["resource"] not in CARD_RESOURCES)
        more = in_words(lack["resource"], quantity(lack["more"]), more=True)
        return Verdict(
            Outlook.WAITING, f"waiting for {more} in {queue}{_behind(workload, others, ledger, cluster_queue)}"
        )
    if never := _never(workload, message, too_large, ledger, cluster_queue):
        return Verdict(Outlook.NEVER, never)
    if inactive := re.search(r"(ClusterQueue|LocalQueue) (\S+) is inactive", message):
        why = condition(ledger.queue(inactive[2]) or {}, "Active").get("message", "").rpartition("workloads: ")[2]
        text = f"waiting for {inactive[1]} {inactive[2]}, which is inactive" + (f" ({why.rstrip('.')})" if why else "")
        return Verdict(Outlook.WAITING, f"{text}. Its administrator must repair or resume it")
    if message and condition(workload, "QuotaReserved").get("reason") != "Pending":
        return Verdict(Outlook.WAITING, f"held in {queue}: {message}")
    detail = f": {message}" if message and not _holds(workload, "Evicted") else ""
    return Verdict(Outlook.WAITING, f"queued in {queue}{_behind(workload, others, ledger, cluster_queue)}{detail}")


def _never(workload: Object, message: str, too_large: list[re.Match[str]], ledger: Ledger, cluster_queue: str) -> str:
    queue = workload["spec"].get("queueName", "")
    pod_sets = [pod_set(pods["count"], pods["template"]["spec"]) for pods in workload["spec"]["podSets"]]
    if too_large:
        # Kueue names the first resource and pod set that it finds lacking; the ledger sees the whole job.
        large = min(too_large, key=lambda match: match["resource"] not in CARD_RESOURCES)
        asked = sum((quantity(part) for part in re.findall(r"\((\S+?)\)", large["asked"])), Decimal(0))
        return str(ledger.never(cluster_queue, pod_sets) or Never(large["resource"], asked, quantity(large["most"])))
    if uncovered := _UNCOVERED.search(message):
        wanted = in_words(uncovered[1], sum((pods.requests.get(uncovered[1], 0) for pods in pod_sets), Decimal(0)))
        return f"can never start: needs {wanted}, and {queue} has no quota for {uncovered[1]}. Have it added"
    if flavors := sorted({match[1] or match[2] for match in _NO_FLAVOR.finditer(message)}):
        return (
            f"can never start: its node selector or tolerations match no flavor of {queue} ({', '.join(flavors)}). "
            "Check pool, node_selector and tolerations"
        )
    if missing := re.search(r"(LocalQueue|ClusterQueue) (\S+) (doesn't exist|not found)", message):
        return f"can never start: there is no {missing[1]} {missing[2]}. Choose a queue that `list` shows"
    if "namespace doesn't match" in message:
        return f"can never start: {queue} takes no jobs from this namespace. Have its namespaceSelector changed"
    return ""


def _behind(workload: Object, others: Sequence[Object], ledger: Ledger, cluster_queue: str) -> str:
    """The jobs that hold the quota, then those that wait in front."""

    def place(found: Object) -> tuple[int, str]:
        return -found["spec"].get("priority", 0), found["metadata"]["creationTimestamp"]

    peers, queue = ledger.peers(cluster_queue), workload["spec"].get("queueName")
    live = [o for o in others if o["metadata"]["uid"] != workload["metadata"]["uid"] and not _holds(o, "Finished")]
    holders = [o for o in live if _holds(o, "QuotaReserved")]
    ahead = [o for o in holders if o["status"]["admission"]["clusterQueue"] in peers or o["spec"]["queueName"] == queue]
    ahead += [
        other
        for other in sorted(live, key=place)
        if other not in holders
        and other["spec"].get("queueName") == queue
        and other["spec"].get("active", True)
        and place(other) < place(workload)
    ]
    if not ahead:
        return ""
    rest = f" and {len(ahead) - 3} more" if len(ahead) > 3 else ""
    return f", behind job{'s' if len(ahead) > 1 else ''} {', '.join(map(_job_name, ahead[:3]))}{rest}"


def _preemption(workload: Object, evicted: Object, others: Sequence[Object]) -> str:
    winner = next((other for other in others if f"(UID: {other['metadata']['uid']}" in evicted["message"]), None)
    if condition(workload, "Preempted").get("reason") == "InClusterQueue":
        return f"preempted by {f'job {_job_name(winner)}, of' if winner else 'a job of'} higher priority"
    if winner:
        return f"preempted by {winner['spec']['queueName']}"
    path = re.search(r"preemptor path: \S*/([^/;\s]+)", evicted["message"])
    return f"preempted by {path[1].removesuffix('-cq') if path else 'another team'}"


def _deactivation(workload: Object, evicted: Object) -> str:
    said = f"{evicted.get('reason')} {condition(workload, 'DeactivationTarget').get('reason')}"
    if "MaximumExecutionTimeExceeded" in said:
        hours = workload["spec"].get("maximumExecutionTimeSeconds", 0) / 3600
        return f"stopped at its limit of {hours:.3g} hours"
    return f"deactivated in Kueue ({evicted.get('message', 'spec.active is false')})"


def _holds(workload: Object, kind: str) -> bool:
    return condition(workload, kind).get("status") == "True"


def _job_name(workload: Object) -> str:
    return str(workload["metadata"].get("ownerReferences", [workload["metadata"]])[0]["name"])
