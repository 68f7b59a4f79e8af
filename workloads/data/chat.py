"""Writes each answer of a conversation after the very prompt that a server would build for it, and reads answers back.

A finished conversation often differs from the prompt with the answer added: templates drop earlier reasoning, or open
the reasoning only while prompting. So the prompt is always rendered as a prompt, and only the answer's part, its
completion, is taken from the finished conversation.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from workloads.data import reasoning
from workloads.data.chat_template import ANSWER, CALL, MARK, QUESTION, REASONING, TOOLS, ChatTemplate, unescape_marks
from workloads.data.conversation import Conversation, Message
from workloads.data.faults import BadRow
from workloads.data.tokenizer import Vocabulary
from workloads.errors import InputError

_TYPED_REASONING = re.compile(r"\s*<think>\s*(\S.*?)\s*</think>\s*(.*)", re.DOTALL)
_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class Text(NamedTuple):
    """A conversation up to one of its answers."""

    text: str
    trained: list[tuple[int, int]]
    """Where each completion starts and ends, in characters. All before a completion is its prompt."""
    is_corrected: bool = False
    """Whether the template's finished conversation needed a correction that release 0.1 did not make."""


class Chat:
    """Turns conversations into training text, and a model's output into answers.

    Args:
        vocabulary: The model's tokenizer and chat template.
        arguments: The job's chat_template_kwargs.

    Attributes:
        template: What renders the conversations.
        end_tokens: The tokens with which training ends an answer or a tool call.

    Raises:
        InputError: The template cannot write a text answer, or never reads one of `arguments`.
    """

    def __init__(self, vocabulary: Vocabulary, arguments: Mapping[str, Any] | None = None) -> None:
        if not (vocabulary.eos_token or vocabulary.template):
            raise InputError("model: it has neither a chat template nor an end token. Use a causal language model.")
        self.template = ChatTemplate(vocabulary.template, vocabulary.special_tokens, arguments or {})
        try:
            self._ending = _Ending(self.template, vocabulary)
            plain = self._complete([QUESTION], ANSWER, []).text
        except BadRow as problem:
            raise InputError(f"model: {problem}. Correct its chat_template.jinja.") from None
        endings = [plain, self._probe(CALL, TOOLS)]
        self.end_tokens = list(dict.fromkeys(filter(None, map(self._ending.last_token_of, endings))))

        # What surrounds an answer and is no part of it, such as gpt-oss's channel.
        before, _, after = reasoning.split(plain, reasoning.KNOWN_MARKERS)[2].partition(MARK)
        self._answer_prefix, self._answer_suffix = before.strip(), self._without_end_token(after).strip()
        # After a tool's result, some templates leave it to the model to open its own turn.
        asked, prompt = (self.template.render([QUESTION], [], as_prompt=each) for each in (False, True))
        header = prompt.removeprefix(asked).strip()
        self._turn_header = header if self._ending.first_token_of(header) else ""
        self._notations = list(reasoning.KNOWN_MARKERS)
        if len(parts := self._probe(ANSWER | REASONING, []).split(MARK)) == 3:
            start, end = parts[0].strip(), parts[1].strip().removesuffix(self._answer_prefix).strip()
            self._notations += [reasoning.Markers(start, end)] if start and end else []

    def texts(self, conversation: Conversation) -> list[Text]:
        """Returns the texts that train each answer of `conversation` once.

        That is one text, unless the template rewrites earlier turns, as Qwen3's drops their reasoning. Then each answer
        that it would rewrite gets a text of its own.

        Raises:
            BadRow: The template refuses the conversation, or would lose a part of it.
        """
        messages, answers = self._messages(conversation), conversation.answers
        texts: list[Text] = []
        for index in reversed(answers):
            prompt, completion, is_corrected = self._complete(messages[:index], messages[index], conversation.tools)
            text = prompt + completion
            if not (texts and texts[-1].text.startswith(text)):
                texts.append(Text(text, []))
            texts[-1].trained.insert(0, (len(prompt), len(text)))
            if is_corrected:
                texts[-1] = texts[-1]._replace(is_corrected=True)
        for message in messages[: answers[-1]]:
            if message["role"] != "assistant" and not _holds(texts[0].text, message["content"]):
                raise BadRow(f"the model's chat template leaves out a {message['role']} turn; merge it into another")
        return texts[::-1]

    def prompt(self, conversation: Conversation) -> str:
        """Returns the prompt for a conversation that waits for its answer. Raises BadRow if the template refuses it."""
        return self.template.render(self._messages(conversation), conversation.tools, as_prompt=True)

    def read_answer(self, completion: str) -> str:
        """Returns the answer in `completion`, without the template's own markers around it.

        Any reasoning comes first, and ends with </think>. Tool calls stay as the model wrote them.
        """
        completion = self._without_end_token(completion.strip()).removeprefix(self._turn_header).strip()
        markers, thought, answer = reasoning.split(completion, self._notations)
        if thought and markers == reasoning.THINK:
            return completion.removesuffix(self._answer_suffix).strip()
        answer = answer.removeprefix(self._answer_prefix).removesuffix(self._answer_suffix).strip()
        return reasoning.in_think_tags(thought, answer) if thought else answer

    def _messages(self, conversation: Conversation) -> list[Message]:
        messages = [_for_templates(message) for message in conversation.messages]
        return messages if "reasoning" in self.template.missing else list(map(_with_reasoning_apart, messages))

    def _complete(self, history: list[Message], answer: Message, tools: list[Any]) -> "_Completion":
        """The prompt for `history`, and what the model is to write after it."""
        prompt = self.template.render(history, tools, as_prompt=True)
        opened, is_turned_off = reasoning.opened_by(prompt), reasoning.is_turned_off_by(prompt)
        if opened or is_turned_off:
            answer = answer | {"content": _EMPTY_REASONING.sub("", answer["content"])}
        if is_turned_off and (answer.get("reasoning_content") or _TYPED_REASONING.match(answer["content"])):
            raise BadRow(f"an answer has reasoning, which the model's prompt turns off; {self._how_to_reason()}")

        finished, calls = self.template.render([*history, answer], tools), answer.get("tool_calls", [])
        if calls[1:] and finished == self.template.render([*history, answer | {"tool_calls": calls[:-1]}], tools):
            raise BadRow(
                "the model's chat template keeps only one tool call of a turn; put each call's result before the next"
            )
        direct = _after(prompt, finished, answer)
        text = self._realigned(_shortened(history), answer, tools) if direct is None else direct
        if opened:
            text = _with_reasoning_closed(prompt, text, opened)
        ended, has_new_ending = self._ending.apply(text, is_call=bool(calls))
        return _Completion(prompt, ended, has_new_ending or text != direct)

    def _realigned(self, history: list[Message], answer: Message, tools: list[Any]) -> str:
        """The completion, for a template whose finished conversation does not begin with its prompt."""
        prompt = self.template.render(history, tools, as_prompt=True)
        finished = self.template.render([*history, answer], tools)
        if (text := _after(prompt, finished, answer)) is not None:  # only the earlier turns differed
            return text
        thought, has_place_for_it = answer.get("reasoning_content"), "reasoning" not in self.template.missing
        if reasoning.opened_by(prompt) and has_place_for_it and not thought:
            # Given some reasoning, the template shows how it closes what the prompt opened.
            reasoned = self.template.render([*history, answer | REASONING], tools)
            if (text := _after(prompt, reasoned, answer)) is not None:
                return text.replace(MARK, "", 1)

        before_an_answer = self.template.render([*history, ANSWER], tools).partition(MARK)[0]
        header = os.path.commonprefix([before_an_answer, finished])  # noqa: RUF071 - these are texts, not paths
        text = finished[len(header) :]
        if not _holds_answer(text, answer) and not (thought and has_place_for_it):
            # DeepSeek-R1's template strips the reasoning even from the last turn.
            typed = reasoning.in_think_tags(thought, answer["content"]) if thought else answer["content"]
            if stripped := re.match(r".*</think>\s*", typed, re.DOTALL):
                text = stripped[0] + text.lstrip()
        if not _holds(text, answer["content"]):
            raise BadRow("the model's chat template leaves out an answer's text; remove any beside a tool call")
        if not _holds_answer(text, answer):
            raise BadRow("the model's chat template leaves out an answer's reasoning; remove it")
        return header[len(prompt) :] + text if header.startswith(prompt) else text

    def _how_to_reason(self) -> str:
        for name in self.template.argument_names():
            if "think" in name:
                prompt = self.template.render([QUESTION], [], as_prompt=True, **{name: True})
                if not reasoning.is_turned_off_by(prompt):
                    return f"set {name}=true in chat_template_kwargs, or remove the reasoning"
        return "remove the reasoning"

    def _probe(self, answer: Message, tools: list[Any]) -> str:
        try:
            return self._complete([QUESTION], answer, tools).text
        except BadRow:
            return ""

    def _without_end_token(self, text: str) -> str:
        return next((text.removesuffix(token) for token in self.end_tokens if text.endswith(token)), text)


