import json
import subprocess
import sys
from importlib import metadata

import pytest

from infra import command
from infra.__main__ import app, main
from tests.infra.platforms import A100, EIGHT_GPUS, EXAMPLES, ROOT, aks, write
from workloads.llm_training import cli


def test_plan_shows_pools_quotas_and_dated_costs(capsys):
    assert main(["plan", str(EXAMPLES / "aks-sample.yaml")]) == 0
    printed = capsys.readouterr().out
    assert "8 x A100 80 GiB" in printed
    assert ["team-b", "a100", "4"] in [line.split()[:3] for line in printed.splitlines()]
    assert f"${2 * 0.192:.2f} idle, and ${2 * 0.192 + 2 * 0.384 + 32.77:.2f} at full load" in printed
    assert "list prices of 2026-06-18" in printed


def test_cost_is_unknown_and_not_too_low_where_a_size_has_no_price(tmp_path, capsys):
    main(
        ["plan", str(write(tmp_path, aks(pools=[A100 | {"size": "Standard_ND96_v9", "shape": EIGHT_GPUS}]))), "--json"]
    )
    assert json.loads(capsys.readouterr().out)["cost_per_hour"] == {"idle": 0.38, "full": None}


def test_bad_input_is_a_message_and_status_2(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "none.yaml")]) == 2
    assert capsys.readouterr().err.startswith("error: cannot read")
    assert main(["plan", "--no-such-flag"]) == 2


@pytest.mark.parametrize(
    ("document", "status"),
    [(aks(**{"\x1b[2Jkey": 1}), 2), (aks(pools=[A100 | {"shape": EIGHT_GPUS | {"gpu": "\x1b[2JA100"}}]), 0)],
    ids=["error", "table"],
)
def test_escape_codes_in_the_file_stay_text(tmp_path, capsys, document, status):
    assert main(["plan", str(write(tmp_path, document))]) == status
    printed = "".join(capsys.readouterr())
    assert "\\x1b[2J" in printed and "\x1b" not in printed


def test_version_help_and_plan_need_nothing_beyond_the_base_install():
    code = "import sys; from infra.command import main; [main([v]) for v in ('--version', '--help', 'plan')]; "
    printed = subprocess.check_output([sys.executable, "-c", code + "print(*sys.modules)"], cwd=ROOT, text=True)
    heavy = {"pulumi", "pyhelm3", "cdktf", "azure.mgmt.compute", "kubernetes", "torch", "transformers"}
    assert not heavy & set(printed.splitlines()[-1].split())
    assert printed.startswith(f"tuneyard {metadata.version('tuneyard')}\n")


@pytest.mark.parametrize("arguments", [[], ["--help"]])
def test_help_lists_the_verbs_of_both_command_lines(capsys, arguments):
    assert command.main(arguments) == 0
    listed = {line.strip("│ ").partition(" ")[0] for line in capsys.readouterr().out.splitlines()}
    jobs, platform = ({verb for verb in each if not verb.startswith("-")} for each in (cli.app, app))
    assert {"submit", "up"} <= jobs | platform <= listed
    assert not jobs & platform


def test_each_verb_reaches_its_own_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command.main(["plan", str(EXAMPLES / "aks-sample.yaml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kind"] == "aks"
    assert command.main(["status", "nothing", "--store", str(tmp_path), "--json"]) == 2
    assert "error" in json.loads(capsys.readouterr().out)


def test_unknown_verb_leads_to_submit_and_the_help(capsys):
    assert command.main(["finetune-it"]) == 2
    assert "`submit` fine-tunes, and `--help` lists" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "meant"), [("taerdown", "teardown"), ("sumbit", "submit")])
def test_misspelt_verb_gets_a_suggestion_from_either_command_line(capsys, typed, meant):
    assert command.main([typed]) == 2
    assert f'"{meant}"' in capsys.readouterr().err


def test_help_of_a_verb_shows_its_defaults(capsys):
    assert command.main(["synth", "--help"]) == 0
    printed = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert all(text in printed for text in ("tuneyard synth", "[default: platform.yaml]", "[default: terraform]"))
