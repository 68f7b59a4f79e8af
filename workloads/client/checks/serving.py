"""Says whether vLLM can serve a job's result, and with which flags."""

from collections.abc import Collection
from dataclasses import dataclass, field

from workloads.client.checks import architecture
from workloads.config.job import Job
from workloads.serving.engine import MAX_RANKS
from workloads.trainer.targets import Kind


@dataclass(frozen=True)
class Serving:
    """How vLLM serves a result."""

    summary: str
    """A sentence for the user."""
    supported: bool = True
    """Whether vLLM's own implementation of the architecture takes the result as it is published."""
    flags: list[str] = field(default_factory=list)
    """What `vllm serve` needs besides --enable-lora and --lora-modules."""
    module_options: dict[str, bool] = field(default_factory=dict)
    """What the adapter's JSON in --lora-modules needs besides its name and path."""

    @property
    def needs_attention(self) -> bool:
        """Whether vLLM's default flags will not do."""
        return not self.supported or bool(self.flags)


def describe(
    job: Job, config: architecture.Config, kinds: Collection[Kind], *, has_new_tokens: bool = False
) -> Serving:
    """Returns how vLLM serves the job's result.

    Args:
        job: The job.
        config: The base model's config.json.
        kinds: The kinds of module that the adapter targets.
        has_new_tokens: Whether the adapter trains rows for new tokens.
    """
    known = architecture.table()["vllm"]
    vllm = f"vLLM {known['version']}"
    name = next(iter(config.get("architectures") or []), config.get("model_type"))
    merge = "To serve the result there, run `merge` on it first."
    if name not in (*known["lora"], *known["no_lora"]):
        return Serving(f"{vllm} is not known to serve {name}. Try the base model there first.", supported=False)
    if job.traits.full_weights:
        return Serving(f"{vllm} serves the result as a whole model.")
    if has_new_tokens:
        return Serving(f"{vllm} cannot load an adapter that has new tokens. {merge}", supported=False)
    if name in known["no_lora"]:
        return Serving(f"{vllm} has no LoRA for {name}. {merge}", supported=False)
    if {Kind.EMBEDDINGS, Kind.HEAD}.intersection(kinds) and name not in known["embeddings"]:
        return Serving(f"{vllm} lists no LoRA for the embeddings and head of {name}. {merge}", supported=False)
    if job.lora_rank > MAX_RANKS[-1]:
        return Serving(f"{vllm} takes adapters up to rank {MAX_RANKS[-1]}. {merge}", supported=False)

    flags, options = [], {}
    if job.lora_rank > MAX_RANKS[0]:
        flags += ["--max-lora-rank", str(min(rank for rank in MAX_RANKS if rank >= job.lora_rank))]
    if Kind.EXPERTS in kinds and name not in known["stacked_experts"]:
        flags.append("--enable-mixed-moe-lora-format")
        options["is_3d_lora_weight"] = True
    also = ', and "is_3d_lora_weight": true in the JSON of --lora-modules' if options else ""
    return Serving(f"{vllm} serves the adapter with {' '.join(['--enable-lora', *flags])}{also}.", True, flags, options)
