"""Turns and tools, from OpenAI's and ShareGPT's spellings to OpenAI's present one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workloads.data.conversation import Message
from workloads.data.faults import BadRow, quoted
from workloads.data.values import fields_of, is_blank, json_of, list_of, plain_name, refuse_misspelt, text_of, unpacked
from workloads.errors import did_you_mean

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
MEDIA = tuple(
    kind + form + plural
    for kind in ("image", "img", "audio", "video")
    for form in ("", "_url", "_path", "_file")
    for plural in ("", "s")
)
MOST_TURNS = 2000
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_WEIGHT = ("weight", "train", "training", "loss")


@dataclass(frozen=True)
class Tags:
    """How a file spells the parts of a turn."""

    role: tuple[str, ...] = ("role", "from")
    content: tuple[str, ...] = ("content", "value", "text", "refusal")
    roles: Mapping[str, str] = field(default_factory=lambda: ROLES)


def turns_of(value: Any, name: str, tags: Tags) -> list[Message]:
    turns, problems = [], []
    if len(value := list_of(value, f'"{name}"')) > MOST_TURNS:
        raise BadRow(f'"{name}" has over {MOST_TURNS:,} turns, which is the limit; split it')
    for index, turn in enumerate(value):
        try:
            turns.append(_turn(fields_of(turn, "the turn"), tags))
        except BadRow as problem:
            problems.append(f"{name}[{index}]: {problem}")
    if problems:
        raise BadRow(". ".join(problems[:5]))
    return turns


def linked(messages: list[Message]) -> list[Message]:
    """With an id on every call, and on the result that answers it. The older forms have none."""
    waiting: list[dict[str, Any]] = []
    calls, result = 0, []
    for message in messages:
        if "tool_calls" in message:
            # Nine letters and digits, since Mistral's templates take no other id.
            waiting = [{"id": f"call{calls + n:05}"} | call for n, call in enumerate(message["tool_calls"], 1)]
            calls += len(waiting)
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            answered = (by_id or by_name or waiting)[0]
            waiting.remove(answered)
            message = message | {"tool_call_id": message.get("tool_call_id", answered["id"])}
        result.append(message)
    return result


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in list_of(value, '"tools"'):
        tool = unpacked(tool, "a tool")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow('"tools" holds one with no "name"; give each tool a name')
        described = {key: item for key, item in function.items() if key != "type"}
        if "input_schema" in described:  # Anthropic's name, for which chat templates do not look
            described.setdefault("parameters", described.pop("input_schema"))
        tools.append({"type": "function", "function": json_of(described, '"tools"')})
    return tools


def refuse_media(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        if key in MEDIA and not is_blank(value) and value != "[]":
            raise BadRow(f'"{key}" cannot be trained on, only text; remove it')


def _turn(fields: dict[str, Any], tags: Tags) -> Message:
    if isinstance(more := fields.get("additional_kwargs"), dict):  # where LangChain keeps calls and reasoning
        fields = more | {key: value for key, value in fields.items() if not is_blank(value) or key not in more}
    refuse_media(fields)
    refuse_misspelt(fields, ("tool_calls", "function_call", "reasoning_content", "weight"))
    if offered := [key for key in ("tools", "functions") if fields.get(key)]:
        raise BadRow(f'"{offered[0]}" is inside a turn; move it beside the list of turns')
    role = _role(fields, tags)
    key = next((key for key in tags.content if fields.get(key) is not None), tags.content[0])
    content, calls = fields.get(key), list_of(fields.get("tool_calls"), '"tool_calls"')
    if not is_blank(fields.get("function_call")):
        calls = [*calls, fields["function_call"]]
    if role == "function_call":
        called = unpacked(content, f'"{key}"')
        role, content, calls = "assistant", None, called if isinstance(called, list) else [called]
    if role == "tool" and isinstance(content, dict | list) and not _is_in_parts(content):
        content = json.dumps(json_of(content, f'"{key}"'), ensure_ascii=False)

    text, thought = _content(content, f'"{key}"')
    thought = next((text_of(fields[key], f'"{key}"') for key in _REASONING if fields.get(key)), thought)
    if role != "assistant" and (calls or thought):
        raise BadRow(f"a {role} turn has {'tool calls' if calls else 'reasoning'}; only the assistant's may")
    if not calls and (content is None or (role in ("user", "assistant") and not text.strip())):
        raise BadRow(f'"{key}" is {"missing" if content is None else "empty"}; give the {role} some text')

    message: Message = {"role": role, "content": (text or None) if calls else text}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    message |= {key: text_of(fields[key], f'"{key}"') for key in ("name", "tool_call_id") if fields.get(key)}
    if not _is_trained(fields) and role == "assistant":
        message["weight"] = 0
    return message


def _is_trained(fields: dict[str, Any]) -> bool:
    for key in _WEIGHT:
        if fields.get(key) not in (None, 0, 1, "0", "1"):
            raise BadRow(f'"{key}" is {quoted(fields[key])}; expected 0 or 1')
    return not any(fields.get(key) in (0, "0") for key in _WEIGHT)


def _role(fields: dict[str, Any], tags: Tags) -> str:
    key = next((key for key in tags.role if fields.get(key) is not None), None)
    if key is None:
        raise BadRow(f'"{tags.role[0]}" is missing; say whose turn it is')
    role = plain_name(text_of(fields[key], f'"{key}"'))
    if role not in tags.roles:
        fix = did_you_mean(role, tags.roles) or "; use system, user, assistant or tool"
        raise BadRow(f"unknown role {quoted(fields[key])}{fix}")
    return tags.roles[role]


def _is_in_parts(content: Any) -> bool:
    """Whether a tool's result is content in parts, and not a list that the tool returned."""
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return any(
        part.get("type") in ("input_image", *MEDIA)
        or (part.get("type") in _TEXT_PARTS and part.keys() <= {"type", "text", "annotations", "cache_control"})
        for part in parts
    )


