"""GRPO, in TRL's trainer: an adapter samples answers to a prompt, and learns toward those that score above the rest."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import datasets
import numpy as np
from torch import Tensor
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from workloads.data.example import Example, largest, usual_length
from workloads.errors import JobError
from workloads.trainer import generation
from workloads.trainer.contract import Assignment, Outcome
from workloads.trainer.fast import continuous, packing
from workloads.trainer.methods import trl_run
from workloads.trainer.methods.fast_steps import Batch, FastGradient, FastSteps, MicroBatch
from workloads.trainer.process_group import ProcessGroup
from workloads.trainer.schedule import count_labels, epoch_order

# With no difference in reward over this many rows, the hours that would follow are not worth paying for.
ROWS_BEFORE_GIVING_UP = 256


def train(work: Assignment, group: ProcessGroup) -> Outcome | None:
    """Trains an adapter with GRPO on every worker of `group`, and returns the outcome on rank 0."""
    return trl_run.train(work, group, _trainer, _longest_row)


def without_failures(prompts: list[str], scores: list[float | None]) -> list[float]:
    """Returns rewards under which an answer that a scorer failed on is never preferred to another.

    Such an answer ties with the worst one to its prompt. A fixed value could be better than the real scores, and TRL
    ranks an answer that has no reward above those below the mean.

    Args:
        prompts: The prompt of each answer.
        scores: The score of each answer, or None where a scorer failed.
    """
    worst: dict[str, float] = {}
    for prompt, score in zip(prompts, scores, strict=True):
        if score is not None:
            worst[prompt] = min(score, worst.get(prompt, score))
    return [worst.get(prompt, 0) if score is None else score for prompt, score in zip(prompts, scores, strict=True)]


def without_runaways(prompts: list[str], rewards: list[float], complete: list[bool]) -> list[float]:
    """Returns rewards under which an answer that ran to the token limit earns nothing, if another to its prompt ended.

    Most scorers overlook what follows the part that they read, so nothing else keeps a model from unlearning to stop.

    Args:
        prompts: The prompt of each answer.
        rewards: The reward of each answer.
        complete: Whether the model ended each answer.
    """
    lowest: dict[str, float] = {}
    for prompt, reward, is_complete in zip(prompts, rewards, complete, strict=True):
        if is_complete:
            lowest[prompt] = min(reward, lowest.get(prompt, 0))
    return [
        reward if is_complete else min(reward, lowest.get(prompt, reward))
        for prompt, reward, is_complete in zip(prompts, rewards, complete, strict=True)
    ]


class _Trainer(GRPOTrainer):
    def __init__(self, setup: trl_run.Setup, end_tokens: list[int], **arguments: Any) -> None:
        self._setup, self._end_tokens = setup, end_tokens
        self._length = _answer_length(setup.work)
        super().__init__(setup.peft, **arguments)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [self._setup.work.data.cases[int(number)].prompt for number in prompts], None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any, **options: Any) -> Any:
        setup, job = self._setup, self._setup.work.job
        if job.computation == "fast":
            answers = continuous.complete(
                setup.model.eval(),
                prompt_ids,
                self._length,
                self._end_tokens,
                setup.group.device,
                temperature=job.temperature,
                slots=len(prompt_ids),
            )
            setup.model.train()
            if answers is not None:
                return answers, None, None
        return super()._generate_single_turn(prompt_ids, *others, **options)


class _FastTrainer(_Trainer, FastSteps):
    def __init__(self, fast: FastGradient, *others: Any, **arguments: Any) -> None:
        self._fast = fast
        super().__init__(*others, **arguments)

    def take_gradient(self, batches: tuple[Batch, ...]) -> Tensor:
        """Each answer is trained on once, by the weights that sampled it, so TRL's clipping never acts."""
        # An answer that scores at its group's mean adds nothing, and is left out.
        answers = [(row, advantage) for batch in batches for row, advantage in _answers(batch) if advantage]
        rows, advantages = [row for row, _ in answers], {id(row): advantage for row, advantage in answers}
        labels_per_worker = max(1, int(batches[0]["num_items_in_batch"])) / self._setup.group.size

        def split(tokens: int) -> Iterator[MicroBatch]:
            for some in packing.split(rows, tokens):
                shares = [advantages[id(row)] / labels_per_worker for row in some]
                yield MicroBatch(some, partial(_loss, shares, [count_labels([row]) for row in some]))

        return self._fast.take(rows, split, self.temperature)


