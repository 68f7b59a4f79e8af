"""Checks that need the cloud or the cluster. Each that fails says how to mend it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from infra.doctor.existing import check_existing
from infra.doctor.finding import Finding
from infra.doctor.health import check_health
from infra.doctor.k3s import check_k3s
from infra.doctor.tools import check_tools
from infra.kube import Access, Kube
from infra.plan import Plan
from infra.plan.parts import POOL_LABEL
from infra.terraform.deployment import last_applied
from workloads import record
from workloads.errors import TuneyardError

__all__ = ["Finding", "before_creating", "examine"]

Check = Callable[[Plan, Mapping[str, int] | None], Iterator[Finding]]
"""It is given the number of nodes in each pool, or None for a platform that is not up."""


def _check_aks(plan: Plan, running: Mapping[str, int] | None) -> Iterator[Finding]:
    from infra.doctor.aks import check_aks  # a second of imports that no other kind needs

    return check_aks(plan, running)


CHECKS: dict[str, Check] = {"aks": _check_aks, "existing": check_existing, "k3s": check_k3s}


def examine(plan: Plan) -> Iterator[Finding]:
    if not last_applied():  # Terraform needs neither Pulumi nor Helm
        yield from check_tools(plan)
    check, saved = CHECKS[plan.platform.cluster.kind], record.load()
    if saved is None or saved.name != plan.platform.name:
        yield from check(plan, None)
        yield Finding("platform", f"is not recorded in {record.FOLDER}/, so its parts were not checked")
        return
    kubeconfig = record.kubeconfig_in()
    kube = Kube(Access(kubeconfig.read_text() if kubeconfig else None, saved.context))
    running: Counter[str] = Counter()
    try:
        yield from check_health(plan, saved, kube)
        if plan.site.owns_cluster:
            running.update(node["metadata"]["labels"].get(POOL_LABEL) for node in kube.list("v1", "Node"))
    except TuneyardError as error:
        yield Finding("cluster", str(error), "If it was stopped, start it. If it was deleted, run: make up")
    yield from check(plan, running)


def before_creating(plan: Plan) -> Iterator[Finding]:
    """What `up` looks at before its first step."""
    if getattr(plan.platform.cluster, "check_quota", True):
        yield from CHECKS[plan.platform.cluster.kind](plan, None)
    yield from (finding for finding in check_tools(plan) if finding.subject != "pulumi")
