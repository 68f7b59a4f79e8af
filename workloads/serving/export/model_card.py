"""The model card for the Hugging Face hub: the base model, the prompt format, the data's counts and the scores.

It quotes no row, and names no file or store. All that a user wrote stands in code, where Markdown and HTML are text.
"""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

from workloads.artifacts import hub
from workloads.artifacts.results import Manifest
from workloads.data.faults import BadRow
from workloads.errors import InputError
from workloads.evaluation.formatting import format_score
from workloads.serving.export.source import Source

NAME = "README.md"

_SETTINGS = ("method", "epochs", "learning_rate", "batch_size", "max_length", "quantize")


def text(source: Source) -> str:
    """Returns the model card of `source`."""
    manifest = source.result.manifest
    sections = [_metadata(source), f"# {_code(source.name)}", *_summary(source), *_prompt_format(source)]
    if manifest:
        sections += [*_training(manifest), *_scores(manifest)]
    return "\n\n".join(sections) + "\n"


def _metadata(source: Source) -> str:
    is_whole, base = source.result.full_weights, source.result.base()["model"]
    fields = {"library_name": "transformers" if is_whole else "peft", "pipeline_tag": "text-generation"}
    if hub.is_on_hub(base):
        fields |= {"base_model": base, "base_model_relation": "finetune" if is_whole else "adapter"}
    return f"---\n{yaml.safe_dump(fields | {'tags': ['tuneyard']}, sort_keys=False)}---"


def _summary(source: Source) -> Iterator[str]:
    model, revision = source.result.base().values()
    named = _code(model) if hub.is_on_hub(model) else f"a copy of a model, {_code(PurePosixPath(model).name)}"
    kind = "A fine-tune" if source.result.full_weights else "A PEFT adapter"
    at = f", at revision {_code(revision)}" if revision else ""
    yield f"{kind} of {named}{at}. The base model's license applies."


def _prompt_format(source: Source) -> Iterator[str]:
    yield "## Prompt format"
    try:
        prompting = source.prompting
        system = [{"role": "system", "content": prompting.system}] if prompting.system else []
        example = prompting.render([*system, {"role": "user", "content": "{prompt}"}])
    except (InputError, BadRow):
        yield "The base model's own."
        return
    if prompting.is_raw_text:
        yield "It was trained on raw text, and continues a text with no chat template."
        return
    yield "Its chat template writes a prompt like this:"
    yield _block(example)
    templates = {key: source.settings.get(key) for key in ("system", "prompt", "response")}
    if given := {key: value for key, value in templates.items() if value}:
        yield "The turns were made from the data's columns with these templates:"
        yield _block(_as_json(given), "json")
    if arguments := source.settings.get("chat_template_kwargs"):
        yield "Give the chat template these arguments:"
        yield _block(_as_json(arguments), "json")
    if advice := source.serving.advice():
        yield _block(advice)


def _training(manifest: Manifest) -> Iterator[str]:
    if not (manifest.data and manifest.results):
        return
    rows = [(_code(key), f"{count:,}") for key, count in manifest.data.counts.items()]
    rows += [(_code(key), _code(manifest.settings[key])) for key in _SETTINGS if manifest.settings.get(key) is not None]
    yield "## Training"
    yield _table(("Setting", "Value"), [*rows, ("`steps`", f"{manifest.results.steps:,}")])


def _scores(manifest: Manifest) -> Iterator[str]:
    if not (manifest.data and manifest.results):
        return
    rows: list[tuple[str, ...]] = [
        (_code(name), format_score(metric.before), format_score(metric.after))
        for name, metric in manifest.results.metrics.items()
    ]
    yield "## Scores"
    yield "On the validation rows, which were not trained on:"
    yield _table(("Metric", "Before training", "After"), rows)
    if manifest.objection:
        yield f"Its job did not publish it: {_code(manifest.objection)}"


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(value: object) -> str:
    line = " ".join(str(value).split())
    fence = "`" * (_most_backticks(line) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _block(content: str, language: str = "text") -> str:
    fence = "`" * max(3, _most_backticks(content) + 1)
    return f"{fence}{language}\n{content}\n{fence}"


def _most_backticks(content: str) -> int:
    return max(map(len, re.findall("`+", content)), default=0)


def _as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
