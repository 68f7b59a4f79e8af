"""Finds, creates, changes and removes endpoints. The Deployment wins the name, and owns the rest."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from workloads.errors import InputError, Reason, UnavailableError
from workloads.launchers.kubernetes import pending
from workloads.launchers.kubernetes.api import Api, Object, RefusedError
from workloads.launchers.kubernetes.causes import Cause
from workloads.launchers.kubernetes.endpoint.engine import NORMAL_STARTUP, events_of, owned_by
from workloads.launchers.kubernetes.endpoint.manifests import code_name
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL, GATEWAY, ROLE_LABEL, gateway_name, selector
from workloads.launchers.kubernetes.endpoint.summary import Part
from workloads.launchers.kubernetes.lifecycle import COLLECTION_SECONDS, POLL_SECONDS, REMOVAL_SECONDS
from workloads.launchers.kubernetes.logs import Reader
from workloads.launchers.kubernetes.pending import PendingReason
from workloads.launchers.kubernetes.tunnel import trouble_with
from workloads.storage.retry import retrying

LOG_POLL_SECONDS = 2.0
_GATEWAY_STARTS = Cause.QUOTED(Reason.STARTING, message="starting its gateway")


class Endpoints:
    """The endpoints in the namespace of `api`. One that is being deleted no longer counts."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def all(self, name: str | None = None) -> list[Object]:
        """Returns each endpoint's Deployment, or only that of `name`. A user who may not list them gets none."""
        named = {"fieldSelector": f"metadata.name={gateway_name(name)}"} if name else {}
        found = self._api.visible("Deployment", labelSelector=ENDPOINT_LABEL, **named) or []
        return [each for each in found if "deletionTimestamp" not in each["metadata"]]

    def create(self, objects: Sequence[Object], secrets: Mapping[str, Mapping[str, str]]) -> Object:
        """Creates an endpoint, or nothing.

        Args:
            objects: Its Deployment, and then the other objects.
            secrets: The values for each Secret, by its name.

        Returns:
            The Deployment.

        Raises:
            InputError: With NAME_IN_USE or OBJECT_CONFLICT if something else has one of its names.
        """
        try:
            deployment = self._api.create(objects[0])
        except RefusedError as error:
            if error.status != 409:
                raise
            message = f"Deployment {_name(objects[0])} exists, or is still being removed. Try again, or give a --name."
            raise InputError(message, Reason.NAME_IN_USE) from None
        with contextlib.ExitStack() as undo:
            undo.callback(self._api.delete, "Deployment", _name(deployment), deployment["metadata"]["uid"])
            self._add_parts(deployment, objects[1:], secrets)
            undo.pop_all()
        return deployment

    def change(
        self,
        deployment: Object,
        objects: Sequence[Object],
        secrets: Mapping[str, Mapping[str, str]],
        unneeded: Sequence[Part],
    ) -> Object:
        """Replaces an endpoint's gateway, and returns the changed Deployment.

        Args:
            deployment: The endpoint as it was read.
            objects: As for `create`.
            secrets: As for `create`.
            unneeded: Parts that no gateway uses any more.

        Raises:
            InputError: With OBJECT_CONFLICT if someone has changed or removed the endpoint since it was read.
        """
        self._add_parts(deployment, objects[1:], secrets)
        summary = f"/metadata/annotations/{ENDPOINT_LABEL.replace('/', '~1')}"
        changes = {"/spec": objects[0]["spec"], summary: objects[0]["metadata"]["annotations"][ENDPOINT_LABEL]}
        try:
            changed = self._api.patch(deployment, changes, unless_changed=True)
        except RefusedError as error:
            if error.status not in (404, 422):
                raise
            message = f"the endpoint cannot be changed, or has just been changed by another command: {error}"
            raise InputError(message, Reason.OBJECT_CONFLICT) from None
        for kind, name in unneeded:
            self._api.delete(kind, name)
        return changed

    def remove(self, deployment: Object) -> None:
        """Deletes an endpoint, and waits until its pods are gone. Raises UnavailableError if they stay."""
        name, uid = name_of(deployment), deployment["metadata"]["uid"]
        self._api.delete("Deployment", _name(deployment), uid)
        deadline = time.monotonic() + REMOVAL_SECONDS
        while True:
            found = self._api.get("Deployment", _name(deployment))
            if (found["metadata"]["uid"] != uid) if found else not self._pods(name):
                return
            if time.monotonic() > deadline:
                raise UnavailableError(f"{name} is not gone yet. Check that its nodes are up.")
            time.sleep(POLL_SECONDS)

    def gateways(self, name: str, revision: str | None = None) -> list[Object]:
        """Returns the pods of an endpoint's gateway, newest first, or only those of one `revision`."""
        pods = self._api.visible("Pod", labelSelector=selector(name, GATEWAY)) or []
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
        return [pod for pod in pods if revision is None or code_name(name, revision) in _configmaps(pod)]

    def why_not_ready(self, deployment: Object, revision: str) -> PendingReason | None:
        """Returns why the gateway of `revision` does not answer, or None if it does."""
        pods = self.gateways(name_of(deployment), revision)
        if any(not trouble_with(pod) for pod in pods):
            return None
        pods = pods[:1]  # older ones were evicted
        for condition in deployment.get("status", {}).get("conditions", []) if not pods else ():
            if condition["type"] == "ReplicaFailure":
                return PendingReason(Cause.PODS_REFUSED(message=condition["message"]), terminal=True)
        events, code = events_of(self._api, pods), code_name(name_of(deployment), revision)
        # A new endpoint's pod is made a moment before its code, and the kubelet tries again by itself.
        missed = [event for event in events if f'"{code}" not found' in event["message"]]
        if missed and not self._api.lacks("ConfigMap", code):
            events = [event for event in events if event not in missed]
        if fault := pending.fault(pods, events, datetime.now(UTC)):
            restarts = sum(each["restartCount"] for each in pods[0]["status"].get("containerStatuses", []))
            return PendingReason(fault.finding, terminal=fault.terminal or restarts >= pending.MOST_RESTARTS)
        finding = pending.pending_reason(pods, events, None, False).finding
        return PendingReason(_GATEWAY_STARTS if finding.cause in NORMAL_STARTUP else finding)

    def logs(self, deployment: Object, *, follow: bool) -> Iterator[str]:
        """Yields the output of an endpoint's pods, each line after its pod's role. `follow` goes on until it ends."""
        name, reader = name_of(deployment), Reader(self._api)
        while True:
            try:
                for pod in sorted(self._pods(name), key=lambda pod: pod["metadata"]["creationTimestamp"]):
                    yield from reader.new_lines(pod, f"[{pod['metadata']['labels'][ROLE_LABEL]}] ")
                if not (follow and self.all(name)):
                    return
            except UnavailableError:
                if not follow:
                    raise
            time.sleep(LOG_POLL_SECONDS)

    def _pods(self, name: str) -> list[Object]:
        return self._api.visible("Pod", labelSelector=f"{ENDPOINT_LABEL}={name}") or []

    def _add_parts(self, deployment: Object, parts: Sequence[Object], secrets: Mapping[str, Mapping[str, str]]) -> None:
        def timeout(error: BaseException) -> float:  # an endpoint that had the name may have left the part behind
            return COLLECTION_SECONDS if getattr(error, "reason", None) is Reason.OBJECT_CONFLICT else 0

        for part in parts:
            values = {"stringData": dict(secrets[_name(part)])} if part["kind"] == "Secret" else {}
            retrying(functools.partial(self._add, owned_by(deployment, part) | values), timeout)

    def _add(self, part: Object) -> None:
        """Creates a part, unless an earlier revision has it too."""
        try:
            self._api.create(part)
        except RefusedError as error:
            if error.status != 409:
                raise
            if part["kind"] == "Secret":  # which cannot be read, but whose name stands for its endpoint and its values
                return
            found = self._api.get(part["kind"], _name(part)) or {"metadata": {}}
            if found["metadata"].get("ownerReferences") != part["metadata"]["ownerReferences"]:
                message = f"{part['kind']} {_name(part)} exists, and is not this endpoint's. Choose another --name."
                raise InputError(message, Reason.OBJECT_CONFLICT) from None


def name_of(deployment: Object) -> str:
    """Returns the name of the endpoint that a Deployment stands for."""
    return str(deployment["metadata"]["labels"][ENDPOINT_LABEL])


def _configmaps(pod: Object) -> list[str]:
    return [volume["configMap"]["name"] for volume in pod["spec"].get("volumes", []) if "configMap" in volume]


def _name(found: Object) -> str:
    return found["metadata"]["name"]
