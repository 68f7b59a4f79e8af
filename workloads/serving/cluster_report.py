"""What a gateway on a cluster reports through the store."""

from collections.abc import Iterator
from datetime import datetime

from pydantic import Field

from workloads.artifacts.documents import Document, now
from workloads.artifacts.folders import ENDPOINTS
from workloads.serving.settings import GatewayStatus

REPORTS = ENDPOINTS
"""The store's folder of reports."""


class Report(Document):
    """A gateway's last status. `status` and `prune` read it, and so does the gateway after a restart."""

    revision: str
    status: GatewayStatus
    at: datetime = Field(default_factory=now)

    @staticmethod
    def key(name: str, endpoint_id: str) -> str:
        """Returns the place in the store of the report of the endpoint with this name and id."""
        return f"{REPORTS}/{name}-{endpoint_id}.json"

    def references(self) -> Iterator[str]:
        """Yields the name or URL of each result that answers, or that would after a restart."""
        for model in self.status.models:
            yield from filter(None, [model.name, model.result, model.last_checked])