class _Completion(NamedTuple):
    prompt: str
    text: str
    is_corrected: bool


class _Ending:
    """Ends a completion with the token at which the model is to stop, and nothing that it would never write."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        added = vocabulary.tokenizer.get_added_tokens_decoder().values()
        self._added = sorted((token.content for token in added if token.content.strip()), key=len, reverse=True)
        self._eos = vocabulary.eos_token
        _, shown, after = template.render([QUESTION, ANSWER], []).rpartition(MARK)
        if not shown:
            raise InputError("model: its chat template leaves out answers given as text. Use a model for text.")
        try:
            continued = template.render([QUESTION, ANSWER, QUESTION], [], as_prompt=True).rpartition(MARK)[2]
        except BadRow:  # the template takes only one turn
            continued = ""

        self._end_of_turn = self.first_token_of(after) or self._eos
        control = [token.content for token in added if token.special]
        self._closers = tuple(filter(None, [self._end_of_turn, self._eos, *control]))
        # Cohere's ends every turn with two tokens. Phi-3's adds the second only at the end of the text.
        self._eos_ends_every_turn = self._end_of_turn != self._eos and continued.startswith(after.rstrip())
        # Some templates add the generation prompt whether or not it is asked for.
        surplus = after.lstrip().removeprefix(self._end_of_turn)
        is_prompt = surplus.strip() and template.render([QUESTION], [], as_prompt=True).endswith(surplus)
        self._surplus = surplus if is_prompt else ""

        # In GLM's template nothing ends a turn: the model stops by writing the marker of the next one.
        self._has_no_end_of_turn = not after.strip()
        next_turn = self.first_token_of(continued)
        self._after_answer = self._after_call = next_turn if next_turn in vocabulary.stop_tokens else self._eos
        if self._has_no_end_of_turn and "tools" not in template.missing:
            next_result = self._marker_of_a_result(template)
            if next_result in control and next_result != next_turn:
                self._after_call = next_result

    def apply(self, text: str, *, is_call: bool) -> tuple[str, bool]:
        """Returns the completion `text` with its ending, and whether release 0.1 ended it otherwise."""
        if self._has_no_end_of_turn:
            marker = self._after_call if is_call else self._after_answer
            if marker and text.rstrip().endswith(marker):
                return text.rstrip(), False
            return text + marker, marker != self._eos or text.rstrip().endswith(self._closers)
        ended = text.removesuffix(self._surplus).rstrip()
        without_eos = ended.removesuffix(self._eos).rstrip()
        if without_eos.endswith(self._end_of_turn):
            if self._eos_ends_every_turn:
                return ended, ended != without_eos
            return without_eos, bool(self._surplus)
        return (ended if ended.endswith(self._closers) else text + self._eos), bool(self._surplus)

    def last_token_of(self, text: str) -> str:
        """Returns the added token with which `text` ends, or an empty string."""
        return next((token for token in self._added if text.endswith(token)), "")

    def first_token_of(self, text: str) -> str:
        """Returns the added token with which `text` begins, after any white space, or an empty string."""
        return next((token for token in self._added if text.lstrip().startswith(token)), "")

    def _marker_of_a_result(self, template: ChatTemplate) -> str:
        result = {"role": "tool", "content": "!", "tool_call_id": CALL["tool_calls"][0]["id"], "name": "f"}
        try:
            alone, answered = (
                unescape_marks(template.render([QUESTION, CALL, *more], TOOLS)).rpartition(MARK)[2]
                for more in ([], [result])
            )
        except BadRow:
            return ""
        return self.first_token_of(answered.removeprefix(alone))


def _after(prompt: str, finished: str, answer: Message) -> str | None:
    """What `finished` adds to `prompt`, if it begins with the prompt and adds the whole answer."""
    text = finished[len(prompt) :]
    return text if finished.startswith(prompt) and _holds_answer(text, answer) else None


def _shortened(history: list[Message]) -> list[Message]:
    """A history after which an answer is written in the same way, and that has nothing for a template to rewrite."""
    if history[-1]["role"] != "tool":
        return [QUESTION]
    caller = max((index for index, turn in enumerate(history) if turn["role"] != "tool"), default=0)
    call = {key: value for key, value in history[caller].items() if key not in REASONING}
    return [QUESTION, call | {"content": ""}, *history[caller + 1 :]]


def _with_reasoning_closed(prompt: str, text: str, markers: reasoning.Markers) -> str:
    """The completion `text`, fitted to a prompt that has written the start of the reasoning."""
    space = prompt[len(prompt.rstrip()) :]
    if text.lstrip().startswith(markers.start):
        text = text.lstrip().removeprefix(markers.start).removeprefix(space)
    return text if markers.end in text else f"{space}{markers.end}{markers.after_end}{text}"


def _holds_answer(text: str, answer: Message) -> bool:
    return _holds(text, answer["content"]) and _holds(text, answer.get("reasoning_content") or "")


def _holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`. Templates may change its spacing, or write it as JSON."""
    if part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text:
        return True
    return "".join(part.split()) in "".join(text.split())


def _for_templates(message: Message) -> Message:
    message = message | {"content": message["content"] or ""}
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    if "tool_calls" in message:
        message["tool_calls"] = [
            call
            | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"], strict=False)}}
            for call in message["tool_calls"]
        ]
    return message


def _with_reasoning_apart(message: Message) -> Message:
    """Moves reasoning that was typed into an answer to the fields that templates read."""
    found = message["role"] == "assistant" and "thinking" not in message and _TYPED_REASONING.match(message["content"])
    return message | {"reasoning_content": found[1], "thinking": found[1], "content": found[2]} if found else message
