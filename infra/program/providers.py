"""Pulumi resources for what has no plugin here: guards, Kubernetes objects, Helm releases, datasets, the record.

Every stack's state names this module and its provider classes, and needs them to destroy what it holds. Never rename
either. Properties are JSON text, because Pulumi turns integers into floats and drops nulls.

Pulumi starts a process for these providers at every preview and update, so each imports its heavy modules on use.
"""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pulumi import Input, Output, Resource, ResourceOptions, dynamic

from infra import disruption, leavers
from infra.drift import Fingerprint, differences, fingerprint
from infra.kube import Access, Kube, UnreachableError, identity
from infra.ownership import StateId, refuse_other_state
from infra.plan import Chart, Manifest, Plan, load_plan
from infra.plan.parts import OWNER_LABEL
from infra.queued import refuse_if_in_use
from infra.stack import CLUSTER_GOES
from infra.store import FIRST_START, reach_store
from infra.teardown import REFUSAL_HINTS
from queues.manifests import API_VERSION as KUEUE
from workloads.config import record
from workloads.errors import InputError, TuneyardError
from workloads.storage.store import Store

Props = dict[str, Any]


def without_traceback(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the provider's `method`, changed so that Pulumi prints a `TuneyardError` without its traceback."""

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except TuneyardError as error:
            sys.tracebacklimit = 0
            raise error from None

    return call


class GuardProvider(dynamic.ResourceProvider):
    """Refuses destructive changes, and runs doctor's checks, during the preview. It creates nothing."""

    @without_traceback
    def check(self, olds: Props, news: Props) -> dynamic.CheckResult:
        """Returns the reasons to refuse a change from `olds`, which is empty on the first run, to `news`."""
        guarded, first = news["guards"], "fixed" not in olds
        reasons = [] if first else refusals(guarded, json.loads(olds["fixed"]), json.loads(news["fixed"]))
        reasons = reasons or _preflight_failures(load_plan(Path(news["file"])), guarded, first)
        return dynamic.CheckResult(news, [dynamic.CheckFailure("", reason) for reason in reasons])

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        """Reports a change if the fixed settings or the outline differ."""
        return dynamic.DiffResult(changes=any(olds[key] != news[key] for key in ("fixed", "outline")))

    def create(self, props: Props) -> dynamic.CreateResult:
        """Records the settings."""
        return dynamic.CreateResult(props["guards"], props)

    def update(self, _id: str, _olds: Props, news: Props) -> dynamic.UpdateResult:
        """Records the new settings."""
        return dynamic.UpdateResult(news)


def refusals(guarded: str, before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Returns why a change of fixed settings is refused, with the way forward. Empty if none was altered or dropped.

    Args:
        guarded: The part that the settings belong to: cluster or storage.
        before: The settings in the state.
        now: The settings in the file.
    """
    changed = {key: old for key, old in before.items() if now.get(key) != old}
    if not changed:
        return []
    if "subscription" in changed.keys() & now.keys():
        fix = f"Run: az account set --subscription {before['subscription']}"
    elif "name" in changed.keys() & now.keys():
        fix = f"A platform cannot be renamed. For a second one, first run: pulumi stack init {now['name']}"
    else:
        fix = REFUSAL_HINTS[guarded]
    told = (
        f'{key} was "{old}" and is now ' + (f'"{now[key]}"' if key in now else "not") for key, old in changed.items()
    )
    return [f"{'; '.join(told)}. {fix}"]


def _preflight_failures(plan: Plan, guarded: str, first: bool) -> list[str]:
    from infra import doctor

    findings = list(doctor.before_creating(plan)) if first and guarded == "cluster" else []
    if doctor.checks_azure(plan) and not any(finding.fix for finding in findings):
        from infra.doctor import aks

        if first:
            findings += aks.check_unbuilt(plan, guarded)
        elif guarded == "cluster":
            findings += aks.check_change(plan)
    return [str(finding) for finding in findings if finding.fix]


class GateProvider(dynamic.ResourceProvider):
    """Stands between the cluster and all that goes into it. It refuses another state's platform, and harm to jobs."""

    def check(self, olds: Props, news: Props) -> dynamic.CheckResult:
        """Gives the state an id if it has none, and returns any reason to refuse the update."""
        inputs = news | {"state": olds.get("state") or json.dumps(asdict(StateId.new()))}
        # In a preview the way into a cluster that is being changed may be unknown, and the last one still works.
        known = [props for props in (news, olds) if isinstance(props.get("access"), str)]
        try:
            if known:
                plan, kube = load_plan(Path(news["file"])), Kube(_access(known[0]))
                state = StateId(**json.loads(inputs["state"]))
                refuse_other_state(kube, plan.platform.name, plan.record.namespace, state)
                disruption.refuse_to_disrupt(kube, plan, _shapes(olds))
        except UnreachableError:  # this may be the very update that brings new credentials, or a new cluster
            pass
        except InputError as error:
            return dynamic.CheckResult(inputs, [dynamic.CheckFailure("", str(error))])
        return dynamic.CheckResult(inputs, [])

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        """Reports a change if the nodes, the queues, their submitters or the access to the cluster differ."""
        return dynamic.DiffResult(changes=any(olds[key] != news[key] for key in ("shapes", "queues", "access")))

    def create(self, props: Props) -> dynamic.CreateResult:
        """Records the settings. A platform that is older than its gate may have jobs, as on an update."""
        return dynamic.CreateResult("gate", self.update("gate", {}, props).outs)

    @without_traceback
    def update(self, _id: str, olds: Props, news: Props) -> dynamic.UpdateResult:
        """Ends the jobs that a forced change leaves no place for, and records the new settings."""
        kube, plan = Kube(_access(news), timeout=120), load_plan(Path(news["file"]))
        disruption.end_if_forced(kube, plan, _shapes(olds))
        for warning in leavers.kept_keys(kube, plan):
            print(f"warning: {warning}.", file=sys.stderr)
        return dynamic.UpdateResult(news)


def _shapes(props: Props) -> dict[str, str]:
    return dict(json.loads(props.get("shapes", "{}")))


class _ReconcilingProvider(dynamic.ResourceProvider):
    """Keeps something equal to its `spec`. A refresh records any drift, and the next update repairs it."""

    def apply(self, spec: Any, props: Props, first: bool) -> Fingerprint:
        """Creates or updates the thing, and returns its fingerprint.

        Args:
            spec: What it should be.
            props: All of the resource's properties.
            first: Whether the state does not hold it yet.
        """
        raise NotImplementedError

    def observe(self, spec: Any, props: Props) -> Fingerprint:
        """Returns the current fingerprint of the thing that `spec` and `props` describe."""
        raise NotImplementedError

    def remove(self, spec: Any, props: Props) -> None:
        """Removes the thing that `spec` and `props` describe."""
        raise NotImplementedError

    def diff(self, _id: str, olds: Props, news: Props) -> dynamic.DiffResult:
        """Reports a change if there is drift, or the spec or the access to the cluster differs."""
        return dynamic.DiffResult(changes=bool(olds["drift"]) or any(olds[k] != news[k] for k in ("spec", "access")))

    def create(self, props: Props) -> dynamic.CreateResult:
        """Applies the spec for the first time."""
        return dynamic.CreateResult("applied", self._applied(props, True))

    def update(self, _id: str, _olds: Props, news: Props) -> dynamic.UpdateResult:
        """Applies the spec again."""
        return dynamic.UpdateResult(self._applied(news, False))

    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        """Records how the live thing differs from what was applied."""
        if os.environ.get(CLUSTER_GOES):
            return dynamic.ReadResult(id_, props)
        try:
            drift = differences(json.loads(props["applied"]), self.observe(json.loads(props["spec"]), props))
        except TuneyardError as error:
            # Failing would block the very update that brings new credentials, or a new cluster.
            drift = f"cannot be read: {error}"
        return dynamic.ReadResult(id_, props | {"drift": drift})

    @without_traceback
    def delete(self, _id: str, props: Props) -> None:
        """Removes the thing."""
        self.remove(json.loads(props["spec"]), props)

    @without_traceback
    def _applied(self, props: Props, first: bool) -> Props:
        return props | {"applied": json.dumps(self.apply(json.loads(props["spec"]), props, first)), "drift": ""}


class _InCluster(_ReconcilingProvider):
    @without_traceback
    def delete(self, id_: str, props: Props) -> None:
        """Removes the thing, unless the whole cluster is being removed."""
        try:
            if not os.environ.get(CLUSTER_GOES):
                super().delete(id_, props)
        except UnreachableError as error:
            if not _access(props).owned:
                raise InputError(f"{error}. If it is gone for good, run: tuneyard teardown --cluster-gone") from None


class ObjectProvider(_InCluster):
    """Manages one Kubernetes object."""

    def apply(self, spec: Manifest, props: Props, first: bool) -> Fingerprint:
        """Applies the manifest, and refuses to take over an object that someone else created."""
        kube = Kube(_access(props), timeout=120)  # a new cluster's name can take a while to resolve
        if first and (live := kube.get(spec)) and _owner(live) != _owner(spec):
            fix = "For the jobs' namespace, set cluster.namespace_exists; for an add-on's, choose another."
            raise InputError(
                f"{identity(spec)} exists and is not this platform's, and teardown would remove it. "
                + (fix if spec["kind"] == "Namespace" else "Tuneyard takes over nothing: see tuneyard doctor.")
            )
        return fingerprint(spec, kube.apply(spec))

    def observe(self, spec: Manifest, props: Props) -> Fingerprint:
        """Returns the live object's fingerprint."""
        return fingerprint(spec, Kube(_access(props), timeout=1).get(spec))

    def remove(self, spec: Manifest, props: Props) -> None:
        """Deletes the object if it is the platform's. Keeps a namespace with claims, and refuses a queue with jobs."""
        kube = Kube(_access(props))
        # A claim may hold someone's work, and would go with its namespace.
        if spec["kind"] == "Namespace" and any(kube.list("v1", "PersistentVolumeClaim", spec["metadata"]["name"])):
            return
        if spec["kind"] == "LocalQueue":
            refuse_if_in_use(kube, [spec])
        if (live := kube.get(spec)) and _owner(live) == _owner(spec):
            kube.remove(spec)


class ReleaseProvider(_InCluster):
    """Manages one Helm release."""

    def apply(self, spec: Props, props: Props, first: bool) -> Fingerprint:
        """Installs or upgrades the release."""
        from infra import helm

        helm.install(Chart(**spec), _access(props), first=first)
        return self.observe(spec, props)

    def observe(self, spec: Props, props: Props) -> Fingerprint:
        """Returns the fingerprint of the release and its objects."""
        from infra import helm

        return helm.observe(Chart(**spec), _access(props))

    def remove(self, spec: Props, props: Props) -> None:
        """Uninstalls the release."""
        from infra import helm

        helm.uninstall(Chart(**spec), _access(props))


class DatasetProvider(_ReconcilingProvider):
    """Manages one dataset in the store."""

    def apply(self, spec: Props, props: Props, first: bool) -> Fingerprint:
        """Uploads the files that have changed."""
        from infra import datasets

        files = {name: Path(path) for name, path in json.loads(props["paths"]).items()}
        datasets.upload(_store(spec, props, FIRST_START), spec["folder"], files)
        return spec["hashes"]

    def observe(self, spec: Props, props: Props) -> Fingerprint:
        """Returns the hashes of the files that are in the store."""
        from infra import datasets

        return datasets.uploaded(_store(spec, props), spec["folder"])

    def remove(self, spec: Props, props: Props) -> None:
        """Does nothing: a dataset is deleted only with the whole store."""


class LocalRecordProvider(_ReconcilingProvider):
    """Manages the platform's record and kubeconfig in the current folder."""

    def apply(self, spec: Props, props: Props, first: bool) -> Fingerprint:
        """Saves the record and the kubeconfig."""
        record.save(record.Record(**spec), kubeconfig=_access(props).kubeconfig)
        return self.observe(spec, props)

    def observe(self, spec: Props, props: Props) -> Fingerprint:
        """Returns a fingerprint that is empty unless both files are up to date."""
        path = record.kubeconfig_in()
        same = record.load() == record.Record(**spec) and (path and path.read_text()) == _access(props).kubeconfig
        return {f"the record in {record.FOLDER}": "current"} if same else {}

    def remove(self, spec: Props, props: Props) -> None:
        """Removes the record, unless it is now another platform's."""
        if (saved := record.load()) and saved.name == spec["name"]:
            record.forget()


def _access(props: Props) -> Access:
    return Access.from_json(props["access"])


def _store(spec: Props, props: Props, timeout: float = 0) -> Store:
    return reach_store(spec["store"], spec["namespace"], _access(props), timeout, own=spec["own"])


def _owner(manifest: Manifest) -> str | None:
    return manifest["metadata"].get("labels", {}).get(OWNER_LABEL)


class Guard(dynamic.Resource, module="tuneyard", name="Guard"):
    """The guard of the cluster or of the storage.

    Args:
        name: Which of the two it guards.
        props: The fixed settings, the outline and the platform file.
        options: Pulumi's options, with the protection of the storage.
    """

    def __init__(self, name: str, props: Props, options: ResourceOptions) -> None:
        super().__init__(GuardProvider(), name, props, options)


class Gate(dynamic.Resource, module="tuneyard", name="Gate"):
    """The gate of a platform's cluster.

    Args:
        plan: The plan.
        access: How to reach the cluster, as a secret.
        after: The cluster's own resources.
    """

    state: Output[str]
    """The state's `StateId`, as JSON."""

    def __init__(self, plan: Plan, access: Input[str], after: list[Resource]) -> None:
        queues = [each for stage in plan.stages for each in stage if each["apiVersion"] == KUEUE]
        props = {
            "access": access,
            "file": str(plan.file),
            "shapes": json.dumps(disruption.node_shapes(plan)),
            "queues": hashlib.sha256(json.dumps([*queues, *leavers.bindings(plan)]).encode()).hexdigest(),
            "state": None,
        }
        options = ResourceOptions(depends_on=after, additional_secret_outputs=["access"])
        super().__init__(GateProvider(), "gate", props, options)

    def mark(self, plan: Plan, access: Input[str], after: list[Resource]) -> Resource:
        """Declares and returns the ConfigMap that marks the platform as this state's. The arguments are as above."""
        spec = self.state.apply(lambda state: json.dumps(StateId(**json.loads(state)).configmap(plan)))
        return StateMark("state", {"spec": spec, "access": access}, after)


class _ReconciledResource(dynamic.Resource):
    provider_class: type[_ReconcilingProvider]

    def __init__(self, name: str, props: dict[str, Input[str]], after: list[Resource], secret: bool = False) -> None:
        # An output is plain text unless it is named here, even when it repeats a secret input.
        secrets = ["access", "spec", "applied"] if secret else ["access"]
        options = ResourceOptions(depends_on=after, additional_secret_outputs=secrets)
        super().__init__(self.provider_class(), name, props, options)


class Object(_ReconciledResource, module="tuneyard", name="Object"):
    """A Kubernetes object."""

    provider_class = ObjectProvider


class StateMark(_ReconciledResource, module="tuneyard", name="StateMark"):
    """The ConfigMap that names the platform's state."""

    provider_class = ObjectProvider


class Release(_ReconciledResource, module="tuneyard", name="Release"):
    """A Helm release."""

    provider_class = ReleaseProvider


class Dataset(_ReconciledResource, module="tuneyard", name="Dataset"):
    """A dataset in the store."""

    provider_class = DatasetProvider


class LocalRecord(_ReconciledResource, module="tuneyard", name="LocalRecord"):
    """The platform's record in the current folder."""

    provider_class = LocalRecordProvider
