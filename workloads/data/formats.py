"""Recognises a row's format by its fields, and makes a conversation of it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from workloads.data.conversation import Conversation, Message
from workloads.data.faults import BadRow, quoted
from workloads.data.messages import Tags, linked, refuse_media, tools_of, turns_of
from workloads.data.template import Template
from workloads.data.values import fields_of, is_blank, list_of, refuse_misspelt, text_of, unpacked
from workloads.errors import did_you_mean
from workloads.job.source import Source

SPELLINGS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt"),
    "query": ("input",),
    "response": ("output", "completion", "response"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "response_j"),
    "rejected": (
        *("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
        *("non_preferred", "dispreferred", "response_k"),
    ),
}
"""The parts of a row, under LLaMA-Factory's names for them, and the columns that each may come in."""

_USE_TEMPLATES = 'say which to use, as in --prompt "{question}" --response "{answer}"'
_TURNS_AS_JSON = re.compile(r'\s*(\[\s*)?\{.*"(role|from|messages)"\s*:', re.DOTALL)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Naming:
    """What dataset_info.json says of a file."""

    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Tags = field(default_factory=Tags)


class Format:
    """Reads one file's rows."""

    def __init__(self, source: Source, naming: Naming) -> None:
        self._tags = naming.tags
        self._named = set(naming.columns.values())
        self._spellings = {
            part: (naming.columns[part],) if part in naming.columns else tuple(n for n in names if n not in self._named)
            for part, names in SPELLINGS.items()
        }
        if "response" in naming.columns and not naming.columns.keys() & {"messages", "chosen"}:
            self._spellings |= {"messages": (), "chosen": (), "rejected": ()}
        self._optional = {
            naming.columns[part] for part in ("query", "system", "history", "tools") if part in naming.columns
        }
        given = {"prompt": source.prompt, "response": source.response, "system": source.system}
        self._templates = {part: Template(text, f"--{part}") for part, text in given.items() if text is not None}
        self.unused: set[str] = set()
        """The columns that held something and were not read."""

    def lacks(self, columns: Collection[str]) -> str | None:
        """Why rows with these columns cannot be read, if they cannot."""
        for template in self._templates.values():
            if problem := template.lacks(columns):
                return problem
        for name in self._optional:
            if name not in columns and (fix := did_you_mean(name, set(columns) - self._named)):
                return f"dataset_info.json names {quoted(name)}, which is not a column{fix}"
        has = {part for part, names in self._spellings.items() if any(name in columns for name in names)}
        if "prompt" in self._templates or has & {"messages", "chosen", "rejected"}:
            return None
        if "response" in has and has & {"prompt", "query"}:
            return None
        listed = ", ".join(map(quoted, list(columns)[:20])) or "none"
        if "response" in has or "prompt" in has:
            wanted = self._spellings["prompt" if "response" in has else "response"]
            return (
                f"{' or '.join(map(quoted, wanted))} is missing among the columns {listed}; add it, or {_USE_TEMPLATES}"
            )
        return f"no known format has the columns {listed}; {_USE_TEMPLATES}"

    def conversation(self, record: Any) -> Conversation:
        fields = {"messages": record} if isinstance(record, list) else fields_of(record, "the row")
        if problem := self.lacks(fields):
            lists = [name for name, value in fields.items() if isinstance(value, list) and _are_rows(value, self.lacks)]
            raise BadRow(f"the rows are inside {quoted(lists[0])}; save that list alone" if lists else problem)
        row = _Row(fields, self._spellings, self._tags)
        conversation = self._from_templates(row) if "prompt" in self._templates else self._recognised(row)
        read = row.read.union(*(template.columns for template in self._templates.values()))
        if len(self.unused) < 20:
            self.unused.update(name for name in fields.keys() - read if not is_blank(fields[name]))
        return conversation

    def _from_templates(self, row: "_Row") -> Conversation:
        messages = []
        for part, role in (("prompt", "user"), ("response", "assistant")):
            template = self._templates[part]
            if not (text := template.fill(row.fields)).strip():
                raise BadRow(f"{' and '.join(map(quoted, template.columns)) or f'--{part}'} is empty; fill it in")
            messages.append({"role": role, "content": text})
        return Conversation(self._with_system("", messages, row))

    def _recognised(self, row: "_Row") -> Conversation:
        refuse_media(row.fields)
        _refuse_what_would_be_lost(row, self._named)
        chosen: list[Message] = []
        rejected: list[Message] = []
        if row.has("chosen") or row.has("rejected") or not (row.holds("messages") or row.holds("response")):
            messages, chosen, rejected = _pair(row)
        else:
            messages = _opening(row)
            if not row.has("messages") or (row.has("response") and messages[-1]["role"] != "assistant"):
                messages += row.turns("response", "assistant")
        messages = self._with_system(row.text("system"), messages, row)
        conversation = Conversation(
            messages=linked(messages),
            tools=tools_of(row.take("tools")),
            chosen=linked(messages + chosen)[len(messages) :] if chosen else [],
            rejected=linked(messages + rejected)[len(messages) :] if rejected else [],
        )
        if not chosen and not conversation.answers:
            raise BadRow(f'"{row.name("messages")}" has no assistant turn to learn from; add one after the user\'s')
        if not chosen and messages[-1]["role"] in ("user", "system"):
            raise BadRow(f'"{row.name("messages")}" ends with a {messages[-1]["role"]} turn; answer it or remove it')
        return conversation

    def _with_system(self, system: str, messages: list[Message], row: "_Row") -> list[Message]:
        if messages[0]["role"] == "system":
            if system.strip() and system.strip() != messages[0]["content"].strip():
                raise BadRow(f'"{row.name("system")}" differs from the system turn; keep one')
            return messages
        if not system.strip() and "system" in self._templates:
            system = self._templates["system"].fill(row.fields)
        return [{"role": "system", "content": system}, *messages] if system.strip() else messages


