"""The job's keys that say what is trained, and how."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from workloads.files import Strict


class Recipe(Strict):
    """The defaults are the AKS sample's."""

    model: Annotated[str, Field(min_length=1)] = "Qwen/Qwen2.5-7B-Instruct"
    """A Hugging Face causal language model, by name or folder."""
    revision: str | None = None
    """The model's branch, tag or commit. A run stays on the commit that it started with."""
    method: Literal["lora"] = "lora"
    """How the model is trained."""
    epochs: PositiveFloat = 5
    """Passes over the training rows."""
    batch_size: PositiveInt = 32
    """Rows per optimiser step, over all workers."""
    learning_rate: PositiveFloat = 1e-4
    """The peak rate, after the warm-up."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of steps over which the rate rises from zero."""
    lora_rank: PositiveInt = 8
    """The adapter's rank."""
    lora_alpha: PositiveInt | None = None
    """The adapter's scale, times its rank. By default twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout on the adapter's input."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """With auto: bf16 on a card that computes in it, fp16 on an older card, fp32 on a processor."""
    computation: Literal["fast", "plain"] = "fast"
    """Both give the same gradients. Fast is compared with plain at start-up, and gives way to it if they differ."""
    sharding: Literal["none", "fsdp"] = "none"
    """With fsdp each worker holds a slice of the model, so that it may be larger than one GPU."""
    quantize: Literal["none", "4bit"] = "none"
    """With 4bit the base model's linear layers are held in NF4, as in QLoRA."""
    checkpoint_seconds: NonNegativeFloat = 120
    """Seconds between checkpoints: the most that a preemption can cost. 0 saves after every step."""
    examples: NonNegativeInt = 3
    """How many held-out prompts are answered before and after training."""

    @model_validator(mode="after")
    def _has_one_way_to_fit(self) -> Self:
        if self.sharding == "fsdp" and self.quantize == "4bit":
            raise ValueError("4-bit weights cannot be sharded; choose either quantize: 4bit or sharding: fsdp")
        return self
