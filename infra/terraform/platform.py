"""A plan's stacks, in which each resource waits for those that it needs."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from infra import datasets
from infra.plan import Manifest, Plan, Upload, azure
from infra.plan.later import variable
from infra.teardown import KUEUE, Outline
from infra.terraform.aks import build_aks
from infra.terraform.ground import Ground, guard, through_kubeconfig
from infra.terraform.k3s import build_k3s, less_hosts
from infra.terraform.objects import objects, release
from infra.terraform.stack import Body, Code, Stack, document
from infra.terraform.storage import storage_stack

WAY_OUT = (
    "That cannot change in place: it would replace the cluster or its operators, and end every job. "
    "Change it back, or first run: python -m infra teardown"
)

BUILDERS: dict[str, Callable[[Stack, Plan, list[str]], Ground]] = {
    "aks": build_aks,
    "existing": lambda stack, _, after: through_kubeconfig(stack, after),
    "k3s": build_k3s,
}


def stacks(plan: Plan) -> list[Stack]:
    """In the order to apply them."""
    cluster = plan.site.cluster
    kept = (
        [storage_stack(plan, cluster, cluster.storage)] if isinstance(cluster, azure.Azure) and cluster.storage else []
    )
    return [*kept, _platform_stack(plan)]


def _platform_stack(plan: Plan) -> Stack:
    stack = Stack("platform")
    fixed, outline = less_hosts(stack, plan) if plan.platform.cluster.kind == "k3s" else (plan.fixed, Outline.of(plan))
    guarded, keys = guard(stack, fixed, outline, WAY_OUT), _store_keys(stack, plan)
    ground = BUILDERS[plan.platform.cluster.kind](stack, plan, ["terraform_data.check", "terraform_data.fetch"])
    stack.provider("kubernetes", **ground.connection)
    stack.provider("helm", kubernetes=ground.connection)
    python = stack.variable("python", "The Python that has Tuneyard.", default=sys.executable)

    def step(name: str, again_when: Any, after: list[str], environment: Body) -> str:
        """Runs a function of `infra.terraform.steps`, with no shell between."""
        file = {"TUNEYARD_FILE": str(plan.file), "TUNEYARD_FILE_SHA256": _sha256(plan.file.read_bytes())}
        run = {
            "interpreter": [python, "-m", "infra.terraform.steps"],
            "command": name,
            "working_dir": str(Path.cwd()),
            "environment": file | environment,
        }
        triggers = _sha256(document(again_when).encode())
        body = {"triggers_replace": triggers, "provisioner": [{"local-exec": run}], "depends_on": after}
        return stack.resource("terraform_data", name, **body)

    # Whatever can be wrong on this machine is found before the first resource is asked for.
    sources = [[asdict(upload), _contents(upload)] for upload in plan.uploads]
    before = {} if outline.owns_cluster else ground.environment
    step("check", "never", [guarded], {**before, **keys, "TUNEYARD_STACK": Code("abspath(path.root)")})
    step("fetch", sources, [guarded], keys)

    after = objects(stack, plan, plan.chart_namespaces, ground.ready)
    after = [release(stack, chart, after) for chart in plan.charts] or after
    queues = [stage for stage in plan.stages if _is_kueues(stage)]
    for stage in plan.stages:
        if stage in queues[:1]:
            after = [step("wait", [list(map(asdict, plan.charts)), queues], after, ground.environment)]
        after = objects(stack, plan, stage, after)
    if plan.uploads:
        store = {"TUNEYARD_STORE": plan.site.store}
        step("upload", [store, sources], after, ground.environment | keys | store)

    stack.output("store", plan.site.store, "Where datasets and adapters are.")
    stack.output("namespace", plan.record.namespace, "Where jobs run.")
    stack.output("queues", plan.record.queues, "What jobs are submitted to.")
    return stack


def _store_keys(stack: Stack, plan: Plan) -> dict[str, Code]:
    """Ephemeral variables, which Terraform writes to no plan and no state. A destroy needs none of them."""
    keys = {
        name: stack.variable(name, "Opens the store.", default="", sensitive=True, ephemeral=True)
        for name in plan.platform.store_env
    }
    stack.late |= {variable(name): code for name, code in keys.items()}
    return keys


def _is_kueues(stage: list[Manifest]) -> bool:
    return stage[0]["apiVersion"] == KUEUE


def _contents(upload: Upload) -> dict[str, str]:
    """The hashes of a dataset on this disk. One at a URL is known by that alone."""
    root = Path(upload.source)
    found = [] if "://" in upload.source else sorted([root, *root.rglob("*")])
    return datasets.hashes({str(path): path for path in found if path.is_file()})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