class _Row:
    """A row's fields, looked up by the part that they play."""

    def __init__(self, fields: dict[str, Any], spellings: Mapping[str, tuple[str, ...]], tags: Tags) -> None:
        self.fields, self.spellings, self.tags = fields, spellings, tags
        self.read: set[str] = set()

    def holds(self, part: str) -> bool:
        return any(name in self.fields for name in self.spellings[part])

    def has(self, part: str) -> bool:
        return any(not is_blank(self.fields.get(name)) for name in self.spellings[part])

    def name(self, part: str) -> str:
        present = [name for name in self.spellings[part] if name in self.fields]
        filled = [name for name in present if not is_blank(self.fields[name])]
        if any(self.fields[name] != self.fields[filled[0]] for name in filled[1:]):
            raise BadRow(f'both "{filled[0]}" and "{filled[1]}" are given; keep one, or {_USE_TEMPLATES}')
        return (filled or present or [*self.spellings[part], part])[0]

    def take(self, part: str) -> Any:
        if not self.holds(part):
            return None
        self.read.add(name := self.name(part))
        return self.fields[name]

    def text(self, part: str) -> str:
        return text_of(self.take(part), f'"{self.name(part)}"') if self.has(part) else ""

    def structure(self, part: str) -> list[Any] | dict[str, Any] | None:
        """The part if it holds turns, and None if it is plain text."""
        value = self.take(part)
        if isinstance(value, str):
            # A table holds turns as JSON text. But an answer to a plain prompt may well be JSON that is to be learned.
            if not _TURNS_AS_JSON.match(value) or (part == "response" and not self.structure("prompt")):
                return None
            try:
                value = unpacked(value, part)
            except BadRow:
                return None
        first = value[0] if isinstance(value, list) and value else value
        keys = fields_of(first, f'"{self.name(part)}"') if isinstance(first, dict) else {}
        is_turn = any(key in keys for key in self.tags.role) and any(
            key in keys for key in (*self.tags.content, "tool_calls")
        )
        return value if is_turn or (part == "query" and "messages" in keys) else None

    def turns(self, part: str, role: str) -> list[Message]:
        name = self.name(part)
        if not self.has(part):
            raise BadRow(f'"{name}" is {"empty" if name in self.fields else "missing"}; fill it in')
        value = self.structure(part)
        if value is None:
            return [{"role": role, "content": self.text(part)}]
        return turns_of([value] if isinstance(value, dict) else value, name, self.tags)


