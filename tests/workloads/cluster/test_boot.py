import json
import os
import time

import pytest

from workloads.cluster import boot


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a shell script's status, and the reasons for which the Ray job was stopped."""
    stops = []
    monkeypatch.setattr(boot, "_stop", stops.append)
    monkeypatch.setattr(boot, "CONTAINER_LOG", tmp_path / "container.log")
    (tmp_path / "task").mkdir()

    def script(text):
        (tmp_path / boot.TASK).write_text(json.dumps({"command": ["sh", "-c", text]}))
        return boot.run(tmp_path), stops

    return script


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), (f"exit {os.EX_TEMPFAIL}", 75), ("kill -9 $$", 137)])
def test_success_and_passing_faults_are_left_to_kuberay(run, script, status):
    assert run(script) == (status, [])


@pytest.mark.parametrize("status", [1, 2])
def test_a_fault_that_would_recur_stops_the_ray_job(run, status):
    assert run(f"exit {status}")[1] == [f"the command ended with status {status}"]


def test_output_also_reaches_the_heads_own_log(run, tmp_path, capfd):
    run("echo out; echo err >&2")
    assert capfd.readouterr().out == (tmp_path / "container.log").read_text() == "out\nerr\n"


def test_a_deadline_that_earlier_attempts_used_up_stops_the_job(run, monkeypatch):
    monkeypatch.setenv(boot.DEADLINE, str(time.time() - 1))
    assert run("sleep 1")[1] == ["stopped at its limit of max_hours"]
