"""What a change of pools, quotas or members would do to the jobs that are running or queued."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal

from infra.endpoints import endpoints_of
from infra.kube import Kube, identity, wait_until_gone
from infra.leavers import leavers
from infra.plan import Manifest, Plan
from infra.plan.azure import Azure
from infra.plan.k3s import Hosts
from infra.plan.parts import POOL_LABEL
from infra.queued import (
    conditions,
    described,
    endpoint_of,
    has_ended,
    has_stopped,
    job_of,
    owned,
    place_of,
    pod_metadata,
    queue_of,
    workloads_in,
)
from queues.accelerators import device_of
from queues.ledger import Ledger, Object
from queues.manifests import API_VERSION as KUEUE
from queues.resources import quantity
from queues.verdicts import pod_set
from workloads.errors import InputError
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL
from workloads.launchers.kubernetes.endpoint.summary import Summary
from workloads.launchers.kubernetes.parts import OWNER
from workloads.launchers.kubernetes.pods import JOB_LABEL
from workloads.llm_training.terminal import printable

FORCE = "TUNEYARD_FORCE"
"""The variable that lets a disruptive change through. `tuneyard up --force` sets it."""
_MOST_NAMED = 20


@dataclass(frozen=True)
class Disruption:
    """A job, an endpoint or a pod that a change would harm."""

    name: str
    harm: str
    to_end: Manifest | None = None
    """The job's Workload or the endpoint's Deployment, if it cannot go on, so that a forced change has to end it."""


def node_shapes(plan: Plan) -> dict[str, str]:
    """Returns the settings whose change takes nodes away: each AKS pool's by name, and each K3s host as Node/NAME."""
    if isinstance(cluster := plan.site.cluster, Hosts):
        return {f"Node/{node.name}": "" for node in cluster.nodes}
    pools = cluster.pools if isinstance(cluster, Azure) else []
    return {pool.name: json.dumps([pool.size, pool.disk_gib, pool.spot]) for pool in pools}


def refuse_to_disrupt(kube: Kube, plan: Plan, shapes_before: Mapping[str, str]) -> None:
    """Checks a change against the cluster's jobs. For a forced one it only warns. It changes nothing.

    Args:
        kube: The cluster.
        plan: The platform after the change.
        shapes_before: What `node_shapes` gave for the plan that was last applied.

    Raises:
        InputError: If jobs or pods would be harmed. It names them.
    """
    found = disruptions(kube, plan, shapes_before)
    if _is_forced():
        for each in found:
            fate = " It is ended." if each.to_end else ""
            print(printable(f"warning: {each.name} {each.harm}.{fate}"), file=sys.stderr)
    elif found:
        lines = [f"  {each.name} {each.harm}" for each in found[:_MOST_NAMED]]
        lines += [f"  and {len(found) - _MOST_NAMED} more"] if len(found) > _MOST_NAMED else []
        advice = (
            f"Wait for them, or cancel them. `tuneyard up --force`, or {FORCE}=1 for another command, makes the change "
            "and ends what loses its pool, queue or owner. Under the same names, jobs resume from their checkpoints."
        )
        raise InputError("\n".join(["this change would harm what is running or queued:", *lines, advice]))


def end_if_forced(kube: Kube, plan: Plan, shapes_before: Mapping[str, str]) -> None:
    """Ends the jobs that cannot go on after a forced change. The arguments are those of `refuse_to_disrupt`.

    Kueue would otherwise forget a job on a removed pool while it still holds GPUs, and hand those out again.
    """
    if _is_forced():
        to_end = [each.to_end for each in disruptions(kube, plan, shapes_before) if each.to_end]
        kube.remove(*map(job_of, to_end))
        wait_until_gone(lambda: [live for each in to_end for live in _remains(kube, each)])


def disruptions(kube: Kube, plan: Plan, shapes_before: Mapping[str, str]) -> list[Disruption]:
    """Returns the jobs and pods that a change would harm. The arguments are those of `refuse_to_disrupt`."""
    shapes = node_shapes(plan)
    replaced = {name for name, shape in shapes_before.items() if shapes.get(name) != shape}
    found = list(_jobs(kube, plan, replaced)) if plan.queues else []
    if plan.site.owns_cluster:
        found += _pods(kube, {pool.name for pool in plan.site.pools}, replaced)
    return sorted(found, key=lambda each: each.name)


