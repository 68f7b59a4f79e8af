"""Makes and rotates the built-in store's keys. They exist only in the cluster, and in no tool's state.

Each namespace has one key, in its Secret. The store's own Secret has them all, with who has been able to read each.
"""

import base64
import hashlib
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from infra.kube import POLL_INTERVAL, Kube, reference
from infra.plan import Manifest, Plan, seaweed
from infra.plan.parts import OWNER_LABEL
from infra.queued import endpoint_of, has_ended, has_stopped, job_of
from infra.store import FIRST_START
from queues.manifests import API_VERSION as KUEUE
from workloads.errors import InputError, UnavailableError
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL
from workloads.launchers.kubernetes.parts import OWNER
from workloads.launchers.kubernetes.pods import JOB_LABEL
from workloads.launchers.kubernetes.tunnel import trouble_with

KEY_ID, SECRET_KEY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
STATE_VERSION = 1

_STATE = "state.json"
_REVISION = "tuneyard/keys"
_UNKNOWN = "(whoever had the key before)"


class Wanted(BaseModel):
    """What a plan asks of the built-in store. It holds no key."""

    platform: str
    namespace: str
    """The shared namespace, where the store runs."""
    identities: list[seaweed.Identity]
    buckets: list[str]
    has_members: bool

    @classmethod
    def of(cls, plan: Plan) -> "Wanted":
        """Returns what `plan` asks."""
        platform = plan.platform
        made = {each["metadata"]["name"] for stage in plan.stages for each in stage if each["kind"] == "Namespace"}
        return cls(
            platform=platform.name,
            namespace=platform.namespace,
            identities=[each for each in seaweed.identities(platform) if each.namespace in made],
            buckets=seaweed.buckets(platform),
            has_members=bool(platform.team_namespaces),
        )


class Key(BaseModel):
    """One identity's key."""

    id: str
    secret: str
    people: list[str] = []
    """Everyone who has been able to read it."""


class State(BaseModel):
    """The keys that the store accepts."""

    version: int = STATE_VERSION
    admin: Key
    namespaces: dict[str, Key] = {}

    @classmethod
    def parse(cls, text: str) -> "State":
        """Returns the state that `text` stores. Raises InputError if a newer Tuneyard wrote it."""
        if json.loads(text)["version"] > STATE_VERSION:
            raise InputError("a newer Tuneyard made the built-in store's keys. Upgrade Tuneyard.")
        return cls.model_validate_json(text)


def apply_keys(kube: Kube, plan: Plan) -> None:
    """Does what `reconcile` does, for the built-in store of `plan`, in the cluster that `kube` reaches."""
    reconcile(kube, Wanted.of(plan))


def reconcile(kube: Kube, wanted: Wanted, first_secret: str = "") -> None:
    """Gives each namespace its key, replaces those that a removed person had, and waits until the store uses them.

    Args:
        kube: The cluster.
        wanted: The identities and the buckets.
        first_secret: The shared namespace's secret key, if neither its Secret nor the store has one yet.

    Raises:
        InputError: If a key cannot be replaced yet without harm, or without the removed person getting the new one.
            Everything else has then been done.
        UnavailableError: If the store does not come up.
    """
    state, obstacles = _next_state(kube, wanted, first_secret)
    own, *others = _secrets(wanted, state)
    _patch(kube, own)
    # The server reads its keys only as it starts, and a changed annotation starts it again. Jobs wait that out.
    template = {"metadata": {"annotations": {_REVISION: _revision(own)}}}
    _patch(kube, _server(wanted) | {"spec": {"template": template}})
    for secret in others:
        _patch(kube, secret)
    _await_server(kube, wanted, _revision(own))
    if obstacles:
        raise InputError(
            "someone was removed, and their key to the store still works, because replacing it has to wait for: "
            f"{'; '.join(obstacles)}. Let these end, or run `tuneyard cancel NAME --namespace NAMESPACE --force`. Then "
            "apply the platform again."
        )


