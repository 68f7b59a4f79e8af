"""What every stack stands on, and what each kind of cluster hands to the rest of the platform stack."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from infra.teardown import Outline
from infra.terraform.stack import Body, Code, Stack, document

GUARD, OUTLINE = "terraform_data.guard", "terraform_data.outline"
CONTEXT = "cluster.context"
"""Its key among the guard's settings."""
OUTLINE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Ground:
    ready: list[str]
    """The addresses of all that must exist before anything is put into the cluster or the store."""
    connection: Body
    """The settings by which the Kubernetes and Helm providers reach the cluster."""
    environment: Body
    """The same for a step."""


def guard(stack: Stack, fixed: Mapping[str, Any], outline: Outline, way_out: str) -> str:
    """Fails every plan that alters or drops a setting of the first apply, and keeps the outline for teardown."""
    stack.resource("terraform_data", "outline", input=document({"version": OUTLINE_VERSION, **asdict(outline)}))
    now = f'lookup({stack.local("fixed", dict(fixed))}, key, "unset")'
    changes = (
        f'[for key, was in self.output : "${{key}} was \\"${{was}}\\" and is now \\"${{{now}}}\\"." if {now} != was]'
    )
    return stack.resource(
        "terraform_data",
        "guard",
        input=Code("local.fixed"),
        depends_on=[OUTLINE],
        lifecycle={
            "ignore_changes": ["input"],
            "postcondition": {
                "condition": Code(f"length({changes}) == 0"),
                "error_message": Code(f'join(" ", concat({changes}, [{json.dumps(way_out)}]))'),
            },
        },
    )


def through_kubeconfig(stack: Stack, after: list[str]) -> Ground:
    """For a cluster that is already there."""
    # The providers do not read KUBECONFIG. The context is the one that the guard remembers, because the guard stops
    # no destroy, which must not follow an edited file to another cluster.
    paths = stack.variable("kubeconfig", "As in KUBECONFIG.", default=users_kubeconfig())
    context = Code(f'{GUARD}.output["{CONTEXT}"]')
    # Helm's provider takes a cluster that does not answer for one without releases, and forgets them.
    answers = stack.data("kubernetes_server_version", "cluster", depends_on=after)
    return Ground(
        ready=[*after, answers],
        connection={"config_paths": Code(f'compact(split("{os.pathsep}", {paths.source}))'), "config_context": context},
        environment={"KUBECONFIG": paths, "TUNEYARD_CONTEXT": context},
    )


def users_kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"
