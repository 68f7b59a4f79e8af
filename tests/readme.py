"""The README's commands, for the tests that run them. A command that is added there has to be given a name here."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.programs import python_packages

ROOT = Path(__file__).parents[1]
TEXT = (ROOT / "README.md").read_text()
# An indented line continues a command.
DEMO, CHAT, UP, ACTIVATE, SUBMIT, SERVE, REQUEST, PREDICT, CANCEL, TEARDOWN, INSTALL, CONNECT, QUICK, TEST = (
    command
    for block in re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)
    for command in re.split(r"\n(?! )", block.strip())
)

# A scratch checkout's .venv is the tests' own, which make has filled already. There is no Azure to log in to.
_STAND_INS = """
unset VENV ARGS MAKEFLAGS  # those of the make that runs the tests
make() { command make -o .venv/has-train -o .venv/has-infra "$@"; }
az() { :; }"""


def typed(*lines):
    """Returns the command that runs `lines` in one shell."""
    return ["bash", "-ec", "\n".join([_STAND_INS, *lines])]


def activated(*lines):
    """Returns `typed(*lines)`, in the tests' own environment."""
    return typed(f". {sys.prefix}/bin/activate", *lines)


def serve_and_ask(folder, *prefix, **environ):
    """Runs SERVE on a free port, and REQUEST after the line that it prints. Returns who answered, and what."""
    options = {"cwd": folder, "env": os.environ | {"no_proxy": "127.0.0.1"} | environ, "text": True}
    command = [*prefix, *activated(f"exec {SERVE.partition('#')[0]} --port 0")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            export = next((line for line in server.stdout if line.lstrip().startswith("export ")), None)
            assert export, "serve has ended"
            reply = json.loads(subprocess.check_output([*prefix, *typed(export, REQUEST)], timeout=120, **options))
        finally:
            server.terminate()
            server.communicate(timeout=60)
    assert server.returncode == 0 and "choices" in reply, reply
    return reply["model"], reply["choices"][0]["message"]["content"]


@pytest.fixture(scope="session")
def base_install(tmp_path_factory):
    """The bin folder of an environment with the wheel that pip builds from this checkout, and none of the extras."""
    environment = tmp_path_factory.mktemp("base")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    # Fetching and compiling these takes a minute, so they are kept between runs.
    needed = python_packages(*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    Path(sysconfig.get_path("purelib", "venv", {"base": environment}), "needed.pth").write_text(str(needed))
    subprocess.run(typed(f". {environment}/bin/activate", "unset PYTHONPATH", INSTALL), cwd=ROOT, check=True)
    return environment / "bin"