def _content(content: Any, name: str) -> tuple[str, str]:
    """The text and the reasoning."""
    if not isinstance(content, list):
        return text_of(content, name), ""
    text: list[str] = []
    thought: list[str] = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else fields_of(part, f"a part of {name}")
        kind = plain_name(text_of(fields.get("type") or "text", '"type"'))
        if kind in ("tool_use", "tool_result"):
            raise BadRow(f'{name} has a part of type "{kind}"; write calls in "tool_calls", and results as tool turns')
        if kind not in (*_TEXT_PARTS, "refusal", *_REASONING):
            raise BadRow(f"{name} has a part of type {quoted(kind)}; only text can be trained on, so remove it")
        refuse_media(fields)
        words = next((fields[key] for key in ("text", kind) if fields.get(key) is not None), None)
        if words is None:
            raise BadRow(f'{name} has a part with no "text"; add it')
        (thought if kind in _REASONING else text).append(text_of(words, f"a part of {name}"))
    return "".join(text), "".join(thought)


def _call(value: Any) -> dict[str, Any]:
    fields = fields_of(unpacked(value, "a tool call"), "a tool call")
    function = fields | fields_of(fields.get("function") or {}, '"function"')
    if not (name := text_of(function.get("name"), '"name"')):
        raise BadRow('a tool call has no "name"; name the function')
    given = next((function[key] for key in _ARGUMENTS if not is_blank(function.get(key))), None)
    others = function.keys() - {"id", "call_id", "index", "type", "function", "name"}
    if given is None and (unknown := sorted(key for key in others if not is_blank(function[key]))):
        raise BadRow(f'the call of {quoted(name)} has {quoted(unknown[0])} and no "arguments"; put its arguments there')
    arguments = json_of({} if given is None else unpacked(given, '"arguments"'), '"arguments"')
    if not isinstance(arguments, dict):
        raise BadRow(f'"arguments" of {quoted(name)} is not an object; write {{"name": value}}')
    spelt = given if isinstance(given, str) and arguments else json.dumps(arguments, ensure_ascii=False)
    identity = {"id": text_of(fields["id"], '"id"')} if fields.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": spelt}}
