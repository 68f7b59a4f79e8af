"""fingerprint.json in a result's folder: what the result answers to a few prompts, token by token. No torch.

The prompts are users' validation rows, so the file stays out of every export.
"""

import hashlib
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from workloads.artifacts import integrity
from workloads.artifacts.documents import Document
from workloads.artifacts.results import Manifest
from workloads.storage.store import Store

FINGERPRINT = "fingerprint.json"
PART_OF_A_CHARACTER = "\ufffd"
"""What bytes that are no whole character are decoded to."""

TopTokens = dict[int, float]
"""The log-probabilities of the likeliest next tokens, by token id."""


class Prompt(BaseModel):
    """What is sent to a server, and the token ids that the server must make of it."""

    ids: list[int]
    messages: list[dict[str, Any]] = []
    """A conversation in OpenAI's form. Empty for raw text."""
    tools: list[dict[str, Any]] = []
    text: str = ""
    """For a result that was trained on raw text: the text to continue."""


class Probe(BaseModel):
    """A prompt, the start of the result's greedy answer, and the likeliest tokens at each position of that answer."""

    prompt: Prompt
    answer: list[int] = Field(min_length=1)
    top: list[TopTokens]
    base_top: list[TopTokens]
    """The base model's likeliest tokens, at the same positions of the same answer."""

    @model_validator(mode="after")
    def _has_every_position(self) -> Self:
        if not (len(self.answer) == len(self.top) == len(self.base_top) and all([*self.top, *self.base_top])):
            raise ValueError("a token of an answer has no log-probabilities")
        return self


class Fingerprint(Document):
    """What a server must compute in order to count as serving a result."""

    precision: str
    """The precision in which it was computed: fp32, bf16 or fp16. The base model was never quantized for it."""
    has_users_rows: bool
    """Whether the prompts are validation rows. Where none can be had, they are Tuneyard's own."""
    probes: list[Probe] = Field(min_length=1)
    tokens: dict[int, str]
    """The text of each token in the answers and among the likeliest, since most servers give no ids."""
    special_tokens: list[int] = []
    """Those of `tokens` that a server may print as nothing."""

    @property
    def system(self) -> str:
        """The system message with which every prompt starts, or an empty string."""
        openings = [probe.prompt.messages[0] if probe.prompt.messages else {} for probe in self.probes]
        found = {opening["content"] if opening.get("role") == "system" else "" for opening in openings}
        return found.pop() if len(found) == 1 else ""

    def encode(self) -> bytes:
        """Returns the bytes to store, without indentation."""
        return self.model_dump_json().encode() + b"\n"


def read(store: Store, manifest: Manifest | None) -> Fingerprint | None:
    """Returns the fingerprint that was stored with a result, or None if its manifest lists none.

    Args:
        store: The result's own folder.
        manifest: The result's manifest. None for another trainer's adapter.

    Raises:
        DamagedError: If the file is missing, or is not the one in the manifest.
    """
    if manifest is None or FINGERPRINT not in manifest.files:
        return None
    content = store.read(FINGERPRINT)
    if content is None:
        raise integrity.failure(store.url, [f"{FINGERPRINT} is missing"])
    if hashlib.sha256(content).hexdigest() != manifest.files[FINGERPRINT].sha256:
        raise integrity.failure(store.url, [f"{FINGERPRINT} does not match its SHA-256 in the manifest"])
    return Fingerprint.parse(content, store.url_of(FINGERPRINT))
