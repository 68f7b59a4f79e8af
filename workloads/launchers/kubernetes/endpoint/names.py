"""The names, labels and ports by which an endpoint's parts find each other."""

ENDPOINT_LABEL = "tuneyard.io/endpoint"
"""On every object and pod of an endpoint. Its value is the endpoint's name."""
ROLE_LABEL = "tuneyard.io/role"
GATEWAY, ENGINE = "gateway", "engine"
GATEWAY_ACCOUNT = "tuneyard-gateway"
GATEWAY_PORT, ENGINE_PORT, SUPERVISOR_PORT = 8000, 8000, 8001
LONGEST_NAME = 38
"""Kubernetes would cut a longer name short in the name of the gateway's pod, which the admission policy reads."""
LEASE_SECONDS = 600
"""How long an engine outlives its gateway."""
DRAIN_SECONDS = 240
"""How long a gateway that is replaced goes on with its running requests. `cancel` and a node's drain wait longer."""


def gateway_name(endpoint: str) -> str:
    """Returns the name of an endpoint's Deployment and of its Service."""
    return f"{endpoint}-{GATEWAY}"


def selector(endpoint: str, role: str) -> str:
    """Returns the label selector for an endpoint's pods or Jobs that have `role`."""
    return f"{ENDPOINT_LABEL}={endpoint},{ROLE_LABEL}={role}"
