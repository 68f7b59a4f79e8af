"""Checks whether each part of a running platform works."""

from collections.abc import Iterator

from infra.doctor.finding import Finding
from infra.doctor.repair import repair
from infra.kube import Access, Kube, identity, reference
from infra.plan import Manifest, Plan, controller
from infra.plan.charts import OPERATORS, addons
from infra.plan.stores import controller_namespace
from infra.store import reach_store
from infra.terraform.deployment import last_applied
from infra.terraform.objects import releases
from queues.budgets import BudgetNotice
from workloads.config.record import Record
from workloads.errors import TuneyardError
from workloads.storage.folder import NotMountedError


def check_health(plan: Plan, record: Record, kube: Kube) -> Iterator[Finding]:
    """Yields findings about the operators, objects, queues and store of a running platform.

    Args:
        plan: What the platform should have.
        record: The record that `up` saved.
        kube: Its cluster.
    """
    yield from _operators(plan, kube)
    yield from _objects(plan, kube)
    yield from _controller(plan, kube)
    if record.store_secret and not kube.get(reference("v1", "Secret", record.store_secret, record.namespace)):
        ours = plan.platform.store_env or plan.site.store_secret
        fix = f"Run: {repair()}" if ours else "Create it, with the store's variables as its keys."
        yield Finding(f"Secret {record.store_secret}", "is missing", fix)
    yield check_store(record, kube.access, [upload.folder for upload in plan.uploads], own=plan.site.owns_store)


def check_store(record: Record, access: Access | None, folders: list[str] | None = None, own: bool = False) -> Finding:
    """Returns a finding about whether the platform's store can be read.

    Args:
        record: The platform's record.
        access: How to reach its cluster, if it has one yet.
        folders: The datasets that the store should have.
        own: Whether the platform created the store.
    """
    try:
        present = reach_store(record.store, record.namespace, access, own=own).folders("")
    except NotMountedError as error:
        return Finding(
            "store", "is a volume that is not mounted on this machine", None if folders == [] else str(error)
        )
    except TuneyardError as error:
        return Finding("store", "cannot be read", str(error))
    if missing := sorted(set(folders or ()) - set(present)):
        return Finding("store", f"has no {', '.join(missing)}", f"Run: {repair('terraform_data.upload')}")
    return Finding("store", f"{record.store} can be read")


def _operators(plan: Plan, kube: Kube) -> Iterator[Finding]:
    for _, _, operator in addons(plan.platform, "install"):
        namespace = operator.namespace
        deployments = list(kube.list("apps/v1", "Deployment", namespace, operator.selector))
        if not deployments:
            yield Finding(operator.chart, "is not in the cluster", f"Run: {repair()}")
        elif all(deployment["status"].get("availableReplicas") for deployment in deployments):
            yield Finding(operator.chart, "is running")
        else:
            fix = f"See why with: kubectl -n {namespace} describe pods. If it was changed by hand, run: {repair()}"
            yield Finding(operator.chart, f"is not running{_why_waiting(kube, namespace)}", fix)
    for policy in kube.list(*OPERATORS["gpu_operator"].serves):
        state = policy.get("status", {}).get("state", "unknown")
        fix = "A new node needs about ten minutes for its driver. After that, read the logs of the operator's pods."
        yield Finding("GPU drivers", state, None if state == "ready" else fix)


def _controller(plan: Plan, kube: Kube) -> Iterator[Finding]:
    """Nothing waits for the controller to start, since jobs run without it. A budget does not hold without it."""
    if not controller.is_installed(plan.platform, plan.site):
        return
    namespace = controller_namespace(plan.platform)
    live = kube.get(reference("apps/v1", "Deployment", controller.NAME, namespace))
    if live and live["status"].get("availableReplicas"):
        yield Finding("controller", "is running")
        return
    text = f"is not running{_why_waiting(kube, namespace)}, so no usage is recorded and no budget holds"
    fix = f"See why with: kubectl -n {namespace} logs deployment/{controller.NAME} --all-containers"
    if any(team.budget is not None for team in plan.platform.teams.values()):
        yield Finding("controller", text, fix)
    else:
        yield Finding("controller", f"{text}. {fix}")


def _why_waiting(kube: Kube, namespace: str) -> str:
    for pod in kube.list("v1", "Pod", namespace):
        states = [container["state"].get("waiting") for container in pod["status"].get("containerStatuses", [])]
        unplaced = [c for c in pod["status"].get("conditions", []) if c.get("reason") == "Unschedulable"]
        for cause in filter(None, [*states, *unplaced]):
            return f" ({cause.get('reason')}: {cause.get('message', '')})"
    return ""


def _objects(plan: Plan, kube: Kube) -> Iterator[Finding]:
    wanted = [manifest for stage in plan.stages for manifest in stage if manifest["kind"] != "Secret"]
    found = {identity(manifest): kube.get(manifest) for manifest in wanted}
    if missing := [name for name, live in found.items() if live is None]:
        yield Finding("objects", f"missing: {', '.join(missing)}", _remake(plan, missing))
    else:
        yield Finding("objects", f"all {len(found)} are there")
    local = {live["spec"]["clusterQueue"]: live for live in found.values() if live and live["kind"] == "LocalQueue"}
    for live in found.values():
        if live and live["kind"] == "ClusterQueue":
            yield _queue(live, local.get(live["metadata"]["name"]))


def _remake(plan: Plan, identities: list[str]) -> str:
    holders = [
        f"helm_release.{name}"
        for stage in plan.stages
        for name, held in releases(stage).items()
        if any(identity(manifest) in identities for manifest in held)
    ]
    return f"{'While no job runs, run' if holders and last_applied() else 'Run'}: {repair(*holders)}"


def _queue(queue: Manifest, local: Manifest | None) -> Finding:
    """A team's queue that is held on purpose is no fault, but it admits nothing."""
    subject = f"queue {queue['metadata']['name']}"
    active = next((c for c in queue.get("status", {}).get("conditions", []) if c["type"] == "Active"), None)
    if active is None:
        return Finding(subject, "has not been seen by Kueue", "Check that Kueue is running.")
    if active["status"] == "True":
        if local is None or local["spec"].get("stopPolicy", "None") == "None":
            return Finding(subject, "admits jobs")
        notice = BudgetNotice.on(local)
        return Finding(subject, str(notice) if notice and notice.is_spent else "is held by an administrator")
    stopped = queue["spec"].get("stopPolicy", "None") != "None"
    fix = "Set its spec.stopPolicy to None." if stopped else f"Run: {repair()}"
    return Finding(subject, active["message"].rstrip("."), fix)
