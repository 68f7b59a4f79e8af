"""Placeholders for values that are known only when the plan is applied. They may stand anywhere in any text."""

import re
from collections.abc import Mapping
from typing import Any

_PLACEHOLDER = re.compile(r"<later:[\w.-]+>")


def later(name: str) -> str:
    return f"<later:{name}>"


def variable(name: str) -> str:
    """An environment variable of whoever applies the plan. It is secret, and stands only in a Secret."""
    return later(f"env.{name}")


def placeholders(data: Any) -> set[str]:
    """Those that stand in `data`, at any depth."""
    if isinstance(data, dict):
        return placeholders(list(data.values()))
    if isinstance(data, list | tuple):
        return {found for item in data for found in placeholders(item)}
    return set(_PLACEHOLDER.findall(data)) if isinstance(data, str) else set()


def fill(data: Any, values: Mapping[str, str]) -> Any:
    """`data` with each placeholder replaced by its entry in `values`."""
    if isinstance(data, dict):
        return {key: fill(value, values) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [fill(item, values) for item in data]
    return _PLACEHOLDER.sub(lambda found: values[found[0]], data) if isinstance(data, str) else data
