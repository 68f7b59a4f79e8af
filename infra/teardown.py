"""Removes a platform, whichever tool built it: its jobs first, and its store only when asked."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from itertools import product

from infra.disruption import gpu_pods, node_shapes
from infra.endpoints import endpoints_in
from infra.kube import Access, Kube, UnreachableError, identity, reference, wait_until_gone
from infra.ownership import StateId, refuse_other_state
from infra.plan import Manifest, Plan, seaweed
from infra.plan.charts import OPERATORS
from infra.plan.parts import OWNER_LABEL
from infra.queued import conditions, endpoint_of, has_ended, job_of, owned, place_of, workloads_in
from infra.store import reach_store
from queues.manifests import API_VERSION as KUEUE
from workloads.artifacts.folders import ADAPTERS, MODELS
from workloads.errors import InputError, TuneyardError
from workloads.launchers.kubernetes.pods import JOB_LABEL

ENDED = {"Complete", "Failed", "ValidationFailed"}
TRAINER = OPERATORS["trainer"].serves[0]
OUTLINE_VERSION = 1
REFUSAL_HINTS = {
    "cluster": "That cannot change in place: it would replace the cluster or its operators, and end every job. "
    "Change it back, or first run: tuneyard teardown",
    "storage": "That would replace the storage, and lose every adapter. Change it back, or copy what you need "
    "and run: tuneyard teardown --delete-data",
}
"""What a guard adds to its refusal of a change, by the part that it guards."""


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What teardown needs to know of a plan. It is kept in the state, since the file may change after `up`."""

    name: str
    namespace: str
    queues: list[str]
    releases: list[str]
    store: str
    owns_namespace: bool
    owns_cluster: bool
    owns_store: bool
    goes: list[str]
    """What teardown removes of the cluster, in words."""
    stays: list[str]
    """What teardown keeps, in words."""
    other_namespaces: list[str] = field(default_factory=list)
    """The namespaces of the teams and of the controller."""
    team_stores: list[str] = field(default_factory=list)
    node_shapes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan) -> "Outline":
        """Returns the outline of `plan`."""
        namespaces = (
            each["metadata"]["name"] for stage in plan.stages for each in stage if each["kind"] == "Namespace"
        )
        return cls(
            name=plan.platform.name,
            namespace=plan.record.namespace,
            queues=plan.record.queues,
            releases=[chart.release for chart in plan.charts],
            store=plan.site.store,
            owns_namespace=plan.site.namespace_labels is not None,
            owns_cluster=plan.site.owns_cluster,
            owns_store=plan.site.owns_store,
            goes=plan.site.goes,
            stays=plan.site.stays,
            other_namespaces=[name for name in namespaces if name != plan.record.namespace],
            team_stores=[each.store for each in plan.site.team_stores.values()],
            node_shapes=node_shapes(plan),
        )

    def to_json(self) -> str:
        """Returns the form in which a state stores this."""
        return json.dumps({"version": OUTLINE_VERSION, **asdict(self)}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> "Outline":
        """Returns the outline that `text`, from `to_json`, describes.

        Raises:
            InputError: If a newer Tuneyard wrote it.
        """
        stored = json.loads(text)
        if stored["version"] > OUTLINE_VERSION:
            raise InputError("a newer Tuneyard built this platform. Upgrade Tuneyard.")
        return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A platform as the state of Pulumi or Terraform records it."""

    outline: Outline
    running: bool
    """False once only the storage is left."""
    access: Access | None
    """How to reach the cluster. None if the platform has nothing left in it."""
    state: StateId | None = None
    """The id of a Pulumi state. Terraform's has none: it cannot create what exists, so two never hold one platform."""
    destroy: Callable[[bool], None]
    """Removes everything but the storage. Its argument says whether to skip the objects in the cluster."""
    destroy_storage: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `teardown`."""

    force: bool = False
    delete_data: bool = False
    cluster_gone: bool = False


@dataclass(frozen=True)
class ClusterContents:
    """The jobs and volume claims that users have put into the cluster."""

    jobs: list[Manifest]
    running: list[str]
    claims: list[str]
    other_gpu_pods: list[str] = field(default_factory=list)
    """Pods outside the platform's namespaces that would lose their GPUs."""
    queues: list[str] = field(default_factory=list)


def teardown(deployment: Deployment, options: Options, say: Callable[[str], None], confirm: Callable[[], bool]) -> None:
    """Lists what will be removed, asks, and removes a platform.

    Args:
        deployment: The platform.
        options: The user's flags.
        say: Prints a line for the user.
        confirm: Asks whether to go on.

    Raises:
        TuneyardError: If jobs are running, the cluster is unreachable, the user declines, or the removal fails.
    """
    outline = deployment.outline
    if options.delete_data and not outline.owns_store:
        raise InputError(f"{outline.store} is not the platform's, so --delete-data does not remove it. Leave it out.")
    if not (deployment.running or options.delete_data):
        say(f"Only the storage of {outline.name} is left: {outline.store}. --delete-data removes it.")
        return
    kube = Kube(deployment.access) if deployment.access else None
    inside = _inspect(kube, deployment, options) if kube else None
    lost = _results(deployment, options) if options.delete_data else None
    say("\n".join(_summary(deployment, inside or ClusterContents([], [], []), lost)))
    if inside and not options.force:
        _refuse_if_busy(inside)
    if not confirm():
        raise TuneyardError("Nothing was removed.")
    # Only a running operator clears a finalizer, so jobs go before queues, and queues before operators.
    if kube and inside and not outline.owns_cluster:
        kube.remove(*inside.jobs)
        wait_until_gone(lambda: _workloads(kube, outline) + _runtimes(kube, inside.jobs))
    if deployment.running:
        deployment.destroy(outline.owns_cluster or inside is None)
    if options.delete_data:
        deployment.destroy_storage()
    kept = "and its stores are kept" if outline.team_stores else f"and {outline.store} is kept"
    say(f"{outline.name} is removed, {'with its data' if options.delete_data else kept}.")


def _inspect(kube: Kube, deployment: Deployment, options: Options) -> ClusterContents | None:
    outline = deployment.outline
    try:
        refuse_other_state(kube, outline.name, outline.namespace, deployment.state)
    except UnreachableError as error:
        if options.cluster_gone:
            return None
        raise InputError(
            f"{error}. Its jobs cannot be seen. If it is stopped or gone for good, add --cluster-gone."
        ) from None
    if not outline.owns_cluster:
        _refuse_to_strand_others(kube, outline)
    namespaces = [outline.namespace, *outline.other_namespaces]
    # Gateways come first, and so are removed first. One that outlived its engine would start another.
    endpoints = endpoints_in(kube, namespaces)
    jobs, running = {identity(gateway): gateway for gateway in endpoints.values()}, set(endpoints)
    for workload in _workloads(kube, outline):
        job = jobs[identity(job_of(workload))] = job_of(workload)
        if not (has_ended(workload) or (endpoints and endpoint_of(workload))):
            running.add(job["metadata"]["name"])
    for operator, namespace in product((OPERATORS["kuberay"], OPERATORS["trainer"]), namespaces):
        # In a namespace that was there before, a job outside the platform's queues may be anyone's.
        ours = outline.owns_namespace or namespace != outline.namespace or operator.chart in outline.releases
        for job in kube.list(*operator.serves, namespace) if ours else []:
            if identity(job) not in jobs and not _is_over(job):
                running.add(job["metadata"]["name"])
            jobs[identity(job)] = job
    # The platform's own claim is the built-in store's, whose files stay.
    places: list[str | None] = [None] if outline.owns_cluster else [*namespaces]
    claims = [
        identity(c) for place in places for c in kube.list("v1", "PersistentVolumeClaim", place, f"!{OWNER_LABEL}")
    ]
    takes_gpus = outline.owns_cluster or OPERATORS["gpu_operator"].chart in outline.releases
    pods = gpu_pods(kube) if takes_gpus else []
    others = [identity(pod) for pod in pods if _is_anothers(pod, outline)]
    queues = [queue["metadata"]["name"] for queue in owned(kube, "LocalQueue", outline.name)]
    return ClusterContents(list(jobs.values()), sorted(running), claims, others, queues)


def _refuse_if_busy(inside: ClusterContents) -> None:
    found = {"still running or queued": inside.running, "others' pods would lose their GPUs": inside.other_gpu_pods}
    if reasons := [f"{what}: {', '.join(names)}" for what, names in found.items() if names]:
        raise TuneyardError(
            f"{'; '.join(reasons)}. Nothing was removed. Wait or cancel, or pass --force: checkpoints are kept."
        )


def _is_anothers(pod: Manifest, outline: Outline) -> bool:
    """Returns whether a pod is neither one of the platform's jobs, nor one with which the GPU operator tests a node."""
    metadata = pod["metadata"]
    if metadata["namespace"] == outline.namespace:
        return not outline.owns_namespace and JOB_LABEL not in metadata.get("labels", {})
    is_operators = any(owner["kind"] == "ClusterPolicy" for owner in metadata.get("ownerReferences", []))
    return not (is_operators or metadata["namespace"] in outline.other_namespaces)


def _workloads(kube: Kube, outline: Outline) -> list[Manifest]:
    if not (outline.queues or outline.other_namespaces):
        return []
    # A queue that was deleted by hand still has its jobs.
    named = [reference(KUEUE, "LocalQueue", name, outline.namespace) for name in outline.queues]
    return workloads_in(kube, [*named, *owned(kube, "LocalQueue", outline.name)])


def _runtimes(kube: Kube, jobs: list[Manifest]) -> list[Manifest]:
    """Returns the TrainingRuntimes that `jobs` own. Each is deleted with its job, once Trainer drops its finalizer."""
    wanted = {place_of(job) for job in jobs if job["kind"] == "TrainJob"}
    return [
        runtime
        for namespace in dict(wanted)
        for runtime in kube.list(TRAINER, "TrainingRuntime", namespace)
        if any((namespace, owner["name"]) in wanted for owner in runtime["metadata"].get("ownerReferences", []))
    ]


def _is_over(job: Manifest) -> bool:
    return bool(ENDED & {job.get("status", {}).get("jobDeploymentStatus"), *conditions(job)})


def _refuse_to_strand_others(kube: Kube, outline: Outline) -> None:
    """Refuses to remove Kueue under others' queues. Its CRDs would go too, and hang on those queues' finalizers."""
    if OPERATORS["kueue"].chart in outline.releases:
        others = [identity(q) for q in kube.list(KUEUE, "ClusterQueue", selector=f"{OWNER_LABEL}!={outline.name}")]
        if others:
            raise InputError(f"removing Kueue would also remove {', '.join(others)}. Delete them first, if you may.")


def _results(deployment: Deployment, options: Options) -> list[str]:
    outline = deployment.outline
    try:
        results: list[str] = []
        for url in outline.store, *outline.team_stores:
            store = reach_store(url, outline.namespace, deployment.access, own=outline.owns_store)
            keys = [f"{kind}/{name}" for kind in (ADAPTERS, MODELS) for name in store.folders(kind)]
            keys = [key for key in keys if store.list(key)]  # SeaweedFS goes on listing a folder that was emptied
            results += keys if url == outline.store else map(store.url_of, keys)
        return results
    except TuneyardError as error:
        if options.force:
            return ["all of them: they cannot be listed"]
        raise InputError(f"{error} To delete the data without seeing what is lost, add --force.") from None


def _summary(deployment: Deployment, inside: ClusterContents, lost: list[str] | None) -> Iterator[str]:
    outline = deployment.outline
    goes, stays = [], []
    if deployment.running:
        goes += [*outline.goes, *(f"the operator {release}" for release in outline.releases)]
        queues = ", ".join(sorted({*outline.queues, *inside.queues}))
        goes += [f"the queues{f' ({queues})' if queues else ''}, the service accounts and the platform's record"]
        if not outline.owns_cluster:
            goes += [f"the namespace {name}, unless it holds a volume claim" for name in outline.other_namespaces]
        goes += [f"{name}, which is running or queued" for name in inside.running]
        goes += ["what the cluster still has of ended jobs"]
        goes += [f"the GPUs of {pod}" for pod in inside.other_gpu_pods]
    if outline.owns_cluster:
        goes += [f"{claim}, with its files" for claim in inside.claims]
    elif outline.owns_namespace and not inside.claims:
        goes += [f"the namespace {outline.namespace}, with all that is in it"]
    else:
        stays += [f"the namespace {outline.namespace}", *inside.claims]
    if lost is None:
        stays += [f"{url}, with its adapters and data" for url in (outline.store, *outline.team_stores)]
        stays += outline.stays
        if seaweed.serves(outline.store):
            stays += ["The cluster serves the store, so no command can read its results or usage until the next `up`."]
    else:
        goes += [*outline.stays, "the stores of all teams, former ones too, and all usage records"]
        goes += [f"{outline.store}, for good, with these results: {', '.join(lost) or 'none'}"]
    for title, lines in [("What goes:", goes), ("What stays:", stays or ["nothing"])]:
        yield title
        yield from (f"  {line}" for line in lines)
