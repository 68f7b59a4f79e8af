"""A real job under Kueue that hangs, is stopped at its limit, and is resumed."""

import json
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from queues.verdicts import condition
from tests.bed import platform as platforms
from tests.commands import document, until
from workloads.artifacts import checkpoints
from workloads.artifacts.runs import REPORT, RunFolder
from workloads.errors import Reason
from workloads.storage.store import open_store

pytestmark = pytest.mark.proof

DAY = 24 * 3600
# One of a node's eight GPUs then costs a cent a second.
POOLS = [replace(pool, price=288 if pool.gpus else None) for pool in platforms.POOLS]


@pytest.fixture(scope="module")
def platform(bed):
    keys = {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite}
    store = platforms.build(bed, bed.container("limits"), keys).record.store
    return platforms.publish(bed, POOLS, platforms.TEAMS, store, keys)


def workload_of(bed, name):
    (workload,) = [
        each
        for each in bed.get("workloads", "-n", "ray")["items"]
        if any(owner["name"] == name for owner in each["metadata"].get("ownerReferences", []))
    ]
    return workload


def changed(workload, kind):
    return datetime.fromisoformat(condition(workload, kind)["lastTransitionTime"])


def let_a_day_pass(bed, workload):
    """Moves its admission into the past, from which Kueue counts."""
    index = workload["status"]["conditions"].index(condition(workload, "Admitted"))
    yesterday = f"{changed(workload, 'Admitted') - timedelta(seconds=DAY):%Y-%m-%dT%H:%M:%SZ}"
    patch = [{"op": "replace", "path": f"/status/conditions/{index}/lastTransitionTime", "value": yesterday}]
    name = workload["metadata"]["name"]
    bed.kubectl("patch", "workload", "-n", "ray", name, "--subresource=status", "--type=json", "-p", json.dumps(patch))


# The job must still be training when its first checkpoint is seen, and a TrainJob's epoch takes only a second.
@pytest.mark.parametrize(("target", "epochs"), [("trainjob", 8), ("rayjob", 1)])
def test_a_hung_job_is_stopped_at_its_limit_resumes_and_costs_what_kueue_admitted(
    bed, platform, tiny_model, tmp_path, target, epochs
):
    laptop = {"cwd": tmp_path, "env": {"KUBECONFIG": str(platform.kubeconfig)}}
    store = open_store(platform.record.store, {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite_outside})
    run, launcher = RunFolder(store, target), platform.launcher()
    job = {"name": target, "target": target, "queue": "team-a", "workers": 1, "device": "cpu", "cpu": 1}
    job |= {"model": str(bed.share(tiny_model)), "data": "sample", "max_samples": 64, "max_eval_samples": 8}
    job |= {"epochs": epochs, "keep": "last", "batch_size": 2, "learning_rate": 1e-2}
    job |= {"checkpoint_seconds": 0, "examples": 0}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert bed.cli("connect", **laptop).returncode == 0
    document(bed.cli("submit", "job.yaml", "--detach", "--json", **laptop))

    def has_a_checkpoint():
        assert not (status := launcher.status(target)).state.final, status.verdict
        return checkpoints.newest_manifest(run)

    until(has_a_checkpoint, 600)
    with bed.paused("azurite"):  # training waits for its checkpoint, and so hangs
        let_a_day_pass(bed, workload_of(bed, target))
        until(lambda: launcher.status(target).state.final, 120, every=1)
        until(lambda: not bed.get("pods", "-n", "ray", "-l", f"tuneyard.io/job={target}")["items"], every=2)
    waited = bed.cli("wait", target, "--json", **laptop)
    stopped, step = json.loads(waited.stdout), checkpoints.newest_manifest(run).step
    resumed = bed.cli("submit", "job.yaml", "--json", **laptop)
    print(waited.stderr, resumed.stderr, sep="\n")

    assert (waited.returncode, stopped["reason"]) == (1, Reason.TIME_LIMIT)
    assert stopped["verdict"].endswith(f"resume at step {step}")
    assert DAY < stopped["cost"]["held_seconds"] < DAY + 900
    assert document(resumed)["state"] == "succeeded" and f"checkpoint at step {step}" in resumed.stderr

    until(lambda: condition(workload_of(bed, target), "Finished"), 120)
    workload = workload_of(bed, target)
    assert bed.cli("delete", target, **laptop).returncode == 0
    status = document(bed.cli("status", target, "--json", **laptop))
    print(status["cost"], status["phases"])
    resumed_for = changed(workload, "Finished") - changed(workload, "Admitted")
    held = stopped["cost"]["held_seconds"] + resumed_for.total_seconds()
    assert status["cost"]["held_seconds"] == pytest.approx(held, abs=2)
    assert status["cost"]["dollars"] == pytest.approx(held / 100, abs=0.02)
    phases = {"image", "install", "workers", "data", "model", "first_step", "training", "verification", "release"}
    assert phases <= status["phases"].keys()
    assert b"<th>Cost</th><td>$" in store.read(run.key(REPORT))
