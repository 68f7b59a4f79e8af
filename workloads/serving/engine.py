"""What the gateway needs from an inference server, wherever that runs."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from workloads.errors import Reason
from workloads.serving.fingerprint_gaps import Precision

MODEL_NAME = "model"
"""The name under which an engine serves its model without an adapter."""
MAX_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""The values of vLLM's --max-lora-rank, from its default upward."""


class EngineSpec(BaseModel):
    """What an engine is started with. It cannot change while the engine runs."""

    model_config = ConfigDict(frozen=True)

    model: str
    """A base model or a full-weight result: a Hugging Face name, a folder, or a URL in a store."""
    revision: str | None = None
    max_rank: int = 0
    """The highest LoRA rank that it takes. 0 for a full-weight result, which is served alone."""
    max_adapters: int = 0
    """How many adapters one batch may use."""
    mixed_experts: bool = False
    """Whether it takes adapters on fused experts that vLLM's own model keeps apart."""
    tool_parser: str | None = None
    """vLLM's name for the format of the model's tool calls."""

    @property
    def id(self) -> str:
        """Eight hexadecimal digits that tell this spec from others, for use in names."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Adapter:
    """An adapter to load."""

    name: str
    """Its name in the engine. One name never stands for two sets of weights, and it is safe as a folder's name."""
    folder: Path
    """A copy on the gateway's disk, checked against the result's manifest."""
    mixed_experts: bool = False


@dataclass(frozen=True)
class Unavailable:
    """Why a request cannot be answered now."""

    reason: Reason
    message: str
    retry_after: int = 5
    """In seconds."""
    is_final: bool = False
    """Whether the engine has failed for good. The gateway then stops it, and a later request starts another."""


class Engine(ABC):
    """An OpenAI-compatible server for one spec.

    The gateway calls it from one task, one call at a time, and repeats a call that raises. No call may block the event
    loop. An engine is started once and stopped once: waking makes a new one.
    """

    spec: EngineSpec
    precision: Precision = "bf16"
    """What it computes in, which sets the limit of the fingerprint check. That of bf16 lets finer ones pass too."""

    @property
    @abstractmethod
    def url(self) -> str:
        """The server's address, without /v1. It is read only after `why_unavailable` has returned None."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The server's own API key, which callers of the gateway do not have."""

    @abstractmethod
    async def start(self) -> None:
        """Asks for the server, and returns without waiting for it."""

    @abstractmethod
    async def stop(self) -> None:
        """Ends the server, and gives back its GPUs."""

    async def leave(self) -> None:
        """Is called in place of `stop` when the gateway ends. An engine that the next gateway can adopt may run on."""
        await self.stop()

    @abstractmethod
    async def why_unavailable(self) -> Unavailable | None:
        """Returns why the server cannot answer, or None if it can. The gateway asks about once a second."""

    @abstractmethod
    async def names(self) -> set[str]:
        """Returns the names that the server answers to. One that has restarted has lost its adapters."""

    @abstractmethod
    async def load(self, adapter: Adapter) -> None:
        """Loads an adapter, unless it is loaded already.

        Raises:
            JobError: The server refuses the adapter.
            UnavailableError: The server or the store is out of reach.
        """

    @abstractmethod
    async def unload(self, name: str) -> None:
        """Unloads the adapter called `name`, if it is loaded."""


EngineFactory = Callable[[EngineSpec], Engine]
"""Makes an engine that has not started. Two run at once only while an alias moves to a result with another spec."""
