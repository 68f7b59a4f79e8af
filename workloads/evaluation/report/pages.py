"""Renders the HTML pages. Each needs no other file, runs no script, and shows users' text as text."""

import json
from pathlib import Path
from typing import Any

import jinja2

from workloads.evaluation.formatting import format_score

MEASURES = {"loss": "loss", "preference_loss": "preference loss", "reward": "mean reward"}
"""What a page calls each figure that has a validation curve."""


def render(template: str, **values: Any) -> bytes:
    """Returns the page that the file `template` of this folder makes of `values`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(setting=setting_text, score=format_score)
    return environment.get_template(template).render(values).encode(errors="replace")


def setting_text(value: Any) -> str:
    """Returns a setting's value as a job file would spell it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
