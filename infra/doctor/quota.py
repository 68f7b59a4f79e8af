"""Whether a subscription may run a platform's VMs, judged from Azure's lists of sizes and of usage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from infra.doctor.finding import Finding
from infra.plan import vms
from infra.plan.azure import Azure, NodePool

REGIONAL, SPOT = "cores", "lowprioritycores"
REQUEST = "https://portal.azure.com/#view/Microsoft_Azure_Capacity/QuotaMenuBlade/~/myQuotas"


@dataclass(frozen=True)
class Size:
    name: str
    family: str
    cpus: int
    gpus: int
    allowed: bool


@dataclass(frozen=True)
class Usage:
    title: str
    used: int
    limit: int


def judge(
    azure: Azure, sizes: Sequence[Size], usages: Mapping[str, Usage], running: Mapping[str, int]
) -> Iterator[Finding]:
    """`usages` are by lower-case name. `running` counts each pool's nodes, which the usage already includes."""
    by_name = {size.name.lower(): size for size in sizes}
    needs: dict[str, dict[str, int]] = defaultdict(dict)
    for pool in [azure.system_pool, *azure.pools]:
        size = by_name.get(pool.size.lower())
        if size is None or not size.allowed:
            why = "is not offered" if size is None else "is not allowed for this subscription"
            yield Finding(f"pool {pool.name}", f"{pool.size} {why} in {azure.location}", _instead(pool, sizes, usages))
            continue
        yield Finding(f"pool {pool.name}", f"{pool.size} is offered in {azure.location}")
        # Spot cores count against one quota of their own; others against their family's and the region's.
        for quota in [SPOT] if pool.spot else [size.family.lower(), REGIONAL]:
            needs[quota][pool.name] = size.cpus * max(0, pool.max_nodes - running.get(pool.name, 0))
    for quota, pools in needs.items():
        usage = usages.get(quota, Usage(quota, 0, 0))
        need, free = sum(pools.values()), max(0, usage.limit - usage.used)
        text = f"{free} of {usage.limit} vCPUs are free, and at full load {', '.join(pools)} would take {need}"
        fix = f"Ask for {usage.used + need} in {azure.location} at {REQUEST}, or choose another size or a lower max."
        yield Finding(f"quota {usage.title}", text, fix if need > free else None)


def _instead(pool: NodePool, sizes: Sequence[Size], usages: Mapping[str, Usage]) -> str:
    def free(size: Size) -> int:
        usage = usages.get(size.family.lower(), Usage("", 0, 0))
        return usage.limit - usage.used

    alike = [
        size
        for size in sizes
        if size.allowed and vms.shape_of(size.name) and (size.gpus > 0 if pool.gpu else size.cpus == pool.cpus)
        if pool.gpu or not size.gpus
    ]
    best = sorted(alike, key=lambda size: (free(size) < size.cpus, abs(size.cpus - pool.cpus), size.name))[:3]
    key = {"system": "cluster.system_size", "heads": "cluster.head_size"}.get(pool.name, "its size")
    if not best:
        return "Choose another location, or ask Azure support for access to the size."
    return f"Set {key} to one that is allowed, such as {', '.join(size.name for size in best)}; or change location."
