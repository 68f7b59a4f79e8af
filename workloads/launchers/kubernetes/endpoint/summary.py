"""What an endpoint's Deployment records of the `serve` that last changed it."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from workloads.errors import InputError, Reason
from workloads.launchers.kubernetes.api import Object
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL

FORMAT = 1
_HASH_ROUNDS = 100_000

Part = tuple[str, str]
"""An object's kind and name."""


class Summary(BaseModel):
    """An annotation of the Deployment. It holds no secret."""

    version: int = FORMAT
    revision: str
    """Tells the gateway of this change from those of earlier ones."""
    digest: str
    """A hash of all that `serve` was given, by which a later `serve` knows whether anything changes."""
    key_check: str
    """The API key's `one_way` hash."""
    settings: dict[str, Any]
    """The gateway's settings."""
    model: str
    queue: str | None
    gpus: int
    pool: str | None = None
    """Where its engine runs."""
    flags: list[str] = []
    """The flags that differ from their defaults, each with its value."""
    parts: list[Part] = []
    """The ConfigMap and the Secrets of this revision. Submitters may not list Secrets."""
    earlier_parts: list[Part] = []
    """Those of the revision before, whose gateway answers until this one does."""

    @classmethod
    def of(cls, deployment: Object) -> Self:
        """Returns the summary on an endpoint's Deployment. Raises InputError if it is damaged or of a later format."""
        metadata = deployment["metadata"]
        try:
            summary = cls.model_validate_json(metadata.get("annotations", {}).get(ENDPOINT_LABEL, ""))
        except ValidationError:
            summary = None
        if summary is None or summary.version > FORMAT:
            name = metadata["labels"][ENDPOINT_LABEL]
            fix = f"Upgrade Tuneyard, or end it with `cancel {name}`"
            raise InputError(f"a later Tuneyard made the endpoint {name}, or it was edited. {fix}.", Reason.UNREADABLE)
        return summary


def one_way(secret: object, endpoint_id: str) -> str:
    """Returns 16 hexadecimal digits that tell one `secret` from another. Like a password's hash, they are slow to test.

    Args:
        secret: Anything that JSON can hold.
        endpoint_id: The endpoint's id, which is the salt.
    """
    content = json.dumps(secret, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", content, endpoint_id.encode(), _HASH_ROUNDS, 8).hex()
