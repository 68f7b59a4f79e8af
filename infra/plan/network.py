"""The NetworkPolicies of a namespace that runs jobs. Each job brings one more, which opens its pods to each other."""

from infra.plan.parts import OWNER_LABEL, Manifest

METADATA_ADDRESSES = {"0.0.0.0/0": ["169.254.169.254/32", "168.63.129.16/32"], "::/0": ["fd00:ec2::254/128"]}
"""Where a cloud hands out a node's own credentials, by address family. The second is Azure's WireServer."""
API_SERVER_PORTS = (443, 6443)


def no_ingress(namespace: str) -> Manifest:
    """Returns the policy by which nothing reaches the pods of `namespace`, unless another policy allows it."""
    return _policy("tuneyard-no-ingress", namespace, {"podSelector": {}, "policyTypes": ["Ingress"]})


def no_metadata(namespace: str) -> Manifest:
    """Returns the policy by which the jobs in `namespace` may reach everything but their node's metadata service."""
    outside = [{"ipBlock": {"cidr": cidr, "except": closed}} for cidr, closed in METADATA_ADDRESSES.items()]
    spec = {
        # The admission policy keeps this label off the pods of jobs.
        "podSelector": {"matchExpressions": [{"key": OWNER_LABEL, "operator": "DoesNotExist"}]},
        "policyTypes": ["Egress"],
        "egress": [
            # In Cilium an ipBlock never matches a pod.
            {"to": [{"namespaceSelector": {}}, *outside]},
            # A resolver may be on the node, or at one of those addresses.
            {"ports": [{"protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")]},
            # A gateway needs the API server, which may be on a node. In Cilium an ipBlock never matches one.
            {"ports": [{"protocol": "TCP", "port": port} for port in API_SERVER_PORTS]},
        ],
    }
    return _policy("tuneyard-no-metadata", namespace, spec)


def _policy(name: str, namespace: str, spec: Manifest) -> Manifest:
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
