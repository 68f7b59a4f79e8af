"""Writes a result in the form that llama.cpp, Ollama or the Hugging Face hub takes. No export holds users' rows."""

import dataclasses
import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from workloads.artifacts import hub
from workloads.artifacts.documents import MANIFEST
from workloads.artifacts.fingerprint import FINGERPRINT, Fingerprint, Prompt
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.serving import TEMPLATE_FILE
from workloads.errors import InputError, JobError, Reason, did_you_mean
from workloads.serving import endpoint_check, fingerprint
from workloads.serving.endpoint_check import Server
from workloads.serving.export import engines, gguf_files, model_card, modelfile
from workloads.serving.export.source import Source
from workloads.serving.fingerprint_gaps import Comparison
from workloads.storage.store import Store
from workloads.trainer.tensor_names import ADAPTER_CONFIG

log = logging.getLogger(__name__)

Format = Literal["gguf", "ollama", "hub"]

_NOT_FOR_THE_HUB = {FINGERPRINT, MANIFEST}  # both quote validation rows


@dataclass(frozen=True)
class Options:
    """What an export may leave out."""

    adapter_only: bool = False
    """For GGUF: the base model."""
    skip_check: bool = False
    """The check in the engine."""


@dataclass(frozen=True)
class Exported:
    """A finished export."""

    result: str
    """The result's URL."""
    files: list[str]
    command: str
    """The command that uses the export, from within its folder."""
    checked_in: str | None = None
    """The engine in which it passed the result's fingerprint."""
    comparison: Comparison | None = None
    not_checked: str | None = None
    """Why no engine has run it."""

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as `export --json` prints them."""
        return vars(self) | {"comparison": self.comparison.to_json() if self.comparison else None}


def export(result: ResultReference, store: Store, format: Format, folder: Path, options: Options) -> Exported:
    """Exports a result, and checks the export in its engine if that is installed.

    Args:
        result: The result.
        store: The store in which it was looked up.
        format: The form to write.
        folder: An empty folder. After an error it may hold some files.
        options: What to leave out.

    Returns:
        What was written and checked.

    Raises:
        InputError: If the format does not take this result.
        JobError: If the result is damaged, or the engine does not serve the export as the result.
    """
    if format not in _WRITERS:
        fix = did_you_mean(format, _WRITERS) or f". Use {', '.join(_WRITERS)}."
        raise InputError(f'there is no format "{format}"{fix}')
    if options.adapter_only and (_WRITERS[format] is not _for_llama_cpp or result.full_weights):
        raise InputError("--adapter-only is for an adapter that is exported with --format gguf. Leave it out.")
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch:
        return _WRITERS[format](Source(result, store, Path(scratch)), folder, options)


def _for_llama_cpp(source: Source, folder: Path, options: Options) -> Exported:
    model, adapter = gguf_files.write(source, folder, with_base=not options.adapter_only)
    (folder / TEMPLATE_FILE).write_text(source.prompting.template_for_llama_cpp, "utf-8")
    flags = ["--model", model or "BASE.gguf", *(["--lora", adapter] if adapter else [])]
    if not model:  # a base model that is written here has both inside
        flags += ["--chat-template-file", TEMPLATE_FILE, *([] if source.serving.skip_special_tokens else ["--special"])]
    flags += ["--temp", "0"]  # the result was measured on its greedy answers
    exported = Exported(source.result.url, _files_in(folder), shlex.join([engines.LLAMA_SERVER, *flags]))
    if not model:
        return _unchecked(exported, "it has no base model to run on")
    return _checked(
        exported, source, options, engines.LLAMA_SERVER, lambda tokens: engines.llama_server(folder, flags, tokens)
    )


def _for_ollama(source: Source, folder: Path, options: Options) -> Exported:
    gguf_files.require_proven(source, with_base=True, can_leave_base_out=False)
    template = modelfile.template_of(source.prompting)
    model, adapter = gguf_files.write(source, folder, with_base=True)
    text = modelfile.text(str(model), adapter, template, source.settings.get("max_length") or 0)
    (folder / modelfile.NAME).write_text(text, "utf-8")
    exported = Exported(source.result.url, _files_in(folder), f"{engines.OLLAMA} create {_plain_name(source)}")
    return _checked(
        exported, source, options, engines.OLLAMA, lambda tokens: engines.ollama(folder, tokens), _as_conversations
    )


def _for_the_hub(source: Source, folder: Path, options: Options) -> Exported:
    manifest, own = source.result.manifest, source.folder
    for name in (manifest.files.keys() if manifest else set(_files_in(own))) - _NOT_FOR_THE_HUB:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(own / name, folder / name)
    if not (source.result.full_weights or hub.is_on_hub(base := source.result.base()["model"])):
        fix = "Before you upload it, set base_model_name_or_path there to the model's name on the hub"
        log.warning("%s names the base model as %s, which others cannot load. %s.", ADAPTER_CONFIG, base, fix)
    (folder / model_card.NAME).write_text(model_card.text(source), "utf-8")
    exported = Exported(source.result.url, _files_in(folder), f"hf upload --private {_plain_name(source)} .")
    return _unchecked(exported, "its files are the result's own, unconverted")


_WRITERS: dict[str, Callable[[Source, Path, Options], Exported]] = {
    "gguf": _for_llama_cpp,
    "ollama": _for_ollama,
    "hub": _for_the_hub,
}


def _checked(
    exported: Exported,
    source: Source,
    options: Options,
    engine: str,
    running: Callable[[int], AbstractContextManager[Server]],
    adapted: Callable[[Fingerprint], Fingerprint] = lambda expected: expected,
) -> Exported:
    """Holds the export to the fingerprint. `running` starts the engine, with room for so many tokens."""
    if options.skip_check:
        return _unchecked(exported, "--skip-check was given")
    if not shutil.which(engine):
        return _unchecked(exported, f"{engine} is not on PATH")
    if not (source.fingerprint or fingerprint.can_compute()):
        return _unchecked(exported, "the result has no fingerprint, and torch is not installed to compute one")
    expected = adapted(source.fingerprint or fingerprint.obtain(source.result, source.store))
    log.info("Checking the export in %s, on this machine", engine)
    with running(max(len(probe.prompt.ids) + len(probe.answer) for probe in expected.probes)) as server:
        comparison = endpoint_check.check(expected, server, engines.MODEL_NAME, precision="fp16")
    if not comparison.passed:
        raise JobError(
            f"in {engine}, the export does not answer as {source.result.url} does, so it is not kept. {comparison} "
            "--skip-check keeps it all the same.",
            Reason.VERIFICATION_FAILED,
        )
    return dataclasses.replace(exported, checked_in=engine, comparison=comparison)


def _as_conversations(expected: Fingerprint) -> Fingerprint:
    """Ollama gives log-probabilities in a chat alone. A raw-text result's template adds nothing to the user's turn."""

    def converted(prompt: Prompt) -> Prompt:
        return Prompt(ids=prompt.ids, messages=[{"role": "user", "content": prompt.text}]) if prompt.text else prompt

    probes = [probe.model_copy(update={"prompt": converted(probe.prompt)}) for probe in expected.probes]
    return expected.model_copy(update={"probes": probes})


def _unchecked(exported: Exported, why: str) -> Exported:
    return dataclasses.replace(exported, not_checked=why)


def _plain_name(source: Source) -> str:
    """A name that Ollama, the hub and a shell all take."""
    return "-".join(re.findall(r"[A-Za-z0-9]+", source.name))[:80].rstrip("-") or "tuned"


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
