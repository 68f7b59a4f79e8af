"""What K3s needs beyond any cluster that is already there. Its hosts are the user's to install."""

from dataclasses import replace
from typing import Any

from infra.plan import Plan, k3s, seaweed
from infra.teardown import Outline
from infra.terraform.ground import CONTEXT, Ground, through_kubeconfig
from infra.terraform.stack import Code, Stack


def less_hosts(stack: Stack, plan: Plan) -> tuple[dict[str, Any], Outline]:
    """The settings to guard, and an outline in which neither the cluster nor the store's files can be removed."""
    context = stack.variable("context", "The K3s cluster's context in your kubeconfig.")
    outline = replace(Outline.of(plan), owns_cluster=False, owns_store=False, goes=[], stays=["K3s", *plan.site.stays])
    return plan.fixed | plan.site.fixed_storage | {CONTEXT: context}, outline


def build_k3s(stack: Stack, plan: Plan, after: list[str]) -> Ground:
    hosts: k3s.Hosts = plan.site.cluster
    if hosts.store_folder:
        stack.provider("random")
        # They are written to the Secret once, and to no state.
        for name, placeholder in [("access_key", seaweed.ACCESS_KEY), ("secret_key", seaweed.SECRET_KEY)]:
            password = stack.ephemeral("random_password", name, length=40, special=False)
            stack.late[placeholder] = Code(f"{password}.result")
    return through_kubeconfig(stack, after)


def node_configs(hosts: k3s.Hosts) -> dict[str, dict[str, Any]]:
    """Each host's config.yaml, as far as the file alone decides it."""
    first = hosts.nodes[0]
    server = k3s.Addresses(first.private_address or first.host, None, first.host)

    def config(node: k3s.Node) -> dict[str, Any]:
        outside = (node.private_address or node.host) if hosts.network.wireguard else None
        inside = {"node-ip": node.private_address} if node.private_address and not outside else {}
        own = k3s.Addresses(outside, None, "127.0.0.1" if node.host == k3s.LOCAL else node.host)
        return k3s.config(node.name, hosts.network, own, None if node is first else server) | inside

    return {node.name: config(node) for node in hosts.nodes}


def node_commands(hosts: k3s.Hosts) -> list[str]:
    """What gives each node its place in the plan. The platform file allows no word here that needs quoting."""
    return [
        f"kubectl {verb} node {node.name} --overwrite {' '.join(words)}"
        for node in hosts.nodes
        for verb, words in [("label", list(map("=".join, node.labels.items()))), ("taint", node.taints)]
        if words
    ]
