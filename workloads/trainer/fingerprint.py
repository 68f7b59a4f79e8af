"""Records the start of a result's greedy answers, and its and its base model's likeliest tokens along them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from workloads.errors import JobError, Reason
from workloads.trainer import device as devices
from workloads.trainer import evaluation, generation, memory
from workloads.trainer import model as models
from workloads.trainer.contract import is_adapter

if TYPE_CHECKING:
    from workloads.config.job import Job

ANSWER_TOKENS, TOP_TOKENS = 24, 10
_TOKENS_AT_ONCE = 8192
_SHARE_FOR_WEIGHTS = 0.6
_LEAST_LOGPROB = -1e4  # JSON has no infinity

Tops = list[dict[int, float]]
"""For each position of an answer, the log-probabilities of the likeliest tokens, by id."""


def fits(model: Path, precision: str, device: torch.device) -> bool:
    """Returns whether the weights in the folder `model` fit on `device` and in RAM together, at a `precision`.

    A process that outgrows its RAM is killed, with no error to catch. The files are taken to have 16-bit weights.
    """
    stored = list(model.glob("model*.safetensors")) or list(model.glob("pytorch_model*.bin"))
    needed = sum(path.stat().st_size for path in stored) * devices.DTYPES[precision].itemsize / 2
    on_gpu = 0 if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[0]
    return needed <= _SHARE_FOR_WEIGHTS * (on_gpu + memory.ram_bytes())


class Recorder:
    """Runs a result and its base model as a server would: unquantized, whatever they were trained in.

    Args:
        job: Says where to compute.
        base: The base model's folder.
        result: The folder of an adapter or a whole model.
        prompts: The token ids of each prompt.
        end_tokens: The ids at which an answer ends.
        precision: fp32, bf16 or fp16.

    Attributes:
        answers: The token ids of each answer. This and the next two are complete after `finish`.
        tops: The result's likeliest tokens along each answer.
        base_tops: The base model's.
    """

    def __init__(
        self,
        job: "Job",
        base: Path,
        result: Path,
        prompts: Sequence[list[int]],
        end_tokens: Sequence[int],
        precision: str,
    ) -> None:
        self._job, self._base, self._result, self._precision = job, base, result, precision
        self._prompts, self._end_tokens = prompts, list(end_tokens)
        self._device = devices.find(job.device)
        self.answers: list[list[int]] = []
        self.tops: list[Tops] = []
        self.base_tops: list[Tops] = []

    def use(self, model: PreTrainedModel) -> None:
        """Records from `model`, the result as `evaluation.load` gives it for the job. Its adapter is off afterwards."""
        if self._job.quantize == "none":
            self._record_result(model)

    def finish(self) -> None:
        """Loads whichever models `use` was not given, one at a time, and records from them.

        Raises:
            JobError: If a model does not load, or does not fit in memory.
        """
        try:
            if not self.tops:
                self._record_result(self._load(self._result))
            if not self.base_tops:
                base = self._load(None)
                evaluation.make_room(base, max(map(max, [*self._prompts, *self.answers])))
                self.base_tops = self._tops_along_answers(base)
        finally:
            devices.release(self._device)

    def _load(self, result: Path | None) -> PreTrainedModel:
        devices.release(self._device)
        if self._job.quantize != "none" and not fits(self._base, self._precision, self._device):
            raise JobError("the unquantized base model does not fit in this worker's memory", Reason.OUT_OF_MEMORY)
        job = self._job.model_copy(update={"quantize": "none"})
        return evaluation.load(job, self._base, result, self._precision, self._device, offload=True)

    def _record_result(self, model: PreTrainedModel) -> None:
        at_once = max(1, _TOKENS_AT_ONCE // (max(map(len, self._prompts)) + ANSWER_TOKENS))
        batches = (self._prompts[first : first + at_once] for first in range(0, len(self._prompts), at_once))
        self.answers = [answer for batch in batches for answer in self._generate(model, batch)]
        self.tops = self._tops_along_answers(model)
        if is_adapter(self._result) and not self._replaces_base_weights():
            for module in model.modules():
                if isinstance(module, BaseTunerLayer):
                    module.enable_adapters(False)
            self.base_tops = self._tops_along_answers(model)

    def _replaces_base_weights(self) -> bool:
        """Such an adapter leaves its mark when it is turned off."""
        return any(".lora_" not in name for name in models.adapter_keys(self._result))

    def _generate(self, model: PreTrainedModel, prompts: Sequence[list[int]]) -> list[list[int]]:
        ends = self._end_tokens
        return [
            ids[: next((place + 1 for place, token in enumerate(ids) if token in ends), None)]
            for ids in generation.generate_greedily(model, prompts, ANSWER_TOKENS, ends, self._device)
        ]

    @torch.no_grad()
    def _tops_along_answers(self, model: PreTrainedModel) -> list[Tops]:
        tops = []
        for prompt, answer in zip(self._prompts, self.answers, strict=True):
            ids = torch.tensor([prompt + answer[:-1]], device=self._device)
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(answer)).logits[0, -len(answer) :]
            logprobs = logits.float().log_softmax(-1).nan_to_num(_LEAST_LOGPROB, neginf=_LEAST_LOGPROB)
            values, tokens = logprobs.topk(min(TOP_TOKENS, logprobs.shape[-1]))
            rounded = values.cpu().double().round(decimals=4).tolist()
            tops.append([dict(zip(*position, strict=True)) for position in zip(tokens.tolist(), rounded, strict=True)])
        return tops
