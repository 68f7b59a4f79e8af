"""The people whom a change takes out of a namespace, and what they keep afterwards."""

from collections.abc import Iterator

from infra.kube import Kube
from infra.plan import Manifest, Plan
from infra.plan.parts import OWNER_LABEL
from infra.plan.rights import RBAC, SUBMITTER


def bindings(plan: Plan) -> list[Manifest]:
    """Returns the RoleBindings of `plan` that say who may submit in each namespace."""
    return [each for stage in plan.stages for each in stage if _is_of_submitters(each)]


def leavers(kube: Kube, plan: Plan) -> dict[str, set[str]]:
    """Returns, by namespace, the people whom the cluster lists by name and `plan` does not.

    A namespace that gains a group has none, since nothing says who is in that group.
    """
    planned = {each["metadata"]["namespace"]: each for each in bindings(plan)}
    found: dict[str, set[str]] = {}
    for live in kube.list(f"{RBAC}/v1", "RoleBinding", selector=f"{OWNER_LABEL}={plan.platform.name}"):
        after = planned.get(namespace := live["metadata"]["namespace"], {})
        if _is_of_submitters(live) and _subjects(after, "Group") <= _subjects(live, "Group"):
            found[namespace] = _subjects(live, "User") - _subjects(after, "User")
    return {namespace: people for namespace, people in found.items() if people}


def kept_keys(kube: Kube, plan: Plan) -> Iterator[str]:
    """Yields a warning for each store of the user's own whose keys a leaver could read. `up` cannot replace those."""
    keyed = {each.namespace: each.store for each in plan.record.each if each.store_secret and not plan.site.owns_store}
    then = "run `up` with the new ones" if plan.platform.store_env else "in the namespace's Secret"
    fix = f"Replace them at the store, and then {then}"
    for namespace, people in leavers(kube, plan).items() if keyed else ():
        if store := keyed.get(namespace):
            yield f"{', '.join(sorted(people))} could read the keys to {store}, and those still work. {fix}"


def _is_of_submitters(manifest: Manifest) -> bool:
    return (manifest["kind"], manifest["metadata"]["name"]) == ("RoleBinding", SUBMITTER)


def _subjects(binding: Manifest, kind: str) -> set[str]:
    return {each["name"] for each in binding.get("subjects", []) if each["kind"] == kind}
