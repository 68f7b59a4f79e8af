"""What users script against. `python -m tests.test_surface` records an addition; nothing is ever taken out."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

import queues
from docs import generate
from infra import __main__ as platform_cli
from workloads import llm_training
from workloads.config import precedence
from workloads.config.record import Record
from workloads.llm_training import cli

ROOT, RECORDED = Path(__file__).parents[1], Path(__file__).with_name("surface.json")
STORED = ROOT / "tests/formats/1"


def surface():
    found = {"variables": [precedence.ACCOUNT, *precedence.CONTAINERS.values(), *precedence.VARIABLES.values()]}
    for program, parser in {"workloads.llm_training": cli.app, "infra": platform_cli.app}.items():
        for verb in (name for name in parser if not name.startswith("-")):
            arguments = parser[verb].assemble_argument_collection(default_parameter=parser.default_parameter)
            found[f"{program} {verb}"] = [
                name for each in arguments if each.parse for name in each.names if "-" in name
            ]
    found |= {"queues": queues.__all__, **_documents()}
    for name in llm_training.__all__:
        value = getattr(llm_training, name)
        found[name] = _members(value) if inspect.isclass(value) else _calls(name, value)
    return {name: " ".join(sorted(set(parts))) for name, parts in found.items()}


def _documents():
    """The keys that each verb prints under --json. The tests of smoke, workspace and doctor hold theirs."""
    found = {"connect --json": list(Record.model_fields)}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(STORED, f"{scratch}/copy")):
        job = "--store store --model ./model --data rows.jsonl"
        commands = [f"check {job}", f"stage {job}", "list --store store", "status nothing --store store"]
        commands += [f"{verb} finished --store store" for verb in ("status", "wait", "verify", "promote", "download")]
        commands += ["cancel interrupted --store store", "delete interrupted --store store"]
        for command in commands:
            name = "an error" if "nothing" in command else command.split()[0]
            found[f"{name} --json"] = _keys(_printed(cli.main, command))
        found["infra plan --json"] = _keys(_printed(platform_cli.main, "plan"))
    return found


def _printed(main, command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*command.split(), "--json"])
    return json.loads(printed.getvalue())


def _keys(value):
    if isinstance(value, dict):
        return [path for key, inner in value.items() for path in [key, *(f"{key}.{each}" for each in _keys(inner))]]
    return [path for inner in value for path in _keys(inner)] if isinstance(value, list) else []


def _members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = [*fields, *getattr(kind, "model_fields", {}), *getattr(kind, "__members__", {})]
    for name, value in vars(kind).items() if not hasattr(kind, "model_fields") else ():
        if not name.startswith("_") or (name == "__init__" and kind is llm_training.Client):
            found += _calls(name, value) if inspect.isfunction(value) else [name]
    return found


def _calls(name, function):
    return [name, *(f"{name}({each})" for each in inspect.signature(function).parameters if each != "self")]


def test_the_public_surface_is_the_recorded_one():
    recorded, now = json.loads(RECORDED.read_text()), surface()
    lost = {name: set(parts.split()) - set(now.get(name, "").split()) for name, parts in recorded.items()}
    assert not recorded.keys() - now.keys() and not any(lost.values()), f"this breaks users' programs: {lost}"
    assert now == recorded, "an addition is a promise too. Record it with: python -m tests.test_surface"


@pytest.mark.parametrize(("file", "text"), generate.pages().items(), ids=generate.pages())
def test_the_reference_is_that_of_the_models(file, text):
    assert (ROOT / "docs" / file).read_text() == text, "run: make docs"


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_every_link_in_the_manual_leads_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(surface(), indent=1) + "\n")
