"""The objects of one RayJob. Pure."""

import base64
import json
import math
from collections.abc import Iterator

from queues.ledger import PodSet
from queues.verdicts import pod_set
from workloads.cluster import boot
from workloads.cluster.api import Object
from workloads.cluster.bundle import bundle, pip_arguments
from workloads.cluster.layout import Pods, Site, lay_out
from workloads.cluster.pods import BUNDLE, BUNDLE_KEY, JOB_LABEL, Templates
from workloads.cluster.preflight import NO_QUEUE
from workloads.launchers.task import Task

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
INSTALLS = "tuneyard.io/installs"
HIDDEN = "(hidden)"
DASHBOARD_PORT = 8265


def manifests(task: Task, site: Site, now: float) -> list[Object]:
    """The RayJob comes last. Secrets have no values yet."""
    placement = task.placement
    configmap, secret = placement.configmap_name or f"{task.name}-code", f"{task.name}-secrets"
    code = base64.b64encode(bundle(task.command, task.files, task.requirements, placement)).decode()
    secrets = [*([secret] if task.secrets else []), *filter(None, [placement.store_secret]), *placement.env_secrets]
    environment = {}
    if placement.max_hours and placement.queue == NO_QUEUE:
        # KubeRay's own deadline starts again with each retry, and without Kueue nothing else adds them up.
        environment[boot.DEADLINE] = str(int(now + placement.max_hours * 3600))
    templates = Templates(task.name, placement, site, configmap, secrets, environment)

    def named(api_version: str, kind: str, name: str, **body: object) -> Object:
        metadata = {"name": name, "namespace": placement.namespace, "labels": {JOB_LABEL: task.name}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    ray_job = named("ray.io/v1", "RayJob", task.name, spec=_spec(templates))
    ray_job["metadata"]["labels"] |= _kueue_labels(task)
    ray_job["metadata"]["annotations"] = {INSTALLS: json.dumps(bool(pip_arguments(task.requirements, placement)))}
    objects = []
    if placement.network_policy:
        objects.append(named("networking.k8s.io/v1", "NetworkPolicy", f"{task.name}-ray", spec=_policy(task, site)))
    if task.secrets:
        objects.append(named("v1", "Secret", secret, immutable=True, stringData=dict.fromkeys(task.secrets, HIDDEN)))
    # The AKS sample's own scripts apply over a ConfigMap of the name that the user chose.
    frozen = placement.configmap_name is None
    return [*objects, named("v1", "ConfigMap", configmap, immutable=frozen, binaryData={BUNDLE_KEY: code}), ray_job]


def pod_sets(ray_job: Object) -> list[PodSet]:
    """All that Kueue charges the job for."""
    return [pod_set(count, pod) for count, pod in pod_specs(ray_job)]


def pod_specs(ray_job: Object) -> Iterator[tuple[int, Object]]:
    """Each kind of pod, and how many there are of it."""
    cluster = ray_job["spec"].get("rayClusterSpec", {})
    groups = [cluster.get("headGroupSpec"), *cluster.get("workerGroupSpecs", [])]
    for group in filter(None, groups):
        yield group.get("replicas", 1), group["template"]["spec"]
    if submitter := ray_job["spec"].get("submitterPodTemplate"):
        yield 1, submitter["spec"]


def _spec(templates: Templates) -> Object:
    placement = templates.placement
    layout = lay_out(placement, templates.site)
    head = {
        "rayStartParams": _start_params(layout.head) | {"dashboard-host": "0.0.0.0", "disable-usage-stats": "true"},
        "template": templates.working(layout.head, "ray-head"),
    }
    workers = [
        {
            "groupName": name,
            **dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], pods.count),
            "rayStartParams": _start_params(pods),
            "template": templates.working(pods, "ray-worker"),
        }
        for name, pods in zip(["workers", "rest"], layout.workers, strict=False)
    ]
    spec = {
        "entrypoint": f"{boot.PYTHON} {BUNDLE} run",
        "runtimeEnvYAML": f"py_executable: {boot.PYTHON}\n",
        "suspend": placement.queue != NO_QUEUE,
        "backoffLimit": placement.retries,
        "preRunningDeadlineSeconds": math.ceil(placement.startup_minutes * 60),
        "shutdownAfterJobFinishes": True,
        # KubeRay keeps the pods through the TTL, after Kueue has handed their GPUs on.
        "ttlSecondsAfterFinished": 0,
        "submitterPodTemplate": templates.bare(layout.submitter, "ray-job-submitter"),
        "rayClusterSpec": {"rayVersion": placement.ray_version, "headGroupSpec": head, "workerGroupSpecs": workers},
    }
    if placement.max_hours and placement.queue == NO_QUEUE:
        spec["activeDeadlineSeconds"] = math.ceil(placement.max_hours * 3600)
    return spec


def _start_params(pods: Pods) -> dict[str, str]:
    """One of Ray's processors for each worker, so that each pod gets exactly the workers that it was sized for."""
    return {"num-cpus": str(pods.workers), "num-gpus": str(sum(pods.cards.values()))}


def _kueue_labels(task: Task) -> dict[str, str]:
    placement = task.placement
    if placement.queue == NO_QUEUE:
        return {}
    labels = {
        QUEUE_LABEL: placement.queue,
        "kueue.x-k8s.io/priority-class": placement.priority,
        "kueue.x-k8s.io/max-exec-time-seconds": placement.max_hours and math.ceil(placement.max_hours * 3600),
    }
    return {key: str(value) for key, value in labels.items() if value}


def _policy(task: Task, site: Site) -> Object:
    """Ray runs any code that reaches its ports."""
    home = site.record.operator_namespace if site.record else None
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}} if home else {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
    }
    return {
        "podSelector": {"matchLabels": {JOB_LABEL: task.name}},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": {"matchLabels": {JOB_LABEL: task.name}}}]},
            {"from": [operator], "ports": [{"protocol": "TCP", "port": DASHBOARD_PORT}]},
        ],
    }
