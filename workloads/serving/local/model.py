"""A model with its adapters, which turns requests into tokens and tokens into text."""

import contextlib
import json
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import PeftModel

from workloads.artifacts.fingerprint import PART_OF_A_CHARACTER
from workloads.serving.engine import MODEL_NAME
from workloads.serving.local.requests import ChatRequest, CompletionRequest, Request
from workloads.serving.protocol import ApiError
from workloads.trainer import device as devices
from workloads.trainer import model as models

_DEFAULT_CONTEXT = 4096
_GREEDY_BELOW = 1e-5


class Step(NamedTuple):
    """One token of an answer."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, if the request asks for them."""
    text: str
    """What this token adds to the answer. Text is held back while it may be the start of a stop text."""
    finish_reason: str | None


class Model:
    """A base model and its adapters. Only one thread at a time may load, unload or generate.

    Args:
        folder: The model's files.
        device: auto, cpu, cuda or npu.

    Attributes:
        precision: What it computes in.
    """

    def __init__(self, folder: Path, device: str) -> None:
        self._device = devices.find(device)
        self.precision = devices.precision("auto", self._device)
        self._tokenizer = models.tokenizer(folder)
        self._model: Any = models.load(folder, devices.DTYPES[self.precision], "none", models.on(self._device)).eval()
        own_ends = self._model.generation_config.eos_token_id
        self._end_tokens = {*(own_ends if isinstance(own_ends, list) else [own_ends]), self._tokenizer.eos_token_id}
        self._model.generation_config = transformers.GenerationConfig()  # only the request says how to sample
        self._context = getattr(self._model.config.get_text_config(), "max_position_embeddings", _DEFAULT_CONTEXT)
        self._vocabulary_size = len(self._model.get_input_embeddings().weight)
        self._adapters: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        """The names that it answers to."""
        return [MODEL_NAME, *self._adapters]

    def load(self, name: str, folder: str) -> None:
        """Loads the adapter in `folder` as `name`. Raises whatever PEFT does."""
        inner = f"adapter{uuid.uuid4().hex}"  # PEFT edits tensor names by searching for this text
        if isinstance(self._model, PeftModel):
            self._model.load_adapter(folder, inner, torch_device="cpu")
        else:
            self._model = PeftModel.from_pretrained(self._model, folder, inner, torch_device="cpu")
        self._adapters[name] = inner

    def unload(self, name: str) -> None:
        """Frees the adapter called `name`."""
        inner = self._adapters.pop(name)
        if self._adapters:
            self._model.set_adapter(next(iter(self._adapters.values())), inference_mode=True)
            self._model.delete_adapter(inner)
        else:
            self._model = self._model.unload()

    def prompt_of(self, request: ChatRequest | CompletionRequest) -> list[int]:
        """Returns a request's token ids. Raises ApiError if the template refuses it, or it does not fit the context."""
        prompt = self._rendered(request) if isinstance(request, ChatRequest) else request.prompt
        if isinstance(prompt, str):
            text = prompt.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
            prompt = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=request.add_special_tokens).ids
        if not prompt or not all(0 <= token < self._vocabulary_size for token in prompt):
            raise ApiError("The prompt is empty, or has an id that is no token of this model.", param="prompt")
        if len(prompt) + (request.max_tokens or 1) > self._context:
            raise ApiError(
                f"The model's context holds {self._context:,} tokens. The prompt has {len(prompt):,}, and the answer "
                f"may have {request.max_tokens or 1:,}. Shorten the prompt, or lower max_tokens.",
                code="context_length_exceeded",
            )
        return prompt

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of token `ids`."""
        return self._tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def generate(
        self, request: Request, prompt: list[int], on_step: Callable[[Step], None], cancelled: threading.Event
    ) -> None:
        """Answers a request.

        Args:
            request: Names the adapter, and says how to sample and when to stop.
            prompt: Its token ids.
            on_step: Is given each token as soon as it is chosen. The last has a `finish_reason`.
            cancelled: Once this is set, generation ends after the present token.
        """
        limit = request.max_tokens or self._context - len(prompt)
        ends = {*request.stop_token_ids, *(() if request.ignore_eos else self._end_tokens)}
        sampler, answer = _Sampler(request, len(prompt)), _Answer(self, request, prompt)

        def is_done(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            token = int(ids[0, -1])
            finish = "stop" if token in ends else "length" if ids.shape[1] - len(prompt) >= limit else None
            text, has_stop_text = answer.extend([] if token in ends else [token], is_last=bool(finish))
            finish = "stop" if has_stop_text else finish
            on_step(Step(token, sampler.logprob, sampler.top, text, finish))
            return torch.tensor([bool(finish) or cancelled.is_set()], device=ids.device)

        ids = torch.tensor([prompt], device=self._device)
        with self._using(request.model):
            self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=limit,
                do_sample=False,
                use_cache=True,
                eos_token_id=None,
                pad_token_id=0,
                logits_processor=transformers.LogitsProcessorList([sampler]),
                stopping_criteria=transformers.StoppingCriteriaList([is_done]),
            )

    def _using(self, name: str) -> contextlib.AbstractContextManager[Any]:
        if name == MODEL_NAME:
            return self._model.disable_adapter() if self._adapters else contextlib.nullcontext()
        self._model.set_adapter(self._adapters[name], inference_mode=True)
        return contextlib.nullcontext()

    def _rendered(self, request: ChatRequest) -> str:
        arguments: dict[str, Any] = {"tools": request.tools or None, **request.chat_template_kwargs}
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_for_template, request.messages)),
                chat_template=request.chat_template,
                add_generation_prompt=request.add_generation_prompt,
                continue_final_message=request.continue_final_message,
                tokenize=False,
                **arguments,
            )
        except Exception as error:  # a template is code, and can fail in any way
            raise ApiError(f"The chat template refuses the conversation: {error}", param="messages") from None
        return str(text)


class _Sampler(transformers.LogitsProcessor):
    """Chooses each token. As vLLM does, it reports log-probabilities from before any penalty or temperature."""

    def __init__(self, request: Request, prompt_length: int) -> None:
        self.logprob, self.top = 0.0, dict[int, float]()
        self._request, self._prompt_length, self._random = request, prompt_length, torch.Generator()
        self._random.manual_seed(self._random.seed() if request.seed is None else request.seed)
        self._penalty = transformers.RepetitionPenaltyLogitsProcessor(float(request.repetition_penalty))
        self._filters = transformers.LogitsProcessorList([transformers.MinPLogitsWarper(float(request.min_p))])
        if request.top_k > 0:
            self._filters.append(transformers.TopKLogitsWarper(request.top_k))
        if request.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(request.top_p))

    def __call__(self, ids: Any, logits: Any) -> Any:
        request = self._request
        counts = torch.bincount(ids[0, self._prompt_length :], minlength=logits.shape[1])
        scores = (
            self._penalty(ids, logits) - request.frequency_penalty * counts - request.presence_penalty * counts.sign()
        )
        if request.temperature < _GREEDY_BELOW:
            token = int(scores.argmax())
        else:
            chances = self._filters(ids, scores / request.temperature).softmax(-1)[0].cpu()
            token = int(torch.multinomial(chances, 1, generator=self._random))
        logprobs = logits[0].log_softmax(-1)
        top = logprobs.topk(request.top_count or 0)
        self.logprob, self.top = (
            float(logprobs[token]),
            dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)),
        )
        chosen = torch.full_like(logits, -torch.inf)
        chosen[0, token] = 0
        return chosen


class _Answer:
    """The text of an answer as it grows."""

    def __init__(self, model: Model, request: Request, prompt: list[int]) -> None:
        self._model, self._request = model, request
        self._ids = prompt[-8:]  # whether a token starts with a space depends on what is before it
        self._start = self._sent = len(self._text().rstrip(PART_OF_A_CHARACTER))

    def extend(self, tokens: list[int], *, is_last: bool) -> tuple[str, bool]:
        """Returns the text that can be sent now, and whether a stop text follows it."""
        self._ids += tokens
        text, stops = self._text(), self._request.stop_texts
        found = [place for stop in stops if (place := text.find(stop, self._start)) >= 0]
        if found or is_last:
            end = min(found, default=len(text))
        else:
            end = max(self._sent, len(text.rstrip(PART_OF_A_CHARACTER)) - max(map(len, stops), default=1) + 1)
        new, self._sent = text[self._sent : end], end
        return new, bool(found)

    def _text(self) -> str:
        return self._model.decode(self._ids, skip_special_tokens=self._request.skip_special_tokens)


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates read a call's arguments as an object, and reasoning under either name."""
    message = message | {"content": message.get("content") or ""}
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
            for call in calls
        ]
    return message
