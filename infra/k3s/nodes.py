"""A host's Node object, by the server's own kubectl."""

import json
from typing import Any

from infra.k3s.member import Member
from infra.k3s.shell import HostError
from queues import Taint

DRAIN_SECONDS = 300


def find(member: Member) -> dict[str, Any] | None:
    return json.loads(_kubectl(member, "get", "node", member.name, "--ignore-not-found", "-o", "json") or "null")


def is_ready(node: dict[str, Any] | None) -> bool:
    conditions = (node or {}).get("status", {}).get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def is_marked(member: Member, node: dict[str, Any]) -> bool:
    return member.labels.items() <= node["metadata"]["labels"].items() and set(_wanted(member)) <= _taints(node)


def mark(member: Member, node: dict[str, Any], before: Member | None) -> None:
    """K3s's own settings for labels and taints act only when a node first registers."""
    dropped = before.labels.keys() - member.labels.keys() if before else set()
    labels = [*(f"{key}={value}" for key, value in member.labels.items()), *(f"{key}-" for key in sorted(dropped))]
    _kubectl(member, "label", "node", member.name, "--overwrite", *labels)
    lifted = _taints(node) & set(_wanted(before)) - set(_wanted(member)) if before else set()
    for taints in ([f"{taint.key}:{taint.effect}-" for taint in lifted], [*map(str, _wanted(member))]):
        if taints:
            _kubectl(member, "taint", "node", member.name, "--overwrite", *taints)


def drain(member: Member) -> None:
    """A job that loses a pod goes on from its checkpoint, so nothing that the pods keep on the node is needed."""
    flags = ["--ignore-daemonsets", "--delete-emptydir-data", "--force", f"--timeout={DRAIN_SECONDS}s"]
    try:
        _kubectl(member, "drain", member.name, *flags)
    except HostError as error:
        fix = "It still runs K3s, and takes no new pods. End what is left on it, and run this again."
        raise HostError(member.name, f"it could not be drained ({error.cause})", fix) from None


def delete(member: Member) -> None:
    """With it goes the password that K3s keeps for the name, which would turn away the next host to use it."""
    _kubectl(member, "delete", "node", member.name, "--ignore-not-found")


def _kubectl(member: Member, *arguments: str) -> str:
    return member.server.run('KUBECONFIG=/etc/rancher/k3s/k3s.yaml k3s kubectl "$@"', *arguments).strip()


def _wanted(member: Member) -> list[Taint]:
    return [Taint.parse(text) for text in member.taints]


def _taints(node: dict[str, Any]) -> set[Taint]:
    return {Taint(t["key"], t.get("value", ""), t["effect"]) for t in node.get("spec", {}).get("taints", [])}
