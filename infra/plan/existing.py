"""A platform on a cluster that is already there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import queues
from infra.plan import stores
from infra.plan.faults import STORE_KEYS, Fault
from infra.plan.parts import BASELINE, OPENSHIFT_LABELS, SERVICE_ACCOUNT, Machines, Site
from infra.plan.shapes import queue_pool
from infra.spec import Existing, Platform
from workloads.launchers.kubernetes.endpoint.names import GATEWAY_ACCOUNT


def plan_existing(platform: Platform, cluster: Existing) -> Site:
    """Returns the pools, store and faults of `platform`, whose cluster settings are `cluster`."""
    shaped = [(pool, pool.shape) for pool in platform.pools if pool.shape]
    on_openshift_by_helm = cluster.openshift and platform.addons.gpu_operator.state == "install"
    teams = stores.named_team_stores(platform)
    usage = stores.named_usage_store(platform)
    annotations = {"azure.workload.identity/client-id": cluster.client_id} if cluster.client_id else {}
    notes = stores.named_notes(platform)
    if platform.store_needs_identity:
        accounts = [f"{platform.namespace}:{account}" for account in (SERVICE_ACCOUNT, GATEWAY_ACCOUNT)]
        accounts.append(f"{stores.controller_namespace(platform)}:{stores.CONTROLLER_ACCOUNT}")
        subjects = ", ".join(f"system:serviceaccount:{account}" for account in accounts)
        notes.append(
            "For jobs, endpoints and usage, the identity cluster.client_id needs a federated credential for each of "
            f"{subjects}."
        )
    if on_openshift_by_helm:
        notes.append(
            "NVIDIA supports its operator on OpenShift only from OperatorHub. Prefer that, and mark it installed."
        )
    return Site(
        cluster=cluster,
        pools=[queue_pool(pool, shape, queues.host_allocatable(shape.cpus, shape.memory)) for pool, shape in shaped],
        machines=[
            Machines(
                pool.name, f"{shape.cpus} CPUs, {shape.memory:g} GiB", pool.min, pool.max, pool.node_price, pool.spot
            )
            for pool, shape in shaped
        ],
        store=platform.store or "",
        team_stores=teams,
        usage=replace(usage, account_annotations=annotations) if platform.store_needs_identity else usage,
        manifests=stores.named_secrets(platform, teams, usage),
        owns_store=False,
        owns_cluster=False,
        context=cluster.context,
        namespace_labels=_namespace_labels(platform, cluster),
        account_annotations=annotations,
        gpu_values=_gpu_values(cluster),
        fixed_cluster={"name": platform.name, "cluster.context": cluster.context},
        stays=[f"the cluster {cluster.context}, with all that the platform did not put there"],
        notes=notes,
        faults=[*_faults(platform, cluster), *(stores.store_faults(platform) if platform.store else ())],
    )


def _namespace_labels(platform: Platform, cluster: Existing) -> dict[str, str] | None:
    # A claim lives in the namespace, so a namespace that teardown removed would take the adapters with it.
    if cluster.namespace_exists or platform.store_is_volume:
        return None
    return OPENSHIFT_LABELS if cluster.openshift else BASELINE


def _gpu_values(cluster: Existing) -> dict[str, Any]:
    values: dict[str, Any] = {"driver": {"enabled": False}} if cluster.host_driver else {}
    if cluster.openshift:
        values |= {"platform": {"openshift": True}, "operator": {"use_ocp_driver_toolkit": True}}
    return values


def _faults(platform: Platform, cluster: Existing) -> Iterator[Fault]:
    for index, pool in enumerate(platform.pools):
        if not pool.shape:
            yield Fault(
                f'pool "{pool.name}" needs the shape of one node, '
                "such as shape: {cpus: 96, memory: 900, gpus: 8, gpu: A100, gpu_memory: 80}",
                f"pools.{index}.shape",
            )
        for key in sorted({"size", "disk"} & pool.model_fields_set):
            yield Fault(f'pool "{pool.name}": {key} is only for a cluster that the platform builds on AKS; remove it')
    if not platform.store:
        yield Fault("an existing cluster needs a store, such as store: s3://BUCKET/ or pvc://CLAIM/", "store")
    elif platform.store_needs_identity and not cluster.client_id:
        message = "store: jobs need credentials; add cluster.client_id, or store_env: [AZURE_STORAGE_CONNECTION_STRING]"
        yield Fault(message, "cluster.client_id", *STORE_KEYS)
