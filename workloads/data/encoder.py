"""From rows to tokens and labels, in batches."""

import bisect
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Encoding

from workloads.data import tokenizer
from workloads.data.chat import Chat, Text
from workloads.data.conversation import Conversation
from workloads.data.example import Example
from workloads.data.faults import BadRow, Faults, Place
from workloads.data.reading import Row
from workloads.errors import InputError
from workloads.job.source import Source

BATCH_CHARACTERS = 250_000
MANY_ANSWERS = 32


class Encoder:
    """Rows that the model cannot take go to `bad`, and those over the length limit to `long`."""

    def __init__(self, model: Path, source: Source, bad: Faults) -> None:
        vocabulary = tokenizer.load(model)
        self._tokenizer, self._source = vocabulary.tokenizer, source
        added = self._tokenizer.get_added_tokens_decoder().values()
        self.chat = Chat(vocabulary.templates, vocabulary.special_tokens, {t.content: t.special for t in added})
        self._control = re.compile("|".join(re.escape(t.content) for t in added if t.special).encode() or b"(?!)")
        self.context = _context_of(model)
        self.limit = min(source.max_length, self.context or source.max_length)
        self.bad, self.long = bad, Faults()
        self.long.rows = bad.rows
        self.longest = 0
        self.counts: Counter[str] = Counter()
        """Rows that were kept, that were cut, that became several examples, that spell a control token, and that have
        something that the template has no place for."""

    def batches(self, rows: Iterable[Row]) -> Iterator[list[Example]]:
        batch: list[tuple[Place, list[Text]]] = []
        size = 0
        for row in rows:
            try:
                texts = self.chat.texts(self._trimmed(row.conversation))
            except BadRow as problem:
                self.bad.add(row.place, str(problem))
                continue
            self.counts.update(self.chat.has_no_place_for(row.conversation))
            self.counts["control"] += bool(self._control.search(row.serialised))
            batch.append((row.place, texts))
            size += sum(len(text.text) for text in texts)
            if size > BATCH_CHARACTERS:
                yield self._encode(batch)
                batch, size = [], 0
        yield self._encode(batch)

    def pieces(self, example: Example) -> list[tuple[str, bool]]:
        """The example as text, in stretches that are trained or not."""
        pieces, done = [], ""
        for end in [*(np.flatnonzero(np.diff(example.trained)) + 1), len(example.ids)]:
            text = self._tokenizer.decode(example.ids[:end].tolist(), skip_special_tokens=False)
            pieces.append((text[len(done) :], bool(example.trained[end - 1])))
            done = text
        return pieces

    def _trimmed(self, conversation: Conversation) -> Conversation:
        """Each answer costs a rendering of all before it, so those far past the limit are passed over. The last stays,
        and gives the row's length."""
        answers = conversation.answers
        if len(answers) <= MANY_ANSWERS:
            return conversation

        def learning(wanted: list[int]) -> Conversation:
            turns = conversation.messages[: wanted[-1] + 1]
            messages = [turn if index in wanted else turn | {"weight": 0} for index, turn in enumerate(turns)]
            return dataclasses.replace(conversation, messages=messages)

        def length(answer: int) -> int:
            return len(self._tokenizer.encode(self.chat.texts(learning([answer]))[0].text, add_special_tokens=False))

        within = bisect.bisect_right(answers, self.limit, key=length)
        return learning([*answers[: within + 1], answers[-1]])

    def _encode(self, batch: list[tuple[Place, list[Text]]]) -> list[Example]:
        # The template has written any start token already.
        flat = [text.text for _, texts in batch for text in texts]
        encodings = iter(self._tokenizer.encode_batch(flat, add_special_tokens=False))
        examples = []
        for place, texts in batch:
            kept = self._within_limit(place, [_labelled(next(encodings), text) for text in texts])
            self.counts["kept"] += bool(kept)
            self.counts["several"] += len(kept) > 1
            examples += kept
        return examples

    def _within_limit(self, place: Place, examples: list[Example]) -> list[Example]:
        length = max(len(example.ids) for example in examples)
        self.longest = max(self.longest, length)
        if length <= self.limit:
            return examples
        cut = [Example(ids[: self.limit], trained[: self.limit]) for ids, trained in examples]
        cut = [example for example in cut if example.trained.any()]
        problem = f"{length:,} tokens, over the limit of {self.limit:,}"
        if not cut:
            problem += "; the prompt alone fills that, so cutting would leave nothing to learn"
        if self._source.long_rows != "cut":
            self.long.add(place, problem)
            return []
        if cut:
            self.counts["cut"] += 1
        else:
            self.bad.add(place, f"{problem}; raise --max-length")
        return cut


def _labelled(encoding: Encoding, text: Text) -> Example:
    """The whole text is tokenised at once, as it is in use. A token that straddles a boundary is the assistant's."""
    ids = np.array(encoding.ids, np.int32)
    trained = np.zeros(len(ids), bool)
    tokens = range(len(ids))

    def span(token: int) -> tuple[int, int]:
        return encoding.token_to_chars(token) or (0, 0)

    for start, end in text.trained:
        # Some tokenizers trim the offsets of a token that is only spaces, to an empty range at its end.
        first = bisect.bisect_right(tokens, start, key=lambda token: span(token)[1])
        last = bisect.bisect_left(tokens, end, key=lambda token: span(token)[0])
        trained[max(first, 1) : last] = True
    return Example(ids, trained)


def config_of(model: Path) -> dict:
    """config.json, with the language model's part on top where the model has several."""
    try:
        config = json.loads((model / "config.json").read_bytes())
        return config | (config.get("text_config") or {})
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"model: {model / 'config.json'} cannot be read ({error}). Copy it again.") from None


def _context_of(model: Path) -> int | None:
    """The most tokens that the model takes. Scaled positions reach beyond the figure in the config."""
    config = config_of(model)
    scaled = (config.get("rope_scaling") or config.get("rope_parameters") or {}).get("factor")
    return None if scaled else config.get("max_position_embeddings") or config.get("n_positions")
