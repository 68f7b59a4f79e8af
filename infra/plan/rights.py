"""Who may do what: a Role in each namespace that runs jobs, for that namespace's users or members alone."""

from collections.abc import Iterable, Sequence

from infra.plan.parts import Manifest, Site
from infra.spec import Platform
from infra.spec.teams import User
from workloads.config.record import Record
from workloads.launchers.kubernetes.access import Rule, cluster_rules, namespace_rules, tunnel_rules

RBAC = "rbac.authorization.k8s.io"
SUBMITTER = "tuneyard-submitter"


def submitters(platform: Platform) -> dict[str, list[User]]:
    """Returns who may submit jobs in each namespace of `platform`."""
    members = {namespace: platform.teams[team].members or [] for team, namespace in platform.team_namespaces.items()}
    return {platform.namespace: platform.users, **members}


def manifests(platform: Platform, site: Site, records: Sequence[Record]) -> list[Manifest]:
    """Returns the roles and bindings of a platform's submitters.

    Args:
        platform: The platform file.
        site: What its kind of cluster decides.
        records: The record of each namespace that runs jobs.
    """
    # A binding stays when its last user goes. Pulumi deletes last, so they could else still read the store's new keys.
    if not (platform.users or platform.team_namespaces or site.store_pod):
        return []
    users = submitters(platform)
    members = [user for namespace in platform.team_namespaces.values() for user in users[namespace]]
    granted = [
        _granted(SUBMITTER, record.namespace, namespace_rules(record.store_secret), users[record.namespace])
        for record in records
    ]
    granted.append(_granted(f"tuneyard-{platform.name}-viewer", None, cluster_rules(), [*platform.users, *members]))
    if site.store_pod and platform.team_namespaces:
        granted.append(_granted("tuneyard-store-tunnel", platform.namespace, tunnel_rules(site.store_pod), members))
    return [manifest for pair in granted for manifest in pair]


def _granted(name: str, namespace: str | None, rules: list[Rule], users: Iterable[User]) -> list[Manifest]:
    """Returns a role and its binding to `users`. With no namespace they are cluster-wide."""
    # AKS knows a member of the tenant by name, and a guest, a group or a service principal by id.
    known = dict.fromkeys((user.group, each) for user in users for each in (user.name, user.id) if each)
    subjects = [{"apiGroup": RBAC, "kind": "Group" if group else "User", "name": each} for group, each in known]
    kind, metadata = ("Role", {"name": name, "namespace": namespace}) if namespace else ("ClusterRole", {"name": name})
    common = {"apiVersion": f"{RBAC}/v1", "metadata": metadata}
    role = {"apiGroup": RBAC, "kind": kind, "name": name}
    binding = {**common, "kind": f"{kind}Binding", "roleRef": role, "subjects": subjects}
    return [{**common, "kind": kind, "rules": rules}, binding]
