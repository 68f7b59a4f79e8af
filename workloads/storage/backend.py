"""What a storage scheme provides."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import ObjectStore


@dataclass(frozen=True)
class Backend:
    connect: Callable[[], ObjectStore]
    """Opens the container, bucket or folder. Called at first use, so that naming a store needs no credential."""
    prefix: str
    access_fix: str
    """What to do when access is refused."""
    folder: Path | None = None
    """Set when the files are on this machine's disk."""


def http_options(endpoint: str) -> dict[str, Any]:
    """obstore's own deadline of 30 s would cut a large download short; a stalled one still ends."""
    return {
        "client_options": {
            "allow_http": endpoint.startswith("http://"),
            "connect_timeout": "10s",
            "read_timeout": "60s",
            "timeout": "2h",
        },
        # These retry one part of a transfer. `Store` retries the whole, for longer.
        "retry_config": {"max_retries": 2, "retry_timeout": timedelta(seconds=30)},
    }
