"""Runs the command line as a user does."""

import json
import os
import subprocess
import sys
import time

import pytest

PROGRAM = [sys.executable, "-m", "workloads.llm_training"]


def cli(*arguments, cwd, env=None, prefix=()):
    command = [*prefix, *PROGRAM, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, check=False)


def document(ran):
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def own_network():
    """A command's prefix that leaves it only loopback, for a program that binds every interface or may call home."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", "--net", *user, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this runs in a network namespace, which needs Linux, unshare and ip")
    return prefix


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
