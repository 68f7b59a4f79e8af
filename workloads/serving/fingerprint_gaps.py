"""Measures how far a server's log-probabilities are from a fingerprint's, and says what that means. Pure functions."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from workloads.artifacts.fingerprint import PART_OF_A_CHARACTER, Fingerprint, Probe, TopTokens

Precision = Literal["fp32", "fp16", "bf16", "quantized"]

LIMITS: dict[str, float] = {"fp32": 0.02, "fp16": 0.04, "bf16": 0.2, "quantized": 1.2}
"""How much of a gap, in nats, the rounding in each precision may explain.
docs/verification.md has the measurements from which they were set."""

# One of two gaps is clearly the smaller if it is below this share of the other. Rounding alone never does that.
_CLEARLY_SMALLER = 0.6


class Cause(StrEnum):
    """The likely reason why a server does not answer as a result does."""

    BASE_MODEL = auto()
    OTHER_WEIGHTS = auto()
    OTHER_PROMPT = auto()


class Token(NamedTuple):
    """A token as a server reports it. Few servers give the id."""

    text: str
    logprob: float
    id: int | None = None


class Step(NamedTuple):
    """One position of a server's answer."""

    chosen: Token
    top: list[Token]


class Answer(NamedTuple):
    """A server's greedy answer to a probe, with whatever it says about the prompt that it built."""

    steps: list[Step]
    prompt_ids: list[int] | None = None
    prompt_length: int | None = None


@dataclass(frozen=True)
class Comparison:
    """How a server's answers compare with a fingerprint.

    A gap is the mean absolute difference, in nats, between the log-probabilities of the likeliest tokens.
    """

    cause: Cause | None
    """None if the server serves the result."""
    gap: float
    base_gap: float
    """The gap to the base model alone."""
    limit: float
    positions: int
    """How many tokens of the answers were compared."""
    prompt_difference: str | None = None
    """How the server's prompt differs from the trained one, if the server shows that."""

    @property
    def passed(self) -> bool:
        """Whether the server serves the result."""
        return self.cause is None

    @property
    def rules_out_base(self) -> bool:
        """Whether the server is clearly nearer to the result than to its base model."""
        return self.gap < _CLEARLY_SMALLER * self.base_gap

    @property
    def is_conclusive(self) -> bool:
        """Whether it has passed where neither the base model nor another adapter of the same task would."""
        return self.passed and self.rules_out_base and self.limit < LIMITS["quantized"]

    def to_json(self) -> dict[str, Any]:
        """Returns the fields and the properties."""
        verdicts = {"passed": self.passed, "conclusive": self.is_conclusive, "rules_out_base": self.rules_out_base}
        return verdicts | vars(self)

    def __str__(self) -> str:
        figures = (
            f"Over {self.positions} tokens, its log-probabilities are {self.gap:.3f} from the result's "
            f"(the limit is {self.limit:g}) and {self.base_gap:.3f} from the base model's."
        )
        match self.cause:
            case Cause.OTHER_PROMPT:
                return f"The likely cause is another prompt: {self.prompt_difference}."
            case Cause.BASE_MODEL:
                return f"The likely cause is that it runs the base model alone. {figures}"
            case Cause.OTHER_WEIGHTS:
                return f"The likely cause is other weights. {figures}"
        if not self.rules_out_base:
            return f"{figures} At this precision the result is too near its base model to be told from it for certain."
        if self.limit >= LIMITS["quantized"]:
            return f"{figures} At this limit another adapter of the same task, or a faulty conversion, may pass too."
        return figures