def is_current(kube: Kube, wanted: Wanted) -> bool:
    """Returns whether `reconcile` would have nothing to do for `wanted`, in the cluster that `kube` reaches."""
    state, obstacles = _next_state(kube, wanted, "")
    manifests = _secrets(wanted, state)
    are_written = all(each["data"].items() <= (kube.get(each) or {}).get("data", {}).items() for each in manifests)
    template = (kube.get(_server(wanted)) or {}).get("spec", {}).get("template", {})
    return are_written and not obstacles and _annotations(template).get(_REVISION) == _revision(manifests[0])


def server_files(wanted: Wanted, state: State) -> dict[str, str]:
    """Returns the files that the server reads, by name: the keys in `state`, with the rights and buckets `wanted`."""

    def entry(name: str, key: Key, actions: list[str]) -> dict[str, Any]:
        return {"name": name, "credentials": [{"accessKey": key.id, "secretKey": key.secret}], "actions": actions}

    # With the prefix, no namespace can be taken for "anonymous", which means everyone.
    others = [
        entry(f"in-{each.namespace}", state.namespaces[each.namespace], each.actions) for each in wanted.identities
    ]
    config = {"identities": [entry("admin", state.admin, ["Admin"]), *others]}
    return {seaweed.CONFIG_FILE: json.dumps(config), seaweed.BUCKETS_FILE: "\n".join(wanted.buckets)}


def _next_state(kube: Kube, wanted: Wanted, first_secret: str) -> tuple[State, list[str]]:
    """Returns the keys as they should be, and what keeps any of them from being replaced."""
    stored = _read(kube, wanted.namespace, seaweed.KEYS).get(_STATE)
    before = State.parse(stored) if stored else State(admin=Key(id="ADMINISTRATOR", secret=_new_secret()))
    keys, obstacles = {}, []
    for identity in wanted.identities:
        namespace, live = identity.namespace, _read(kube, identity.namespace, seaweed.NAME)
        key = before.namespaces.get(namespace)
        # To delete a namespace's Secret is the way to ask for a new key, as when someone has left a group.
        is_revoked = key is not None and SECRET_KEY not in live
        # Pulumi or Terraform makes the shared namespace's Secret. No other namespace gets to choose its id.
        is_shared = namespace == wanted.namespace
        id_ = (live.get(KEY_ID, key and key.id) if is_shared else None) or _id_for(namespace)
        if key is None or key.id != id_:
            # Running jobs have the key that was there before the store kept track, so it stays if it can.
            secret = live.get(SECRET_KEY) or (first_secret if is_shared and not key else "")
            people = [_UNKNOWN] if secret and wanted.has_members else []
            key = Key(id=id_, secret=secret or _new_secret(), people=people)
        removed = set(key.people) - set(identity.people) | ({_UNKNOWN} if is_revoked else set())
        found = sorted(set(_obstacles(kube, identity, removed))) if removed else []
        secret = _new_secret() if removed and not found else key.secret
        keys[namespace] = Key(id=key.id, secret=secret, people=sorted({*identity.people, *(removed if found else ())}))
        obstacles += found
    return State(admin=before.admin, namespaces=keys), obstacles


