"""Reads and changes a host's Node object, through kubectl on the server."""

import json
from typing import Any

from infra.k3s.member import Member
from infra.k3s.shell import HostError
from infra.plan.policies import ADMISSION, Validation, requests
from queues import Taint

DRAIN_SECONDS = 300
_BAN_KINDS = "validatingadmissionpolicybinding,validatingadmissionpolicy"


def find(member: Member) -> dict[str, Any] | None:
    """Returns the Node of `member`, or None if it has not registered."""
    return json.loads(_kubectl(member, "get", "node", member.name, "--ignore-not-found", "-o", "json") or "null")


def is_ready(node: dict[str, Any] | None) -> bool:
    """Returns whether `node` exists and is Ready."""
    conditions = (node or {}).get("status", {}).get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def is_marked(member: Member, node: dict[str, Any]) -> bool:
    """Returns whether `node` has all the labels and taints of `member`."""
    return member.labels.items() <= node["metadata"]["labels"].items() and set(_wanted(member)) <= _taints(node)


def mark(member: Member, node: dict[str, Any], before: Member | None) -> None:
    """Sets a node's labels and taints. K3s's own settings for them apply only when a node first registers.

    Args:
        member: The host, with the labels and taints that it should have.
        node: Its Node.
        before: Its previous settings, whose other labels and taints are removed.
    """
    dropped = before.labels.keys() - member.labels.keys() if before else set()
    labels = [*(f"{key}={value}" for key, value in member.labels.items()), *(f"{key}-" for key in sorted(dropped))]
    _kubectl(member, "label", "node", member.name, "--overwrite", *labels)
    lifted = _taints(node) & set(_wanted(before)) - set(_wanted(member)) if before else set()
    for taints in ([f"{taint.key}:{taint.effect}-" for taint in lifted], [*map(str, _wanted(member))]):
        if taints:
            _kubectl(member, "taint", "node", member.name, "--overwrite", *taints)


def drain(member: Member) -> None:
    """Evicts the pods from the node of `member`. Their jobs resume from a checkpoint, so local data is discarded.

    Raises:
        HostError: If pods are left after `DRAIN_SECONDS`.
    """
    flags = ["--ignore-daemonsets", "--delete-emptydir-data", "--force", f"--timeout={DRAIN_SECONDS}s"]
    try:
        _kubectl(member, "drain", member.name, *flags)
    except HostError as error:
        fix = "It still runs K3s, and takes no new pods. End what is left on it, and run this again."
        raise HostError(member.name, f"it could not be drained ({error.cause})", fix) from None


def delete(member: Member) -> None:
    """Deletes the Node of `member`, and with it the password that would keep another host from using its name."""
    _kubectl(member, "delete", "node", member.name, "--ignore-not-found")


def ban(member: Member) -> None:
    """Has the API server refuse a Node named as `member`. A removed host that still runs K3s would register again."""
    name = _ban_name(member)
    created = {"resourceRules": requests(["CREATE"], ("", "nodes"))}
    refusal = Validation(f"object.metadata.name != '{member.name}'", "this host was removed from the platform file")
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": created, "validations": [refusal.manifest()]},
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    items = [{"apiVersion": ADMISSION, "kind": k, "metadata": {"name": name}, "spec": s} for k, s in specs.items()]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    _kubectl(member, "apply", "-f", "-", stdin=listed.encode())


def lift_ban(member: Member) -> None:
    """Undoes `ban` for `member`, if its name is banned."""
    if _kubectl(member, "get", _BAN_KINDS, _ban_name(member), "--ignore-not-found", "-o", "name"):
        _kubectl(member, "delete", _BAN_KINDS, _ban_name(member), "--ignore-not-found")


def _ban_name(member: Member) -> str:
    return f"tuneyard-removed-{member.name}"


def _kubectl(member: Member, *arguments: str, stdin: bytes = b"") -> str:
    return member.server.run('KUBECONFIG=/etc/rancher/k3s/k3s.yaml k3s kubectl "$@"', *arguments, stdin=stdin).strip()


def _wanted(member: Member) -> list[Taint]:
    return [Taint.parse(text) for text in member.taints]


def _taints(node: dict[str, Any]) -> set[Taint]:
    return {Taint(t["key"], t.get("value", ""), t["effect"]) for t in node.get("spec", {}).get("taints", [])}
