"""A platform that the first release built, upgraded in place while one of that release's jobs trains."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.commands import until
from tests.first_release import unpack
from tests.infra.platforms import ROOT
from tests.infra.project import Project, bed_platform
from tests.workloads.data.rows import numbered, save
from workloads.storage.store import open_store

pytestmark = [pytest.mark.operators("kueue", "kuberay"), pytest.mark.proof]


@pytest.fixture
def first_release(tmp_path):
    """The variables with which Python runs the first release's code."""
    try:
        tree = unpack(tmp_path)
    except subprocess.CalledProcessError:
        pytest.skip("needs the repository's history")
    return {"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT / "tests/startup")])}


def test_upgrade_replaces_nothing_and_the_running_job_goes_on(bed, first_release, tiny_model, tmp_path):
    teams = {"team-a": {"gpus": 4}, "team-b": {"gpus": 4}}
    document = bed_platform(bed, "upgrade", teams=teams, users=["alice"])
    on_the_bed = {"model": str(bed.share(tiny_model)), "install": False, "device": "cpu", "cpu": 1, "workers": 1}
    document["defaults"] |= on_the_bed | {"queue": "team-a", "learning_rate": 0.01, "examples": 0, "batch_size": 8}
    project = Project.on(bed, tmp_path)
    project.write(document)
    store = open_store(document["store"], {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite_outside})
    save(project.folder / "rows.jsonl", numbered(40))

    def jobs(*arguments, **options):
        return project.run(sys.executable, "-m", "workloads.llm_training", *arguments, **options)

    def pods():
        running = bed.get("pods", "-n", "ray", "-l", "ray.io/cluster")["items"]
        return {(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in running}

    def step():
        heartbeat = json.loads(store.read("runs/long/status.json"))
        assert heartbeat["state"] != "failed", heartbeat
        return (heartbeat["progress"] or {}).get("step", 0)

    project.infra("up", "--yes", environ=first_release)
    submit = ["submit", "--name", "long", "--data", "rows.jsonl", "--epochs", "10000", "--detach"]
    jobs(*submit, environ=first_release)
    until(step, seconds=400)
    before = pods()

    printed = project.infra("up", "--yes")
    assert "ConfigMap/ray/tuneyard-platform" in printed
    assert not re.findall(r"tuneyard:\w+ \S+ (?:deleted|replaced)", printed)
    reached = step()
    until(lambda: step() > reached)
    assert pods() == before
    assert json.loads(jobs("status", "long", "--json"))["state"] == "running"

    # A teammate who has not upgraded can still look, submit and cancel.
    assert "long" in jobs("list", environ=first_release)
    jobs("cancel", "long", environ=first_release)
    jobs(*submit, environ=first_release)
    jobs("cancel", "long")
    project.infra("teardown", "--yes", "--force")
