"""The one form that every row is read into."""

from dataclasses import dataclass, field
from typing import Any

__all__ = ["Conversation", "Message"]

Message = dict[str, Any]
"""OpenAI's form: role and content, and where the data has them reasoning_content, tool_calls, tool_call_id, name and
weight. Content is text, or None in a turn that only calls tools."""


@dataclass(frozen=True)
class Conversation:
    """In a preference pair, `messages` is the prompt, and `chosen` and `rejected` are two ways to go on from it."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    chosen: list[Message] = field(default_factory=list)
    rejected: list[Message] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value}

    @property
    def answers(self) -> list[int]:
        """Where in `messages` the turns to learn are. A greeting that opens the conversation answers nothing."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index and message["role"] == "assistant" and message.get("weight") != 0
        ]

    @property
    def prompt(self) -> list[Message]:
        """All that comes before the last answer."""
        return self.messages if self.chosen else self.messages[: self.answers[-1]]
