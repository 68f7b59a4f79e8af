"""Creates, watches and removes RayJobs."""

import base64
import contextlib
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property

from queues import Card
from queues.ledger import QueueUse
from workloads import record
from workloads.cluster import layout, preflight, tunnel
from workloads.cluster.api import Api, NoClusterError, Object, RefusedError
from workloads.cluster.layout import Site
from workloads.cluster.pods import JOB_LABEL
from workloads.cluster.sight import Sight
from workloads.errors import InputError, UnavailableError
from workloads.job.placement import Placement
from workloads.launchers.rayjob.manifests import manifests, pod_sets, pod_specs
from workloads.launchers.rayjob.status import created, judge
from workloads.launchers.task import State, Task, TaskStatus

# A RayJob gives up its quota for certain only when it is deleted. A ConfigMap with this label then tells how it ended.
ENDED_LABEL = "tuneyard.io/ended"
POLL_SECONDS, REMOVAL_SECONDS = 2.0, 300.0


class RayJobLauncher:
    def __init__(self, api: Api, platform: record.Record | None = None, store_secret: str | None = None) -> None:
        self.api = api
        self._platform, self._store_secret = platform, store_secret
        self._offline = False

    @property
    def where(self) -> str:
        if self._platform:
            return f"platform {self._platform.name}, namespace {self.api.namespace}"
        try:
            return f"kube context {self.api.context}, namespace {self.api.namespace}"
        except NoClusterError:
            return f"a cluster, namespace {self.api.namespace}"

    @cached_property
    def site(self) -> Site:
        """The platform's own record comes before this machine's copy, which may be older than the last `pulumi up`."""
        published = self.api.visible("ConfigMap", fieldSelector=f"metadata.name={record.CONFIGMAP}")
        platform = record.Record.from_configmap(published[0]) if published else self._platform
        return Site(platform, self.api.visible("Node") or (), "security.openshift.io" in self.api.groups)

    def probe(self) -> str:
        patience, self.api.patience = self.api.patience, 0
        try:
            self.site  # noqa: B018
        except (NoClusterError, RefusedError, UnavailableError) as error:
            self.site, self._offline = Site(self._platform), True
            return str(error)
        finally:
            self.api.patience = patience
        return ""

    def card(self, placement: Placement) -> Card | None:
        return layout.card(placement, self.site)

    def most_workers(self, placement: Placement) -> int | None:
        pods = layout.lay_out(placement, self.site)
        if not pods.training.cards:
            return 1
        nodes = layout.matching_nodes(self.site, pods.training.node_selector)
        seen = sum(layout.allocatable(node, pods.training.accelerator.resource)[1] for node in nodes)
        quota = next((queue.quota for queue in self.queues() if queue.name == placement.queue), 0)
        # Nodes that are up say least: an autoscaler may bring more.
        return min(filter(None, [quota, pods.pool.total_gpus if pods.pool else 0]), default=seen) or None

    def store_access(self) -> Mapping[str, str]:
        if not self._store_secret:
            return {}
        try:
            secret = self.api.get("Secret", self._store_secret) or {}
        except RefusedError as error:
            if error.status != 403:
                raise
            return {}
        keys = {key: base64.b64decode(value).decode(errors="replace") for key, value in secret.get("data", {}).items()}
        return tunnel.reachable(keys, self.api)

    def manifests(self, task: Task) -> list[Object]:
        return manifests(task, self.site, time.time())

    def check(self, task: Task) -> list[str]:
        api, placement, objects = self.api, task.placement, self.manifests(task)
        if "ray.io" not in api.groups:
            raise InputError(f"the cluster of context {api.context} has no KubeRay. Install it, or run `pulumi up`.")
        pods, charged = layout.lay_out(placement, self.site), pod_sets(objects[-1])
        denied = list(preflight.permission_faults(api, [each["kind"] for each in objects]))
        too_large = [*preflight.node_faults(pods, self.site)]
        faults = [*denied, *preflight.reference_faults(api, placement), *too_large]
        faults += [*preflight.queue_faults(api, placement, charged)] or preflight.pool_faults(pods)
        faults += preflight.namespace_quota_faults(api, list(pod_specs(objects[-1])))
        faults += [] if denied else self._name_faults(task.name, objects[-2]["metadata"]["name"])
        faults = faults or self._server_faults(objects)
        if len(faults) > 1:
            raise InputError("\n  ".join([f"the job cannot run on {self.where}, for {len(faults)} reasons", *faults]))
        if faults:
            raise InputError(faults[0])
        old = ["this KubeRay is older than 1.6, and keeps no start-up deadline"]
        return [
            *preflight.warnings(api, placement, pods, self.site),
            *(old if "preRunningDeadline" in str(api.warnings) else []),
        ]

    def start(self, task: Task) -> None:
        *parts, ray_job = self.manifests(task)
        if faults := self._name_faults(task.name, parts[-1]["metadata"]["name"]):
            raise InputError(faults[0])
        self.delete(task.name)
        for part in parts:
            self.api.delete(part["kind"], part["metadata"]["name"])
        # The RayJob comes first, so that its parts are born owned. No pod starts before the last of them, its code.
        made = self.api.create(ray_job)["metadata"]
        owner = {"apiVersion": ray_job["apiVersion"], "kind": "RayJob", "name": task.name, "uid": made["uid"]}
        try:
            for part in parts:
                part["metadata"]["ownerReferences"] = [owner]
                self.api.create(part | ({"stringData": dict(task.secrets)} if part["kind"] == "Secret" else {}))
        except BaseException:
            self.api.delete("RayJob", task.name)
            raise

    def status(self, name: str) -> TaskStatus | None:
        """A job that has failed for good but still holds its quota is ended here."""
        job = self.api.get("RayJob", name)
        if job is None or "deletionTimestamp" in job["metadata"]:
            note = self.api.get("ConfigMap", _note_name(name))
            if job is None or note:
                return _noted(note) if note else None
        status, doomed = self._judged(job)
        if doomed and JOB_LABEL in job["metadata"].get("labels", {}):
            with contextlib.suppress(RefusedError):  # someone who may only look
                self._end(status)
        return status

    def tasks(self) -> list[TaskStatus]:
        jobs = [self._judged(job)[0] for job in self.api.visible("RayJob", labelSelector=JOB_LABEL) or []]
        notes = map(_noted, self.api.visible("ConfigMap", labelSelector=ENDED_LABEL) or [])
        return sorted({each.name: each for each in [*jobs, *notes]}.values(), key=lambda each: each.created)

    def queues(self) -> list[QueueUse]:
        local = None if self._offline else self.api.visible("LocalQueue")
        return list(filter(None, map(preflight.read_ledger(self.api).use, local))) if local else []

    def logs(self, name: str, *, follow: bool) -> Iterator[str]:
        """Polls rather than streams: a silent stream cannot be told from one that was dropped."""
        pod, since, seen = None, "", set[str]()
        while True:
            try:
                job = self.api.get("RayJob", name)
                if job is None:
                    return
                over = not follow or self._judged(job)[0].state.final
                if (submitter := Sight(self.api, job).submitter) != pod:
                    pod, since, seen = submitter, "", set()
                text = self.api.log(pod, timestamps="true", **({"sinceTime": since} if since else {})) if pod else ""
            except UnavailableError:
                if not follow:
                    raise
                over, text = False, ""
            if lines := text.split("\n")[:-1]:
                yield from (line.partition(" ")[2] for line in lines if line not in seen)
                # The server takes whole seconds, so each answer repeats the end of the last.
                stamp = datetime.fromisoformat(lines[-1].partition(" ")[0]).replace(microsecond=0)
                since, seen = stamp.isoformat(), set(lines)
            if over:
                return
            time.sleep(POLL_SECONDS)

    def cancel(self, name: str) -> None:
        if (status := self.status(name)) and not status.state.final:
            self._end(TaskStatus(name, State.CANCELLED, "cancelled", status.created))

    def delete(self, name: str) -> None:
        """Returns once the pods are gone: KubeRay would take an earlier submitter for a new job's own."""
        self.api.delete("RayJob", name)
        self.api.delete("ConfigMap", _note_name(name))
        give_up = time.monotonic() + REMOVAL_SECONDS
        while self.api.get("RayJob", name):
            if time.monotonic() > give_up:
                raise UnavailableError(
                    f"RayJob {name} is not gone yet. Check that KubeRay, Kueue and its nodes are up."
                )
            time.sleep(0.5)

    def _judged(self, job: Object) -> tuple[TaskStatus, bool]:
        found = judge(job, Sight(self.api, job), datetime.now(UTC))
        began = job.get("status", {}).get("startTime")
        since = datetime.fromisoformat(began) if began else None
        status = TaskStatus(job["metadata"]["name"], found.state, found.verdict, created(job), found.stuck, since)
        return status, found.doomed

    def _end(self, status: TaskStatus) -> None:
        labels = {JOB_LABEL: status.name, ENDED_LABEL: status.state.value}
        metadata = {"name": _note_name(status.name), "labels": labels}
        data = {"version": "1", "verdict": status.verdict, "created": status.created.isoformat()}
        self.api.delete("ConfigMap", _note_name(status.name))
        self.api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        self.api.delete("RayJob", status.name)

    def _name_faults(self, name: str, configmap: str) -> list[str]:
        if (earlier := self.api.get("RayJob", name)) and not (state := self._judged(earlier)[0].state).final:
            return [f"{name} is still {state}. Follow it with `wait {name}`, `cancel {name}`, or choose another name"]
        if configmap == record.CONFIGMAP:
            return [f"ConfigMap {configmap} is the platform's record. Choose another CONFIGMAP_NAME"]
        holders = [
            job["metadata"]["name"]
            for job in self.api.visible("RayJob") or []
            if job["metadata"]["name"] != name
            and any(_mounts(pod, configmap) for _, pod in pod_specs(job))
            and not self._judged(job)[0].state.final
        ] or [
            f"pod {pod['metadata']['name']}"
            for pod in self.api.visible("Pod", labelSelector=f"!{JOB_LABEL}", fieldSelector="status.phase=Running")
            or []
            if _mounts(pod["spec"], configmap)
        ]
        fix = "Unset CONFIGMAP_NAME (configmap_name), and each job gets its own"
        return [f"ConfigMap {configmap} holds the code of {each}, which is still live. {fix}" for each in holders[:1]]

    def _server_faults(self, objects: list[Object]) -> list[str]:
        faults = []
        for each in objects:
            try:
                self.api.create(each, dry_run=True)
            except RefusedError as error:
                if error.status != 409:  # `start` replaces what an ended job left
                    faults.append(f"the cluster refuses the job's {each['kind']}: {error}")
        return faults


def _mounts(pod: Object, configmap: str) -> bool:
    return any(volume.get("configMap", {}).get("name") == configmap for volume in pod.get("volumes", []))


def _note_name(name: str) -> str:
    return f"{name}-ended"


def _noted(note: Object) -> TaskStatus:
    labels, data = note["metadata"]["labels"], note["data"]
    when = datetime.fromisoformat(data["created"])
    return TaskStatus(labels[JOB_LABEL], State(labels[ENDED_LABEL]), data["verdict"], when, since=created(note))