def _obstacles(kube: Kube, identity: seaweed.Identity, removed: set[str]) -> Iterator[str]:
    """Yields what would hand the new key to one of the `removed`, and the pods that would never get it."""
    namespace = identity.namespace
    # Nothing says who was in a group, so it may have been anyone who is not listed by name.
    lost_a_group = any(name.startswith(seaweed.GROUP) for name in removed)

    def leaks(what: str, found: Manifest) -> Iterator[str]:
        owner = _annotations(found).get(OWNER)
        if owner in removed or (lost_a_group and owner and owner not in identity.people):
            yield f"{what}, which would get the new key for {owner}"

    for workload in kube.list(KUEUE, "Workload", namespace):
        for pods in () if has_ended(workload) or endpoint_of(workload) else workload["spec"]["podSets"]:
            yield from leaks(f"the job {namespace}/{job_of(workload)['metadata']['name']}", pods["template"])
    for deployment in kube.list("apps/v1", "Deployment", namespace):
        metadata = deployment["metadata"]
        name = metadata.get("labels", {}).get(ENDPOINT_LABEL, metadata["name"])
        yield from leaks(f"the endpoint {namespace}/{name}", deployment)
    for pod in kube.list("v1", "Pod", namespace):
        if has_stopped(pod):
            continue
        metadata, spec = pod["metadata"], pod["spec"]
        labels = metadata.get("labels", {})
        kind = "endpoint" if ENDPOINT_LABEL in labels else "job" if JOB_LABEL in labels else "pod"
        name = f"the {kind} {namespace}/{labels.get(JOB_LABEL, metadata['name'])}"
        sources = [each for container in spec["containers"] for each in container.get("envFrom", [])]
        has_variables = any(each.get("secretRef", {}).get("name") == seaweed.NAME for each in sources)
        has_files = any(each.get("secret", {}).get("secretName") == seaweed.NAME for each in spec.get("volumes", []))
        yield from leaks(name, pod)
        if has_variables and not has_files:
            yield f"{name}, which an earlier release started, and which would lose the store"


def _secrets(wanted: Wanted, state: State) -> list[Manifest]:
    """Returns the store's own Secret, which also has the administrator's variables, and then each namespace's."""

    def secret(namespace: str, name: str, key: Key, files: dict[str, str]) -> Manifest:
        texts = seaweed.environ(wanted.namespace) | {KEY_ID: key.id, SECRET_KEY: key.secret} | files
        metadata = {"name": name, "namespace": namespace, "labels": {OWNER_LABEL: wanted.platform}}
        data = {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}

    own = server_files(wanted, state) | {_STATE: state.model_dump_json()}
    others = [secret(namespace, seaweed.NAME, key, {}) for namespace, key in state.namespaces.items()]
    return [secret(wanted.namespace, seaweed.KEYS, state.admin, own), *others]


def _revision(own: Manifest) -> str:
    """Returns a digest of what the server reads from its Secret. A new member changes none of that."""
    return hashlib.sha256((own["data"][seaweed.CONFIG_FILE] + own["data"][seaweed.BUCKETS_FILE]).encode()).hexdigest()


def _await_server(kube: Kube, wanted: Wanted, revision: str) -> None:
    deadline = time.monotonic() + FIRST_START
    while True:
        pod = kube.get(reference("v1", "Pod", seaweed.POD, wanted.namespace))
        is_new = pod is not None and _annotations(pod).get(_REVISION) == revision
        if not (trouble := trouble_with(pod) or (None if is_new else "still has the old keys")):
            return
        if time.monotonic() > deadline:
            raise UnavailableError(f"the store's pod {seaweed.POD} {trouble}. See: tuneyard doctor")
        time.sleep(POLL_INTERVAL)


def _patch(kube: Kube, manifest: Manifest) -> None:
    """Sets the fields of `manifest` as a manager of its own, so that Pulumi's or Helm's next apply leaves them."""
    if not kube.access.api().send("PATCH", manifest, {"fieldManager": "tuneyard-keys", "force": "true"}):
        raise UnavailableError(f"the namespace {manifest['metadata']['namespace']} is missing. See: tuneyard doctor")


def _read(kube: Kube, namespace: str, name: str) -> dict[str, str]:
    secret = kube.get(reference("v1", "Secret", name, namespace)) or {}
    return {key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()}


def _server(wanted: Wanted) -> Manifest:
    return reference("apps/v1", "StatefulSet", seaweed.NAME, wanted.namespace)


def _annotations(found: Manifest) -> dict[str, str]:
    return dict(found.get("metadata", {}).get("annotations", {}))


def _id_for(namespace: str) -> str:
    return hashlib.sha256(namespace.encode()).hexdigest()[:20].upper()


def _new_secret() -> str:
    return secrets.token_hex(20)
