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
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
MOST_TURNS = 2000
_REASONING = ("reasoning_content", "reasoning", "thinking")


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
        tools.append({"type": "function", "function": json_of(described, '"tools"')})
    return tools


def refuse_media(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        if key in MEDIA and not is_blank(value):
            raise BadRow(f'"{key}" cannot be trained on, only text; remove it')


def _turn(fields: dict[str, Any], tags: Tags) -> Message:
    refuse_media(fields)
    refuse_misspelt(fields, ("tool_calls", "function_call", "reasoning_content", "weight"))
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
    if fields.get("weight") not in (None, 0, 1, "0", "1"):
        raise BadRow(f'"weight" is {quoted(fields["weight"])}; expected 0 or 1')
    if role == "assistant" and fields.get("weight") in (0, "0"):
        message["weight"] = 0
    return message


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
    kinds = ("text", "input_text", "output_text", "input_image", *MEDIA)
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _content(content: Any, name: str) -> tuple[str, str]:
    """The text and the reasoning."""
    if not isinstance(content, list):
        return text_of(content, name), ""
    text: list[str] = []
    thought: list[str] = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else fields_of(part, f"a part of {name}")
        kind = plain_name(text_of(fields.get("type") or "text", '"type"'))
        if kind not in ("text", "input_text", "output_text", "refusal", *_REASONING):
            raise BadRow(f"{name} has a part of type {quoted(kind)}; only text can be trained on, so remove it")
        refuse_media(fields)
        words = next((fields[key] for key in ("text", kind) if fields.get(key) is not None), None)
        if words is None:
            raise BadRow(f'{name} has a part with no "text"; add it')
        (thought if kind in _REASONING else text).append(text_of(words, f"a part of {name}"))
    return "".join(text), "".join(thought)


def _call(value: Any) -> dict[str, Any]:
    fields = fields_of(unpacked(value, "a tool call"), "a tool call")
    function = fields_of(fields.get("function") or fields, '"function"')
    if not (name := text_of(function.get("name"), '"name"')):
        raise BadRow('a tool call has no "name"; name the function')
    given = function.get("arguments", function.get("parameters"))
    arguments = json_of({} if is_blank(given) else unpacked(given, '"arguments"'), '"arguments"')
    if not isinstance(arguments, dict):
        raise BadRow(f'"arguments" of {quoted(name)} is not an object; write {{"name": value}}')
    spelt = given if isinstance(given, str) and arguments else json.dumps(arguments, ensure_ascii=False)
    identity = {"id": text_of(fields["id"], '"id"')} if fields.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": spelt}}
