"""The README on this machine.

Its commands for a cluster run in infra/test_lifecycle.py and workloads/serving/test_endpoint_on_the_bed.py.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import readme


def test_the_demo_learns_and_answers_as_the_readme_shows(small_model, tmp_path):
    shutil.copy(readme.ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    ran = subprocess.run(readme.typed(readme.DEMO), cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    losses = re.compile(r"succeeded: trained, verified and published\nValidation loss: (\S+) before, (\S+) after")
    printed, shown = (list(map(float, losses.search(text).groups())) for text in (ran.stdout, readme.TEXT))
    assert printed == pytest.approx(shown, abs=0.02)
    assert re.search(r"after  order\(for: \w+, item: \w+, count: \d\)", ran.stdout)

    ran = subprocess.run(readme.typed(readme.CHAT), cwd=tmp_path, capture_output=True, text=True)
    answer = "order(for: Henry, item: apples, count: 3)"
    assert answer in ran.stdout and answer in readme.TEXT, ran.stdout + ran.stderr

    assert readme.serve_and_ask(tmp_path)[1] == answer


def test_the_wheel_holds_every_file_of_the_packages(base_install):
    (installed,) = base_install.parent.glob("lib/*/site-packages")
    for package in ("infra", "queues", "workloads"):
        ours, theirs = (
            {path.relative_to(root) for path in (root / package).rglob("*.*") if path.parent.name != "__pycache__"}
            for root in (readme.ROOT, installed)
        )
        assert ours == theirs


@pytest.mark.parametrize(("command", "extra"), [("workloads.llm_training submit", "train"), ("infra up", "infra")])
def test_the_base_install_names_the_extra_that_a_command_needs(base_install, tmp_path, command, extra):
    environ = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    command = [base_install / "python", "-m", *command.split()]
    ran = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert ran.returncode == 2 and f"{base_install}/python -m pip install " in ran.stderr, ran.stderr
    assert f"tuneyard[{extra}] @ {readme.ROOT.resolve().as_uri()}" in ran.stderr


@pytest.mark.parametrize("line", [readme.QUICK, readme.TEST])
def test_the_test_commands_run_pytest(line):
    ran = subprocess.run(readme.typed("export MAKEFLAGS=--dry-run", line), cwd=readme.ROOT, capture_output=True)
    assert b"-m pytest" in ran.stdout, ran.stderr