def _loss(shares: list[float], labels: list[int], losses: Tensor) -> Tensor:
    """TRL's loss for a token is minus its advantage times a ratio of probabilities. That ratio's value is 1."""
    ratios = losses.new_tensor(labels) - (losses - losses.detach())
    return -(losses.new_tensor(shares) * ratios).sum()


def _answers(batch: Batch) -> Iterator[tuple[Example, float]]:
    """Yields each sampled answer with its prompt, without TRL's padding, and its advantage."""
    prompts, answers = (
        [
            ids[mask.bool()].tolist()
            for ids, mask in zip(batch[f"{part}_ids"].cpu(), batch[f"{part}_mask"].cpu(), strict=True)
        ]
        for part in ("prompt", "completion")
    )
    return zip(map(_row, prompts, answers), batch["advantages"].tolist(), strict=True)


def _answer_length(work: Assignment) -> int:
    return work.job.max_new_tokens or usual_length(case.expected_tokens for case in largest(work.data.cases))


def _longest_row(work: Assignment) -> Example:
    """The longest prompt, with its own tokens in place of the longest answer that may be sampled."""
    prompt = max((case.prompt for case in largest(work.data.cases)), key=len)
    return _row(prompt, np.resize(prompt, _answer_length(work)).tolist())


def _row(prompt: list[int], answer: list[int]) -> Example:
    return Example(np.array([*prompt, *answer], np.int32), np.arange(len(prompt) + len(answer)) >= len(prompt))


def _trainer(setup: trl_run.Setup) -> GRPOTrainer:
    """TRL is given each row's number as its prompt. The rows have their tokens already: those that `check` showed."""
    job, cases, score = setup.work.job, setup.work.data.cases, setup.work.reward
    assert score, "the checks refuse GRPO without a scorer"

    reader = generation.AnswerReader(setup.model, setup.tokenizer, job.chat_template_kwargs)

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        # TRL's own text of a completion has lost its special tokens, and keeps the template's markers that are words.
        answers = [reader.read(ids) for ids in completion_ids]
        scores = [score(answer.text, cases[int(number)].row) for number, answer in zip(prompts, answers, strict=True)]
        complete = [answer.is_complete for answer in answers]
        return [*without_runaways(prompts, without_failures(prompts, scores), complete)]

    setup.model.generation_config.eos_token_id = reader.end_tokens
    config = setup.config(
        GRPOConfig,
        setup.rows * job.generations,
        setup.longest,
        num_generations=job.generations,
        max_completion_length=_answer_length(setup.work),
        temperature=job.temperature,
        disable_dropout=True,
        shuffle_dataset=False,
    )
    # All epochs as one, since TRL's own shuffle would give a resumed run the first epoch's order again.
    needed = config.max_steps * setup.rows * setup.group.size
    epochs = range(math.ceil(needed / len(cases)))
    order = np.concatenate([epoch_order(len(cases), job.seed, epoch) for epoch in epochs])
    build = partial(_FastTrainer, setup.fast) if setup.fast else _Trainer
    return build(
        setup,
        reader.end_tokens,
        reward_funcs=reward,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": list(map(str, order[:needed]))}),
        processing_class=setup.tokenizer,
        callbacks=[_StopWithoutRewardVariance(setup.rows * setup.group.size)],
    )


class _StopWithoutRewardVariance(TrainerCallback):
    """Where all of a prompt's answers score the same, there is nothing to learn from."""

    def __init__(self, rows_per_step: int) -> None:
        self._rows_per_step = rows_per_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        rows = state.global_step * self._rows_per_step
        if not logs or "reward" not in logs or (rows < ROWS_BEFORE_GIVING_UP and state.global_step < state.max_steps):
            return
        if all(entry.get("frac_reward_zero_std", 1) == 1 for entry in state.log_history):
            raise JobError(
                f"in {rows:,} rows, no answer scored differently from the others to its prompt (the mean reward is "
                f"{logs['reward']:.3g}), so GRPO has nothing to learn from. If the task is too hard, --start-from a "
                "short lora run, or add a scorer that gives partial credit. If it is too easy, raise --temperature."
            )