def _are_rows(items: list[Any], lacks: Callable[[Collection[str]], str | None]) -> bool:
    return bool(items) and isinstance(items[0], dict) and not lacks(fields_of(items[0], "the row"))


def _opening(row: _Row) -> list[Message]:
    """The row's turns, up to any answer that has a column of its own."""
    if row.has("messages") or (row.holds("messages") and not row.holds("prompt") and not row.holds("query")):
        if not (messages := turns_of(row.take("messages"), row.name("messages"), row.tags)):
            raise BadRow(f'"{row.name("messages")}" is empty; fill it in')
        return messages
    part = "query" if row.has("query") and not row.has("prompt") else "prompt"
    inner = row.structure(part)
    if isinstance(inner, dict) and "messages" in inner:  # OpenAI's preference form
        name = row.name(part)
        fields = fields_of(inner, f'"{name}"')
        row.fields.update({key: fields[key] for key in ("messages", "tools") if key in fields} | {name: None})
        return _opening(row)
    turns = row.turns(part, "user")
    if inner is None and part == "prompt" and (query := row.text("query")):
        turns[0]["content"] += f"\n{query}"
    return _history(row) + turns


def _history(row: _Row) -> list[Message]:
    history = list_of(row.take("history"), '"history"')
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)]
        return turns_of(history, "history", Tags())
    if all(isinstance(turn, dict) for turn in history):
        return turns_of(history, "history", row.tags)
    raise BadRow('"history" is not a list of pairs; write [["question", "answer"], ...]')


def _pair(row: _Row) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt and the two ways to go on."""
    row.spellings = {**row.spellings, "prompt": (*row.spellings["prompt"], "question")}
    has_prompt = row.has("messages") or row.has("prompt") or row.has("query")
    chosen, rejected = (row.turns(part, "assistant") for part in ("chosen", "rejected"))
    if not has_prompt and len(chosen) == len(rejected) == 1:
        chosen, rejected = _transcript(chosen[0]), _transcript(rejected[0])
    if chosen[0]["role"] == "assistant":
        messages = _opening(row)
    else:  # each side repeats the prompt
        shared = next(
            n for n in range(len(chosen)) if n + 1 in (len(chosen), len(rejected)) or chosen[n] != rejected[n]
        )
        messages, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not messages or any(side[0]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRow(f'"{row.name("chosen")}" and "{row.name("rejected")}" must be answers to one prompt')
    return messages, chosen, rejected


def _transcript(message: Message) -> list[Message]:
    """The turns of Anthropic's form, in which one text holds them all."""
    before, *pieces = _SPEAKER.split(message["content"] or "")
    if before.strip() or not pieces:
        return [message]
    turns = [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return turns_of(turns, "transcript", Tags())


def _refuse_what_would_be_lost(row: _Row, named: Collection[str]) -> None:
    """Most other columns are notes about a row. These change what it means."""
    others = {name: value for name, value in row.fields.items() if name not in named}
    refuse_misspelt(others, ("input", "system", "history", "tools"))
    for name, value in others.items():
        if name == "context" and not is_blank(value) and not row.has("messages"):
            raise BadRow('"context" would be left out; place it, as in --prompt "{context}\\n\\n{instruction}"')
        if name in ("label", "kto_tag") and str(value).casefold() == "false":
            raise BadRow(f'"{name}" marks the answer as one to avoid; remove the row')
