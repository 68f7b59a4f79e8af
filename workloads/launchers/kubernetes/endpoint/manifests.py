"""The objects of an endpoint: its gateway with all that goes with it, and the Job of its engine. Pure."""

import base64
import copy
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from queues import Resources
from workloads.config.placement import NO_QUEUE
from workloads.launchers.kubernetes import boot, parts
from workloads.launchers.kubernetes.api import Object
from workloads.launchers.kubernetes.bundle import service_bundle
from workloads.launchers.kubernetes.endpoint import names, supervisor
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL, ENGINE, GATEWAY, ROLE_LABEL
from workloads.launchers.kubernetes.endpoint.summary import Summary, one_way
from workloads.launchers.kubernetes.pods import BUNDLE_KEY, JOB_LABEL, QUEUE_LABEL, Templates, boot_script, claims
from workloads.launchers.kubernetes.topology import Pods, Site, Topology, topology_of
from workloads.launchers.task import Task

GATEWAY_SIZE = Resources.of("250m", "2Gi")
FILES = f"{boot.ROOT}/files"
"""Where the engine's pod has the files that the gateway sends it."""
# The user that vLLM's image is prepared for, in the root group.
_ENGINE_USER = 2000
_PROBE_SECONDS = 2
# A Service goes on sending requests for a moment after its pod is told to stop.
_LINGER_SECONDS = 3


@dataclass(frozen=True)
class EndpointTask:
    """All that an endpoint's objects are made from."""

    task: Task
    """The gateway's. Its `submission` is the endpoint's id, and its `workers` are the engine's GPUs."""
    module: str
    """The module that the gateway runs."""
    engine_image: str
    engine_environment: Mapping[str, str]
    engine_volumes: Sequence[str]
    engine_key_variable: str
    engine_secrets: Mapping[str, str] = field(repr=False)
    """Variables for both pods, the engine's own key among them. The task's secrets are for the gateway alone."""

    @property
    def gateway_secret(self) -> str:
        """The name of the gateway's Secret, which changes when its values do."""
        return self._secret_name([GATEWAY, dict(self.task.secrets)])

    @property
    def engine_secret(self) -> str:
        """The name of the engine's Secret. A new key alone does not change it, so the running engine keeps its own."""
        return self._secret_name([ENGINE, {**self.engine_secrets, self.engine_key_variable: ""}])

    @property
    def secrets(self) -> dict[str, Mapping[str, str]]:
        """The values of both Secrets, by their names."""
        return {self.gateway_secret: self.task.secrets, self.engine_secret: self.engine_secrets}

    def _secret_name(self, content: object) -> str:
        return parts.secret_name(replace(self.task, secret_suffix=one_way(content, self.task.submission)), "Deployment")


def topology(task: Task, site: Site) -> Topology:
    """Returns an endpoint's pods: the gateway as `head`, and the engine, with all of its GPUs, as `training`."""
    found = topology_of(task.placement, site)
    return replace(found, head=replace(found.head, size=GATEWAY_SIZE))


def code_name(endpoint: str, revision: str) -> str:
    """Returns the name of the ConfigMap that holds one revision of a gateway's code and settings."""
    return f"{endpoint}-code-{revision}"


def gateway_objects(endpoint: EndpointTask, site: Site, summary: Summary) -> list[Object]:
    """Returns the objects that `serve` creates: first the Deployment, which owns the others, and last the code.

    Args:
        endpoint: The endpoint.
        site: What is known of the cluster.
        summary: What the Deployment records.

    Returns:
        The manifests, without the values of secrets.
    """
    task, name = endpoint.task, names.gateway_name(endpoint.task.name)
    code = code_name(task.name, summary.revision)
    selector = {ENDPOINT_LABEL: task.name, ROLE_LABEL: GATEWAY}
    # The old pod answers until the new one does, unless both would need a volume that only one node can mount.
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}
    spec = {
        "replicas": 1,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": selector},
        "strategy": {"type": "Recreate"} if claims(task.placement) else rolling,
        "template": _gateway_pod(endpoint, site, code),
    }
    deployment = _named(task, "apps/v1", "Deployment", name, spec=spec)
    deployment["metadata"].setdefault("annotations", {})[ENDPOINT_LABEL] = summary.model_dump_json()
    ports = [{"name": "http", "port": names.GATEWAY_PORT}]
    objects = [deployment, _named(task, "v1", "Service", name, spec={"selector": selector, "ports": ports})]
    if task.placement.network_policy:
        own = {"podSelector": {"matchLabels": {JOB_LABEL: task.name}}}
        closed = own | {"policyTypes": ["Ingress"], "ingress": [{"from": [copy.deepcopy(own)]}]}
        objects.append(_named(task, "networking.k8s.io/v1", "NetworkPolicy", f"{task.name}-endpoint", spec=closed))
    for secret, values in endpoint.secrets.items():
        hidden = dict.fromkeys(values, parts.HIDDEN)
        objects.append(_named(task, "v1", "Secret", secret, immutable=True, stringData=hidden))
    packed = service_bundle([endpoint.module], task.command, task.files, task.requirements, task.placement)
    content = {BUNDLE_KEY: base64.b64encode(packed).decode()}
    return [*objects, _named(task, "v1", "ConfigMap", code, immutable=True, binaryData=content)]


