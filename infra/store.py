"""Opens a platform's store from this machine, through its cluster where the store is the built-in one."""

import base64
import os

from infra.kube import Access
from infra.plan import seaweed
from workloads.cluster import tunnel
from workloads.errors import UnavailableError
from workloads.storage.store import Store, open_store

FIRST_START = 900.0
"""The seconds that the built-in store may take to pull its image and come up."""


def reach_store(url: str, namespace: str, access: Access | None, patience: float = 0) -> Store:
    """`access` is None while the platform has no cluster. With `patience`, a new role or an outage is waited out,
    and the built-in store is awaited for that many seconds."""
    if url != seaweed.URL:
        return open_store(url, _as_the_deployer(), patient=patience > 0)
    if access is None:
        raise UnavailableError(f"{url} is served by the cluster, which is not up.")
    api = access.api(namespace)
    api.patience = min(api.patience, patience)
    if not (secret := api.get("Secret", seaweed.NAME)):
        raise UnavailableError(f"the Secret {seaweed.NAME}, with the store's keys, is missing. Run: make up")
    environ = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    return open_store(url, tunnel.reachable(environ, api, patience), patient=patience > 0)


def _as_the_deployer() -> dict[str, str]:
    """The role on the store goes to the service principal that Pulumi and Terraform find in ARM_ variables."""
    found = {f"AZURE_{key}": os.environ.get(f"ARM_{key}", "") for key in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")}
    return found if all(found.values()) else {}
