"""A plan for people to read: pools, quotas, and the cost of an hour."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

import queues
from infra.plan import Plan
from infra.plan.placeholders import fill, placeholders

_LIMITS = {"budget": "$/month", "max_hours": "Max hours", "max_priority": "Max priority", "borrow": "Borrow"}
"""The keys of a team that `plan` shows, with their headings."""


def overview(plan: Plan) -> dict[str, Any]:
    """Returns the summary of `plan` that `plan --json` prints. A cost is None if some VM size has no known price."""
    pools = {pool.name: pool for pool in plan.site.pools}
    workers = queues.pod_sizes(plan.site.pools).workers

    def cost(nodes: list[int]) -> float | None:
        lines = [(count, group.price) for count, group in zip(nodes, plan.site.machines, strict=True) if count]
        known = [count * price for count, price in lines if price is not None]
        return round(sum(known), 2) if len(known) == len(lines) else None

    def described(name: str) -> dict[str, Any]:
        if not (pool := pools.get(name)) or not pool.card:
            return {"gpus": 0, "gpu": None, "worker": None}
        gpu = f"{pool.card.name} {pool.card.memory_gib:g} GiB"
        if mib := pool.kind.slice_memory:
            gpu = f"{mib / 1024:.3g} GiB slice of {gpu}"
        return {"gpus": pool.gpus, "gpu": gpu, "worker": workers[name].quantities()}

    return {
        "name": plan.platform.name,
        "kind": plan.platform.cluster.kind,
        "store": fill(plan.site.store, dict.fromkeys(placeholders(plan.site.store), "ACCOUNT")),
        "pools": [
            {"name": m.name, "size": m.size, "min": m.min_nodes, "max": m.max_nodes, "spot": m.spot, "price": m.price}
            | described(m.name)
            for m in plan.site.machines
        ],
        "quotas": [
            {"queue": queue.name, "pool": pool, "gpus": quota.gpus, **quota.resources.quantities()}
            for queue in plan.queues
            for pool, quota in queue.quotas.items()
        ],
        "teams": [
            {
                "name": name,
                "namespace": plan.platform.team_namespaces.get(name, plan.platform.namespace),
                "members": None if team.members is None else len(team.members),
                **team.model_dump(include=set(_LIMITS)),
            }
            for name, team in plan.platform.teams.items()
        ],
        "charts": [{"name": chart.release, "version": chart.version} for chart in plan.charts],
        "datasets": [upload.folder for upload in plan.uploads],
        "cost_per_hour": {
            "idle": cost([group.min_nodes for group in plan.site.machines]),
            "full": cost([group.max_nodes for group in plan.site.machines]),
        },
        "notes": plan.site.notes,
    }


def render(plan: Plan) -> Iterator[RenderableType]:
    """Yields the tables and sentences that show `plan` on a terminal."""
    facts = overview(plan)
    yield Text(f"{facts['name']} ({facts['kind']}), with its store at {facts['store']}")
    yield _table(
        ["Pool", "Node", "GPUs per node", "Nodes", "$/h per node"],
        [
            [
                pool["name"],
                pool["size"] + (" (spot)" if pool["spot"] else ""),
                f"{pool['gpus']} x {pool['gpu']}" if pool["gpus"] else "",
                f"{pool['min']} to {pool['max']}" if pool["min"] < pool["max"] else pool["max"],
                "" if pool["price"] is None else f"{pool['price']:.2f}",
            ]
            for pool in facts["pools"]
        ],
    )
    quotas = [
        [queue.name, pool, quota.gpus, f"{quota.resources.millicpus / 1000:.1f}", quota.resources.memory_mib // 1024]
        for queue in plan.queues
        for pool, quota in queue.quotas.items()
    ]
    if quotas:
        yield _table(["Queue", "Pool", "GPUs", "CPUs", "GiB"], quotas)
    if any(team[key] is not None for team in facts["teams"] for key in ("members", *_LIMITS)):
        columns = {"name": "Team", "namespace": "Namespace", "members": "Members", **_LIMITS}
        yield _table(list(columns.values()), [[_cell(team[key]) for key in columns] for team in facts["teams"]])
    charts = [f"{chart['name']} {chart['version'] or '(local)'}" for chart in facts["charts"]]
    yield Text(f"Installs: {', '.join(charts) or 'no operator'}. Uploads: {', '.join(facts['datasets']) or 'nothing'}.")
    idle, full = map(facts["cost_per_hour"].get, ["idle", "full"])
    if any(pool["price"] for pool in facts["pools"]):
        spot = (
            " Spot nodes are counted at the on-demand price, which is their maximum. A pool's price changes that."
            if any(pool.spot and not pool.price for pool in plan.platform.pools)
            else ""
        )
        if full is None:
            unpriced = ", ".join(pool["name"] for pool in facts["pools"] if pool["price"] is None)
            known = "" if idle is None else f"An hour costs ${idle:,.2f} idle. "
            yield Text(f"{known}For the cost of an hour at full load, give a price to: {unpriced}.")
        else:
            yield Text(f"An hour costs ${idle:,.2f} idle, and ${full:,.2f} at full load.{spot}")
    yield from map(Text, facts["notes"])


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:,.10g}" if isinstance(value, float) else str(value)


def _table(headings: list[str], rows: list[list[Any]]) -> Table:
    table = Table(*headings, box=None, padding=(0, 1))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
