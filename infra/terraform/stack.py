"""A Terraform stack as plain data, in which every string is text unless it is marked as code."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Body = dict[str, Any]

FILE = "cdk.tf.json"

# Terraform reads ${ and %{ as its own, and cdktf #{ and &{. A $ just before an expression would escape it.
_SIGILS = re.compile(r"[$%#&]+(?=\{|<later:)")


@dataclass(frozen=True)
class Code:
    """An expression in Terraform's language."""

    source: str


@dataclass
class Stack:
    name: str
    late: dict[str, Code] = field(default_factory=dict)
    """What the plan's placeholders stand for."""
    blocks: dict[tuple[str, ...], Body] = field(default_factory=dict)
    """By their words in Terraform's language, such as ("resource", "helm_release", "kueue")."""

    def provider(self, name: str, /, **body: Any) -> None:
        self.blocks["provider", name] = body

    def resource(self, kind: str, name: str, /, **body: Any) -> str:
        """Gives its address."""
        self.blocks["resource", kind, name] = body
        return f"{kind}.{name}"

    def data(self, kind: str, name: str, /, **body: Any) -> str:
        self.blocks["data", kind, name] = body
        return f"data.{kind}.{name}"

    def ephemeral(self, kind: str, name: str, /, **body: Any) -> str:
        self.blocks["ephemeral", kind, name] = body
        return f"ephemeral.{kind}.{name}"

    def local(self, name: str, value: Any) -> str:
        self.blocks["local", name] = {"value": value}
        return f"local.{name}"

    def variable(self, name: str, description: str, /, **body: Any) -> Code:
        self.blocks["variable", name] = {"description": description, "type": "string", **body}
        return Code(f"var.{name}")

    def output(self, name: str, value: Any, description: str) -> None:
        self.blocks["output", name] = {"value": value, "description": description}

    def written(self) -> dict[tuple[str, ...], Body]:
        """The blocks in Terraform's JSON syntax, where every string is a template, except in a variable."""
        return {
            words: body if words[0] == "variable" else templated(body, self.late) for words, body in self.blocks.items()
        }


def templated(value: Any, late: Mapping[str, Code]) -> Any:
    """What Terraform evaluates back to `value`, with its code run and its placeholders filled."""
    if isinstance(value, Code):
        return f"${{{value.source}}}"
    if isinstance(value, dict):
        return {templated(key, late): templated(item, late) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [templated(item, late) for item in value]
    if not isinstance(value, str):
        return value
    text = _SIGILS.sub(lambda sigils: f'${{"{sigils[0]}"}}', value)
    for placeholder, code in late.items():
        text = text.replace(placeholder, templated(code, late))
    return text


def document(value: Any) -> str:
    """`value` as one text, since its nulls have a meaning to Helm, and would not outlive cdktf."""
    return json.dumps(value, ensure_ascii=False, default=str)
