"""Reads results for serving: what each needs of an engine and of a request, and whether an engine serves it."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2

from workloads.artifacts import aliases, verify
from workloads.artifacts.fingerprint import Fingerprint
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.results import Manifest
from workloads.artifacts.serving import TEMPLATE_FILE
from workloads.errors import InputError, JobError, Reason
from workloads.serving import endpoint_check, fingerprint, protocol, vllm
from workloads.serving.engine import MAX_RANKS, MODEL_NAME, Adapter, Engine, EngineSpec
from workloads.storage.store import Store
from workloads.trainer.model_files import TOKENIZER_CONFIG

ROOM_FOR_RANK = 64
"""An engine takes at least this rank, so that an alias can move to a larger adapter without a second engine."""
FEW_ADAPTERS_IN_A_BATCH, MAX_ADAPTERS_IN_A_BATCH = 4, 8
"""Each place takes GPU memory, and another number takes another engine. vLLM swaps further adapters in as needed."""


@dataclass(frozen=True)
class ServedResult:
    """A result, as the gateway needs to know it."""

    name: str
    url: str
    digest: str
    """Of its files. A name can be pruned and used again, and vLLM would serve the old adapter's prefix cache."""
    model: str
    """What an engine loads: an adapter's base model, or a full-weight result itself."""
    revision: str | None = None
    rank: int = 0
    """0 for a full-weight result."""
    adapts_experts: bool = False
    tool_parser: str | None = None
    request_defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The fields with which a chat request is prompted and ended as in training."""
    fingerprint: Fingerprint | None = field(default=None, compare=False, repr=False)

    @property
    def full_weights(self) -> bool:
        """Whether it is a whole model, and not an adapter."""
        return not self.rank

    @property
    def engine_name(self) -> str:
        """Its name in an engine."""
        return MODEL_NAME if self.full_weights else f"{re.sub(r'[^a-zA-Z0-9]+', '-', self.name)}-{self.digest[:12]}"

    def fits(self, spec: EngineSpec) -> bool:
        """Returns whether an engine with `spec` can load the result.

        The revision may differ, since most commits change no weights. The fingerprint check finds those that do.
        """
        same_kind = self.model == spec.model and self.full_weights == (not spec.max_rank)
        return same_kind and self.rank <= spec.max_rank and (spec.mixed_experts or not self.adapts_experts)


def spec_for(results: Sequence[ServedResult]) -> EngineSpec:
    """Returns the spec of an engine for `results`, which have passed `require_one_base`."""
    first = results[0]
    if first.full_weights:
        return EngineSpec(model=first.model, tool_parser=first.tool_parser)
    rank = max(ROOM_FOR_RANK, *(result.rank for result in results))
    return EngineSpec(
        model=first.model,
        revision=first.revision,
        max_rank=min(allowed for allowed in MAX_RANKS if allowed >= rank),
        # One place stays free for when an alias moves.
        max_adapters=FEW_ADAPTERS_IN_A_BATCH if len(results) < FEW_ADAPTERS_IN_A_BATCH else MAX_ADAPTERS_IN_A_BATCH,
        mixed_experts=any(result.adapts_experts for result in results),
        tool_parser=first.tool_parser,
    )


def require_one_base(results: Sequence[ServedResult]) -> None:
    """Raises InputError unless `results` can share an engine."""
    first = results[0]
    for other in results[1:]:
        if whole := next((each for each in (other, first) if each.full_weights and other != first), None):
            raise InputError(f"{whole.name} is a whole model, which is served alone. Give it an endpoint of its own.")
        if other.model != first.model:
            raise InputError(
                f"{first.name} is an adapter for {first.model}, and {other.name} one for {other.model}. "
                "An endpoint has one base model, so give each an endpoint of its own."
            )


class Catalog:
    """The results that a gateway can serve. Each method blocks.

    Args:
        store: Where names and aliases are looked up.
        computes: Whether to compute the fingerprint of a result that has none. That needs torch.
    """

    def __init__(self, store: Store, *, computes: bool = False) -> None:
        self._store, self._computes = store, computes

    def locate(self, reference: str) -> str:
        """Returns the URL of the result that `reference` stands for now. Raises InputError if there is none."""
        if aliases.is_alias(reference):
            return aliases.resolve(self._store, reference).url
        return ResultReference.find(self._store, reference).url

    def read(self, url: str) -> ServedResult:
        """Returns the result at `url`.

        Raises:
            InputError: There is no such result, or it cannot be served or checked.
            JobError: It is damaged.
        """
        found = ResultReference.find(self._store, url)
        manifest, base = found.manifest, found.base()
        name = manifest.name if manifest else found.url.rstrip("/").rpartition("/")[2]
        config = {} if found.full_weights else verify.adapter_config(found.store)
        rank = max([config.get("r") or 0, *(config.get("rank_pattern") or {}).values()])
        if obstacle := None if found.full_weights else _obstacle(config, rank, manifest):
            raise InputError(f"{name} {obstacle}. Run `merge` on it, and serve the merged model.")
        stored = (fingerprint.obtain if self._computes else fingerprint.stored)(found, self._store)
        if not stored:
            raise InputError(
                f"{name} was stored without a fingerprint. Run `serve` again on a machine with torch, "
                "which computes one."
            )
        template = _template_of(found.store)
        files = manifest.model_dump_json(include={"files"}).encode() if manifest else b""
        return ServedResult(
            name=name,
            url=found.url,
            digest=hashlib.sha256(files + stored.encode()).hexdigest(),
            model=found.url if found.full_weights else base["model"],
            revision=None if found.full_weights else base["revision"],
            rank=rank,
            adapts_experts=bool(config.get("target_parameters")),
            tool_parser=vllm.tool_parser_for(template),
            request_defaults=_request_defaults(manifest, template),
            fingerprint=stored,
        )

    def fetch(self, result: ServedResult, folder: Path) -> Adapter:
        """Returns an adapter with a copy of its files under `folder`. Raises JobError if they are damaged."""
        own = folder / result.engine_name
        if not own.exists():
            partial = folder / f"{result.engine_name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            ResultReference.find(self._store, result.url).fetch(partial).rename(own)
        return Adapter(result.engine_name, own, result.adapts_experts)

    def check(self, result: ServedResult, engine: Engine) -> None:
        """Holds `engine` to the fingerprint of `result`, with the fields that callers' requests get.

        Raises:
            JobError: The engine does not compute what the result did.
            UnavailableError: The engine is out of reach.
        """
        assert result.fingerprint, "`read` returns no result without one"
        with httpx2.Client(trust_env=False) as client:  # validation rows must not pass through a proxy
            server = _AsCallersReachIt(engine, result, client)
            comparison = endpoint_check.check(
                result.fingerprint, server, result.engine_name, precision=engine.precision
            )
        if not comparison.passed:
            raise JobError(f"it failed its fingerprint check. {comparison}", Reason.VERIFICATION_FAILED)


class _AsCallersReachIt(endpoint_check.Server):
    """An engine whose requests are changed as the gateway changes those of its callers."""

    def __init__(self, engine: Engine, result: ServedResult, client: httpx2.Client) -> None:
        super().__init__(engine.url, engine.key, client)
        self._defaults = result.request_defaults

    def request(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        return super().request(route, body and protocol.for_engine(f"/v1/{route}", body, self._defaults))


def _obstacle(config: Mapping[str, Any], rank: int, manifest: Manifest | None) -> str | None:
    """Why vLLM cannot load the adapter that has `config`."""
    if config.get("peft_type") != "LORA" or config.get("use_dora") or config.get("modules_to_save"):
        return "is no plain LoRA adapter"
    if config.get("trainable_token_indices") or (manifest and manifest.serving.own_tokenizer):
        return "has other tokens than its base model"
    if rank > MAX_RANKS[-1]:
        return f"has rank {rank}, and adapters are served up to rank {MAX_RANKS[-1]}"
    return None


def _template_of(result: Store) -> str:
    """The chat template in a result's folder. Older releases of transformers keep it in the tokenizer's config."""
    if content := result.read(TEMPLATE_FILE):
        return content.decode("utf-8-sig", errors="replace")
    try:
        template = json.loads(result.read(TOKENIZER_CONFIG) or b"{}").get("chat_template")
    except (ValueError, AttributeError):
        raise InputError(f"{result.url_of(TOKENIZER_CONFIG)} is damaged. Copy it there again.") from None
    return template if isinstance(template, str) else ""


def _request_defaults(manifest: Manifest | None, template: str) -> dict[str, Any]:
    # Another trainer's adapter, or one of the first release, does not say whether its template is the base model's.
    if not (manifest and "serving" in manifest.model_fields_set):
        return {"chat_template": template} if template else {}
    fields = {"chat_template_kwargs", "stop_token_ids", "skip_special_tokens"}
    defaults = manifest.serving.model_dump(include=fields, exclude_defaults=True)
    return defaults | ({"chat_template": template} if manifest.serving.chat_template else {})
