"""What a model does with held-out rows: its loss, and its answers."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from workloads.data.example import Example
from workloads.training import device as devices
from workloads.training import model as models
from workloads.training.engine import Engine
from workloads.training.schedule import Rows, prompt_length
from workloads.training.startup import plain_way
from workloads.training.team import Team

if TYPE_CHECKING:
    from workloads.job import Job

_MOST_NEW_TOKENS = 96
_SPARE_NEW_TOKENS = 16


def reproduce(job: "Job", model: Path, adapter: Path, examples: Rows, precision: str) -> float:
    """The loss on `examples` as a user of the adapter gets it: plain PEFT, the plain computation, this worker alone."""
    device = devices.find(job.device)
    try:
        return _reproduce(job, model, adapter, examples, precision, device)
    finally:
        devices.release(device)


def prompt_and_expected(tokenizer: PreTrainedTokenizerBase, row: Example) -> tuple[str, str]:
    return _text(tokenizer, row.ids[: prompt_length(row)].tolist()), _text(tokenizer, _first_answer(row))


def answer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Rows, device: torch.device) -> list[str]:
    """Greedy answers to each row's first prompt, cut off a little past the length of the expected ones."""
    if not rows:
        return []
    prompts = [row.ids[: prompt_length(row)].astype(np.int64) for row in rows]
    width = max(map(len, prompts))

    def padded(arrays: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.stack([np.pad(a, (width - len(a), 0)) for a in arrays])).to(device)

    # A base model's settings may not know the token with which its chat template ends a turn.
    ends = [
        int(end) for end in np.append(model.generation_config.eos_token_id, tokenizer.eos_token_id) if end is not None
    ]
    room = getattr(model.config.get_text_config(), "max_position_embeddings", width + _MOST_NEW_TOKENS) - width
    new = min(max(len(_first_answer(row)) for row in rows) + _SPARE_NEW_TOKENS, _MOST_NEW_TOKENS, max(room, 1))
    output = model.generate(  # type: ignore[operator]
        input_ids=padded(prompts),
        attention_mask=padded([np.ones_like(prompt) for prompt in prompts]),
        max_new_tokens=new,
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else 0,
    )
    return [_text(tokenizer, ids) for ids in output[:, width:].tolist()]


def _reproduce(job: "Job", model: Path, adapter: Path, examples: Rows, precision: str, device: torch.device) -> float:
    placement = models.spilling_from(device) if job.sharding == "fsdp" else models.on(device)
    base = models.load(model, devices.DTYPES[precision], job.quantize, placement)
    PeftModel.from_pretrained(base, adapter, torch_device="cpu", max_memory=placement.get("max_memory")).eval()
    return Engine(base, [plain_way(base, device)], Team(device)).mean_loss(examples)


def _first_answer(row: Example) -> list[int]:
    start = prompt_length(row)
    return list(row.ids[start : start + np.append(row.trained[start:], False).argmin()].tolist())


def _text(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=True)).strip()
