"""lora/ in the store: results, which are never overwritten, and the pointer to the latest."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from workloads.errors import InputError
from workloads.storage import documents
from workloads.storage.documents import MANIFEST, Document, Files, now
from workloads.storage.store import Store

ADAPTERS = "lora"
LATEST = f"{ADAPTERS}/latest.txt"


class BaseModelRecord(BaseModel):
    model: str
    revision: str | None
    layers: dict[str, tuple[int, int]]
    """Its linear layers, as (outputs, inputs), so that an adapter's shapes can be checked with no model at hand."""


class DataRecord(BaseModel):
    sha256: str
    counts: dict[str, int]


class EvalLoss(BaseModel):
    """Mean loss per held-out label token, of the base model and of the result."""

    before: float
    after: float

    @property
    def is_worse(self) -> bool:
        return self.after > self.before


class Figures(BaseModel):
    eval_loss: EvalLoss
    steps: int
    rows_per_second: float
    precision: str
    device: str
    answers: list[dict[str, str]]


class Manifest(Document):
    name: str
    submitted: datetime
    """Which submission of that name this is the result of."""
    created: datetime = Field(default_factory=now)
    base: BaseModelRecord
    data: DataRecord
    settings: dict[str, Any]
    libraries: dict[str, str]
    results: Figures
    files: Files


@dataclass(frozen=True)
class ResultFolder:
    """lora/<job>/. It is finished once it has a manifest, which is written only after verification."""

    store: Store
    name: str

    @property
    def prefix(self) -> str:
        return f"{ADAPTERS}/{self.name}"

    @property
    def url(self) -> str:
        return self.store.url_of(self.prefix)

    def manifest(self) -> Manifest | None:
        return Manifest.read(self.store, f"{self.prefix}/{MANIFEST}")

    def has_files(self) -> bool:
        return bool(self.store.list(self.prefix))

    def upload(self, folder: Path) -> Files:
        if self.manifest():
            raise self.taken()
        return documents.upload(self.store, self.prefix, folder)

    def seal(self, manifest: Manifest) -> None:
        if not self.store.create(f"{self.prefix}/{MANIFEST}", manifest.encode()):
            raise self.taken()

    def point_latest(self) -> None:
        """One atomic write. Of jobs that finish together the last wins, and each of them is whole."""
        self.store.write(LATEST, self.url.encode())

    def taken(self) -> InputError:
        return InputError(f"{self.url} already holds a result, which is never overwritten. Choose another --name.")


def latest_url(store: Store) -> str:
    return (store.read(LATEST) or b"").decode(errors="replace").strip().rstrip("/")


def latest_name(store: Store) -> str | None:
    return latest_url(store).rpartition("/")[2] or None