def gpu_pods(kube: Kube) -> Iterator[Manifest]:
    """Yields the pods of all namespaces that hold a GPU, or wait for one."""
    for pod in kube.list("v1", "Pod"):
        if pod["status"].get("phase") not in ("Succeeded", "Failed") and any(
            amount and device_of(resource) for resource, amount in pod_set(1, pod["spec"]).requests.items()
        ):
            yield pod


def _remains(kube: Kube, ended: Manifest) -> Iterator[Manifest]:
    """Yields what is left of a Workload or of an endpoint's Deployment: itself, and its pods."""
    if live := kube.get(ended):
        yield live
    is_workload = ended["kind"] == "Workload"
    if is_workload and endpoint_of(ended):  # its gateway stays, and starts another engine
        return
    if name := (pod_metadata(ended) if is_workload else ended["metadata"])["labels"].get(JOB_LABEL):
        pods = kube.list("v1", "Pod", ended["metadata"]["namespace"], f"{JOB_LABEL}={name}")
        yield from (pod for pod in pods if not has_stopped(pod))


def _is_forced() -> bool:
    return os.environ.get(FORCE) == "1"


def _jobs(kube: Kube, plan: Plan, replaced: Collection[str]) -> Iterator[Disruption]:
    def planned(kind: str) -> list[Manifest]:
        return [each for stage in plan.stages for each in stage if (each["apiVersion"], each["kind"]) == (KUEUE, kind)]

    name = plan.platform.name
    before = Ledger(owned(kube, "ClusterQueue", name), owned(kube, "ResourceFlavor", name))
    after = Ledger(planned("ClusterQueue"), planned("ResourceFlavor"))
    queues = {place_of(queue): queue["spec"]["clusterQueue"] for queue in planned("LocalQueue")}
    pools = {flavor["metadata"]["name"] for flavor in after.flavors}.difference(replaced)
    live_queues, leaving = owned(kube, "LocalQueue", name), leavers(kube, plan)
    ended: set[tuple[str, str | None]] = set()

    def worst(harm: Disruption | None, words: str, found: Manifest, metadata: Manifest) -> Disruption | None:
        """What a removed person has started would keep the namespace's store open to them, so it has to end."""
        owner = metadata.get("annotations", {}).get(OWNER)
        if owner in leaving.get(found["metadata"]["namespace"], ()) and not (harm and harm.to_end):
            return Disruption(words, f"belongs to {owner}, who would be removed", found)
        return harm

    for words, gateway, summary in endpoints_of(kube, map(place_of, live_queues)):
        metadata = gateway["metadata"]
        queue = queues.get((metadata["namespace"], str(summary.queue)))
        if harm := worst(_harm_to_endpoint(words, gateway, summary, queue, before, after), words, gateway, metadata):
            ended |= {(metadata["namespace"], metadata["labels"][ENDPOINT_LABEL])} if harm.to_end else set()
            yield harm
    for workload in workloads_in(kube, live_queues):
        if not (has_ended(workload) or (workload["metadata"]["namespace"], endpoint_of(workload)) in ended):
            harm = next(_harm_to(workload, queues.get(queue_of(workload)), pools, before, after), None)
            if harm := worst(harm, described(workload), workload, pod_metadata(workload)):
                yield harm


def _harm_to_endpoint(
    words: str, gateway: Manifest, summary: Summary, queue: str | None, before: Ledger, after: Ledger
) -> Disruption | None:
    """Returns the harm to an endpoint, awake or idle. Both of its pods are tied to a pool, and it never borrows."""
    if queue is None:
        return Disruption(words, "would lose its queue", gateway)
    selector = gateway["spec"]["template"]["spec"].get("nodeSelector")
    kept = {flavor["metadata"]["name"] for flavor in after.flavors}
    for pool, labels in ((each["metadata"]["name"], each.get("spec", {}).get("nodeLabels")) for each in before.flavors):
        if pool not in kept and (pool == summary.pool or (labels and labels == selector)):
            return Disruption(words, f"uses pool {pool}, which would be removed", gateway)
    if _own_gpus(after, queue, summary.pool) < summary.gpus <= _own_gpus(before, queue, summary.pool):
        return Disruption(words, f"needs more GPUs than its team would have in pool {summary.pool}")
    return None


