"""The jobs in a platform's queues. Kueue holds up the deletion of a queue until its jobs are gone."""

from collections.abc import Collection, Iterable
from datetime import datetime

from infra.kube import Kube, reference
from infra.plan import Manifest
from infra.plan.parts import OWNER_LABEL
from queues.manifests import API_VERSION as KUEUE
from workloads.artifacts.documents import now
from workloads.errors import InputError
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL


def owned(kube: Kube, kind: str, platform: str) -> list[Manifest]:
    """Returns a platform's Kueue objects of one kind as the cluster has them, which a failed update's state may not."""
    return list(kube.list(KUEUE, kind, selector=f"{OWNER_LABEL}={platform}"))


def workloads_in(kube: Kube, queues: Iterable[Manifest]) -> list[Manifest]:
    """Returns the Kueue Workloads that are in any of the LocalQueues `queues`."""
    wanted = set(map(place_of, queues))
    found = (each for namespace in sorted(dict(wanted)) for each in kube.list(KUEUE, "Workload", namespace))
    return [workload for workload in found if queue_of(workload) in wanted]


def place_of(found: Manifest) -> tuple[str, str]:
    """Returns the namespace and the name of an object."""
    return found["metadata"]["namespace"], found["metadata"]["name"]


def queue_of(workload: Manifest) -> tuple[str, str]:
    """Returns the namespace and the name of a Workload's LocalQueue."""
    return workload["metadata"]["namespace"], workload["spec"].get("queueName", "")


def job_of(workload: Manifest) -> Manifest:
    """Returns a reference to the job that owns a Workload, or the Workload itself if nothing does."""
    metadata = workload["metadata"]
    owners = metadata.get("ownerReferences", [])
    return next((reference(o["apiVersion"], o["kind"], o["name"], metadata["namespace"]) for o in owners), workload)


def pod_metadata(workload: Manifest) -> Manifest:
    """Returns the labels and annotations of a Workload's first pods."""
    return {"labels": {}, "annotations": {}, **workload["spec"]["podSets"][0]["template"].get("metadata", {})}


def endpoint_of(workload: Manifest) -> str | None:
    """Returns the name of the endpoint whose engine `workload` is, or None if it is a job."""
    return pod_metadata(workload)["labels"].get(ENDPOINT_LABEL)


def described(workload: Manifest) -> str:
    """Returns the names of a Workload's job or endpoint, and of its queue, for the user."""
    name = f"the endpoint {endpoint}" if (endpoint := endpoint_of(workload)) else job_of(workload)["metadata"]["name"]
    return f"{name} in {workload['spec']['queueName']}"


def has_ended(workload: Manifest) -> bool:
    """Returns whether `workload` has finished, or has been deactivated."""
    return "Finished" in conditions(workload) or workload["spec"].get("active") is False


def has_stopped(pod: Manifest) -> bool:
    """Returns whether `pod` has ended, or was deleted and its grace period is over. On a dead node it stays listed."""
    deadline = pod["metadata"].get("deletionTimestamp")
    is_killed = deadline is not None and datetime.fromisoformat(deadline) < now()
    return is_killed or pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def conditions(found: Manifest) -> set[str]:
    """Returns the types of the status conditions that are true of the object `found`."""
    return {each["type"] for each in found.get("status", {}).get("conditions", []) if each["status"] == "True"}


def refuse_if_in_use(kube: Kube, queues: Collection[Manifest]) -> None:
    """Raises InputError, naming the jobs, if any of the LocalQueues `queues` has live jobs."""
    if jobs := sorted(described(each) for each in workloads_in(kube, queues) if not has_ended(each)):
        raise InputError(
            f"a queue that would be removed has jobs running or queued: {', '.join(jobs)}. Wait for them, or cancel "
            "them: under the same name they resume in another queue."
        )
