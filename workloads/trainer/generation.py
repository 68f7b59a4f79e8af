"""Greedy answers to prompts, in batches that fit in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from workloads.data.chat import Chat
from workloads.data.tokenizer import Vocabulary
from workloads.errors import InputError
from workloads.trainer import device as devices
from workloads.trainer.fast import continuous

# The most tokens in one batch, prompts and answers together.
_TOKENS_ON_A_CPU, _TOKENS_ON_A_GPU = 8192, 32768


class Written(NamedTuple):
    """A model's answer to one prompt."""

    text: str
    is_complete: bool
    """Whether the model ended it, and not the limit on its length."""


class AnswerReader:
    """Knows where a model's output ends, and which part of it is the answer.

    Args:
        model: The model that writes.
        tokenizer: Its tokenizer, with the chat template that the prompts were written in.
        template_arguments: The job's chat_template_kwargs.

    Attributes:
        end_tokens: The ids at which generation stops: the model's own, and those that training teaches, which a base
            model's settings may lack.

    Raises:
        InputError: The chat template cannot write a text answer.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        vocabulary = Vocabulary.of(tokenizer)
        self._tokenizer, self._chat = vocabulary.tokenizer, Chat(vocabulary, template_arguments)
        taught = vocabulary.ids_of(self._chat.end_tokens)
        self.end_tokens = list(dict.fromkeys([*_own_end_tokens(model, tokenizer), *taught]))

    def read(self, ids: Sequence[int]) -> Written:
        """Returns the answer in the token `ids` that the model wrote. Special tokens within the answer stay."""
        end = next((place for place, token in enumerate(ids) if token in self.end_tokens), None)
        completion = self._tokenizer.decode(list(ids[:end]), skip_special_tokens=False)
        return Written(self._chat.read_answer(completion), end is not None)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the token ids at which `model` is to stop: its own, and those that end a turn in the chat template."""
    try:
        return AnswerReader(model, tokenizer).end_tokens
    except InputError:  # an adapter can be merged even if its template is not one for text
        return _own_end_tokens(model, tokenizer)


def answer(
    model: PreTrainedModel,
    reader: AnswerReader,
    prompts: Sequence[list[int]],
    length: int,
    device: torch.device,
    *,
    may_retry: bool = True,
    computation: str = "fast",
) -> list[Written]:
    """Returns the model's greedy answers, in the order of `prompts`.

    Args:
        model: The model that writes.
        reader: Reads that model's output.
        prompts: The token ids of each prompt.
        length: The most tokens in an answer.
        device: Where the model is.
        may_retry: Whether to halve a batch that runs out of memory. Workers that run in lockstep may not.
        computation: "fast" to batch continuously where that is possible, or "plain" for transformers' `generate`.
    """
    if prompts and may_retry and computation == "fast":
        completions = continuous.complete(model, prompts, length, reader.end_tokens, device)
        if completions is not None:
            return [reader.read(ids) for ids in completions]
    written: dict[int, Written] = {}
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    tokens = _TOKENS_ON_A_CPU if device.type == "cpu" else _TOKENS_ON_A_GPU
    while waiting:
        batch = waiting[: max(1, tokens // (len(prompts[waiting[0]]) + length))]
        try:
            completions = generate_greedily(model, [prompts[i] for i in batch], length, reader.end_tokens, device)
            written |= zip(batch, map(reader.read, completions), strict=True)
            del waiting[: len(batch)]
            continue
        except torch.OutOfMemoryError:
            if len(batch) == 1 or not may_retry:
                raise
        devices.release(device)  # outside the handler, whose traceback keeps the failed batch's tensors alive
        tokens //= 2
    return [written[index] for index in range(len(prompts))]


def generate_greedily(
    model: PreTrainedModel, prompts: Sequence[list[int]], length: int, end_tokens: list[int], device: torch.device
) -> list[list[int]]:
    """Continues `prompts` as one batch, with transformers' `generate`.

    Args:
        model: The model, in evaluation mode.
        prompts: The token ids of each prompt.
        length: The most tokens in an answer.
        end_tokens: The ids that end an answer.
        device: Where the model computes.

    Returns:
        The ids of each answer, padded after its end token to the length of the longest.
    """
    width = max(map(len, prompts))

    def padded(rows: Sequence[list[int]]) -> torch.Tensor:
        return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)

    room = getattr(model.config.get_text_config(), "max_position_embeddings", width + length) - width
    output = model.generate(  # type: ignore[operator]
        input_ids=padded(prompts),
        attention_mask=padded([[1] * len(prompt) for prompt in prompts]),
        max_new_tokens=min(length, max(room, 1)),
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=end_tokens or None,
        pad_token_id=end_tokens[0] if end_tokens else 0,
    )
    return output[:, width:].tolist()


def _own_end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    known = np.append(model.generation_config.eos_token_id, tokenizer.eos_token_id)
    return list(dict.fromkeys(int(end) for end in known if end is not None))