def _own_gpus(ledger: Ledger, queue: str, pool: str | None) -> Decimal:
    groups = found["spec"]["resourceGroups"] if (found := ledger.queue(queue)) else []
    quotas = (
        each
        for group in groups
        for flavor in group["flavors"]
        if flavor["name"] == pool
        for each in flavor["resources"]
    )
    return sum((quantity(each["nominalQuota"]) for each in quotas if device_of(each["name"])), Decimal(0))


def _harm_to(
    workload: Manifest, queue: str | None, pools: set[str], before: Ledger, after: Ledger
) -> Iterator[Disruption]:
    """Yields the harm to a Workload, if any. `queue` is its ClusterQueue afterwards, and `pools` those that stay."""
    name = described(workload)
    if queue is None:
        yield Disruption(name, "would lose its queue", workload)
        return
    admission = workload["status"]["admission"] if "QuotaReserved" in conditions(workload) else {}
    held = {pair for pods in admission.get("podSetAssignments", []) for pair in pods.get("flavors", {}).items()}
    pod_sets = [pod_set(pods["count"], pods["template"]["spec"]) for pods in workload["spec"]["podSets"]]
    gpus = sorted((resource, pool) for resource, pool in held if device_of(resource))
    if lost := sorted({pool for _, pool in held} - pools):
        yield Disruption(name, f"runs on pool {lost[0]}, which would be removed or replaced", workload)
    elif not held and (refusal := after.refusal(queue, pod_sets)) and not before.refusal(queue, pod_sets):
        yield Disruption(name, f"is queued, and then {refusal}")
    elif short := next((pool for resource, pool in gpus if _is_cut(queue, pool, resource, before, after)), None):
        yield Disruption(name, f"runs on pool {short}, whose quota would fall below what is in use")


def _is_cut(queue: str, pool: str, resource: str, before: Ledger, after: Ledger) -> bool:
    """Returns whether the quota of `queue`, or of all the queues that it borrows from, falls to below its use."""

    def total(entries: Iterator[Manifest], key: str) -> Decimal:
        amounts = (each for entry in entries if entry["name"] == pool for each in entry["resources"])
        return sum((quantity(each.get(key, 0)) for each in amounts if each["name"] == resource), Decimal(0))

    def members(ledger: Ledger, alone: bool) -> list[Object]:
        return [found for name in ({queue} if alone else ledger.peers(queue)) if (found := ledger.queue(name))]

    def quota(ledger: Ledger, alone: bool) -> Decimal:
        groups = (group for member in members(ledger, alone) for group in member["spec"]["resourceGroups"])
        return total((flavor for group in groups for flavor in group["flavors"]), "nominalQuota")

    def used(alone: bool) -> Decimal:
        statuses = (member.get("status", {}) for member in members(before, alone))
        return total((flavor for status in statuses for flavor in status.get("flavorsReservation", [])), "total")

    return any(quota(after, alone) < min(quota(before, alone), used(alone)) for alone in (True, False))


def _pods(kube: Kube, pools: set[str], replaced: set[str]) -> Iterator[Disruption]:
    """Yields the GPU pods on nodes that are outside `pools` or are `replaced`, whether or not a queue admitted them."""
    leaving = {
        node["metadata"]["name"]
        for node in kube.list("v1", "Node", selector=POOL_LABEL)
        if node["metadata"]["labels"][POOL_LABEL] not in pools - replaced or identity(node) in replaced
    }
    for pod in gpu_pods(kube) if leaving else []:
        if (node := pod["spec"].get("nodeName")) in leaving:
            yield Disruption(identity(pod), f"runs on the node {node}, which would be removed or replaced")