def compare(fingerprint: Fingerprint, answers: Sequence[Answer], precision: Precision) -> Comparison:
    """Compares a server's answers with a fingerprint.

    Args:
        fingerprint: The result's fingerprint.
        answers: One for each of its probes. At least one has a step.
        precision: What the server computes in.
    """
    pairs = list(zip(fingerprint.probes, answers, strict=True))
    gaps = [each for probe, answer in pairs for each in _gaps_along(fingerprint, probe, answer.steps)]
    gap, base_gap = map(statistics.fmean, zip(*gaps, strict=True))
    # The server and the fingerprint round independently, so their errors add up as variances do.
    limit = round(math.hypot(LIMITS[precision], LIMITS[fingerprint.precision]), 2)
    difference = next(filter(None, (_prompt_difference(*pair) for pair in pairs)), None)
    cause = None
    if difference:
        cause = Cause.OTHER_PROMPT
    elif base_gap < _CLEARLY_SMALLER * gap and base_gap <= limit:
        cause = Cause.BASE_MODEL
    elif not gap <= limit:
        cause = Cause.OTHER_WEIGHTS
    return Comparison(cause, gap, base_gap, limit, len(gaps), difference)


def _prompt_difference(probe: Probe, answer: Answer) -> str | None:
    trained, served = probe.prompt.ids, answer.prompt_ids
    length = len(served) if served else answer.prompt_length
    if length and length != len(trained):
        return f"the server makes {length:,} tokens of a row that had {len(trained):,} in training"
    if served and served != trained:
        first = next(index for index, token in enumerate(served) if token != trained[index])
        return f"token {first + 1} of a row has the id {served[first]} there, and had {trained[first]} in training"
    return None


def _gaps_along(fingerprint: Fingerprint, probe: Probe, steps: Sequence[Step]) -> Iterator[tuple[float, float]]:
    """Yields the gaps to the result and to its base, until the server's answer has left the fingerprint's."""
    position = 0
    for step in steps:
        position = _after_unreported_tokens(fingerprint, probe, position, step.chosen)
        top = probe.top[position]
        yield _gap(fingerprint, step.top, top), _gap(fingerprint, step.top, probe.base_top[position])
        if _identify(fingerprint, step.chosen, top) != probe.answer[position] or position + 1 == len(probe.answer):
            return
        position += 1


def _after_unreported_tokens(fingerprint: Fingerprint, probe: Probe, position: int, chosen: Token) -> int:
    """llama-server reports only the last of the tokens that make up one character, and Ollama no special token."""
    for later in range(position, len(probe.answer)):
        if _identify(fingerprint, chosen, probe.top[later]) == probe.answer[later]:
            return later
        token = probe.answer[later]
        if not (token in fingerprint.special_tokens or PART_OF_A_CHARACTER in fingerprint.tokens.get(token, "")):
            break
    return position


def _gap(fingerprint: Fingerprint, served: Sequence[Token], stored: TopTokens) -> float:
    """The mean difference over both sides' likeliest tokens. One that a side lacks is at most as likely as its last."""
    known = [(_identify(fingerprint, token, stored), token.logprob) for token in served]
    least_stored, least_served = min(stored.values()), min(token.logprob for token in served)
    differences = [
        max(logprob - least_stored, 0) if token is None else abs(logprob - stored[token]) for token, logprob in known
    ]
    likeliest = sorted(stored, key=stored.__getitem__, reverse=True)[: len(served)]
    unserved = set(likeliest) - {token for token, _ in known}
    return statistics.fmean(differences + [max(stored[token] - least_served, 0) for token in unserved])


def _identify(fingerprint: Fingerprint, token: Token, stored: TopTokens) -> int | None:
    """Returns the id in `stored` that a server's `token` stands for. Of several that print alike, the nearest."""
    if token.id is not None:
        return token.id if token.id in stored else None
    text = token.text.replace(PART_OF_A_CHARACTER, "")
    alike = [each for each in stored if text in _spellings(fingerprint, each)]
    return min(alike, key=lambda each: abs(stored[each] - token.logprob), default=None)


def _spellings(fingerprint: Fingerprint, token: int) -> set[str]:
    """A SentencePiece token that is decoded alone loses its space, and some servers print no special token."""
    text = fingerprint.tokens.get(token, "").replace(PART_OF_A_CHARACTER, "")
    return {text, text.removeprefix(" "), *([""] if token in fingerprint.special_tokens else [])}
