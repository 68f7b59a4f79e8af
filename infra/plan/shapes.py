"""From a pool as the file states it to the pool that quotas are derived from."""

import re
from collections.abc import Mapping, Sequence

import queues
from infra.spec import Pool, Shape

# Cards from before Ampere. Some accept bf16, but only by emulating it.
_WITHOUT_BF16 = re.compile(r"(?<![a-z0-9])(T4|[VP]100|P40?|K80|M60)S?(?![a-z0-9])|GTX|RTX.?20[678]0|Titan", re.I)


def queue_pool(
    pool: Pool,
    shape: Shape,
    allocatable: queues.Resources,
    labels: Mapping[str, str] | None = None,
    taints: Sequence[queues.Taint] = (),
) -> queues.Pool:
    """`labels` select the nodes, in place of the file's. `taints` are those that the platform adds."""
    # A node can have only one taint of a key and an effect, and the file's wins.
    every_taint = [*taints, *map(queues.Taint.parse, pool.taints)]
    return queues.Pool(
        name=pool.name,
        allocatable=allocatable,
        max_nodes=pool.max,
        gpus=shape.gpus,
        labels=dict(pool.labels if labels is None else labels),
        taints=tuple({(taint.key, taint.effect): taint for taint in every_taint}.values()),
        spot=pool.spot,
        card=_card(shape),
    )


def _card(shape: Shape) -> queues.Card | None:
    if not (shape.gpus and shape.gpu and shape.gpu_memory):
        return None
    bf16 = not _WITHOUT_BF16.search(shape.gpu) if shape.bf16 is None else shape.bf16
    return queues.Card(shape.gpu, shape.gpu_memory, bf16)