def engine_template(endpoint: EndpointTask, site: Site) -> Object:
    """Returns an engine's Job, as far as it is the same for every model. `engine_job` completes it."""
    task, placement = endpoint.task, endpoint.task.placement
    queued = placement.queue != NO_QUEUE
    pod = _engine_pod(endpoint, site, topology(task, site).training)
    # The gateway decides about another attempt, and moves the deadline on for as long as it lives.
    spec = {"suspend": queued, "backoffLimit": 0, "activeDeadlineSeconds": names.LEASE_SECONDS, "template": pod}
    job = _named(task, "batch/v1", "Job", f"{task.name}-{ENGINE}", spec=spec)
    of_kueue = {QUEUE_LABEL: placement.queue, parts.PRIORITY_LABEL: placement.priority} if queued else {}
    job["metadata"]["labels"] |= {ROLE_LABEL: ENGINE} | {key: value for key, value in of_kueue.items() if value}
    return job


def engine_job(template: Object, command: Sequence[str], awaited: str = ".") -> Object:
    """Returns an engine's Job. Two Jobs have one name exactly if they are the same.

    Args:
        template: What `engine_template` returned.
        command: The server's command line.
        awaited: A file under FILES, before whose arrival the server does not start.
    """
    job = copy.deepcopy(template)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container["args"] += [_unexpanded(word) for word in (awaited, *command)]
    job["metadata"]["name"] += f"-{hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:8]}"
    return job


def _gateway_pod(endpoint: EndpointTask, site: Site, code: str) -> Object:
    task, placement = endpoint.task, endpoint.task.placement
    # The pod names no owner, so that teammates who have the key may open a tunnel to it.
    templates = Templates(task.name, placement, site, code, [], {})
    pod = templates.with_task(topology(task, site).head, GATEWAY)
    secrets = [*filter(None, [placement.store_secret]), *placement.env_secrets, *endpoint.secrets]
    (container,) = pod["spec"]["containers"]
    container |= {
        "command": ["/bin/sh", "-c", boot_script("node")],
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        **_probes(names.GATEWAY_PORT, placement.startup_minutes),
        "readinessProbe": _health(names.GATEWAY_PORT, _PROBE_SECONDS) | {"failureThreshold": 10},
        "lifecycle": {"preStop": {"exec": {"command": ["/bin/sh", "-c", f"sleep {_LINGER_SECONDS}"]}}},
    }
    pod["spec"] |= {"serviceAccountName": names.GATEWAY_ACCOUNT, "automountServiceAccountToken": True}
    pod["spec"]["terminationGracePeriodSeconds"] = _LINGER_SECONDS + names.DRAIN_SECONDS + 10
    return _with_role(pod, task.name, GATEWAY)


def _engine_pod(endpoint: EndpointTask, site: Site, pods: Pods) -> Object:
    task = endpoint.task
    changes: Object = {"image": endpoint.engine_image, "store": None, "store_secret": None, "wheels": None}
    changes |= {"env": {**task.placement.env, **endpoint.engine_environment}, "volumes": list(endpoint.engine_volumes)}
    placement = task.placement.model_copy(update=changes)
    # vLLM's processes talk through shared memory, of which a container has only 64 MB.
    shared_memory = ("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    owner = {parts.OWNER: task.owner} if task.owner else {}
    pod = Templates(task.name, placement, site, "", [], {}, owner).with_task(pods, ENGINE, shared_memory)
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    # It runs none of Tuneyard's code but the supervisor, and has no identity in the cloud.
    code = {volume["name"] for volume in spec["volumes"] if "configMap" in volume}
    spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] not in code]
    container["volumeMounts"] = [mount for mount in container["volumeMounts"] if mount["name"] not in code]
    pod["metadata"]["labels"] = {JOB_LABEL: task.name}
    container |= {
        "command": ["python3", "-c", _unexpanded(Path(supervisor.__file__).read_text(encoding="utf-8"))],
        "args": [str(names.SUPERVISOR_PORT), FILES, endpoint.engine_key_variable],
        "workingDir": str(boot.ROOT),
        "envFrom": [{"secretRef": {"name": name}} for name in (*placement.env_secrets, endpoint.engine_secret)],
        **_probes(names.ENGINE_PORT, placement.startup_minutes),
    }
    spec["restartPolicy"] = "Never"
    if not site.openshift:
        spec["securityContext"] |= {"runAsUser": placement.run_as_user or _ENGINE_USER, "runAsGroup": 0}
    return _with_role(pod, task.name, ENGINE)


def _with_role(pod: Object, endpoint: str, role: str) -> Object:
    pod["metadata"]["labels"] |= {ENDPOINT_LABEL: endpoint, ROLE_LABEL: role}
    pod["spec"]["enableServiceLinks"] = False  # or a Service named vllm would set VLLM_PORT
    return pod


def _probes(port: int, startup_minutes: float) -> Object:
    """A server that is silent for two minutes is ended."""
    tries = math.ceil(startup_minutes * 60 / _PROBE_SECONDS) + 30
    return {
        "startupProbe": _health(port, _PROBE_SECONDS) | {"failureThreshold": tries},
        "livenessProbe": _health(port, 10) | {"failureThreshold": 12},
    }


def _health(port: int, seconds: int) -> Object:
    return {"httpGet": {"path": "/health", "port": port}, "periodSeconds": seconds, "timeoutSeconds": 10}


def _named(task: Task, api_version: str, kind: str, name: str, **body: object) -> Object:
    made = parts.named(task, api_version, kind, name, **body)
    made["metadata"]["labels"][ENDPOINT_LABEL] = task.name
    return made


def _unexpanded(word: str) -> str:
    """Kubernetes would expand $(NAME) in an argument, and so could put a secret there."""
    return word.replace("$", "$$")
