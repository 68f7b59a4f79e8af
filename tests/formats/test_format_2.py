"""The files in 2/ were written by release 0.2. They are never changed, and must always open.

2/store/ has a finished and an interrupted run of each method and of `tune`, and one job of each kind that follows a
result. Their base model is 1/model/. Of an interrupted run's two checkpoints, only the newer was kept, and
only one run has its report.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from workloads.artifacts import fingerprint, history, integrity
from workloads.artifacts.aliases import Move
from workloads.artifacts.checkpoints import CheckpointManifest
from workloads.artifacts.growing_file import GrowingFile
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.results import Manifest
from workloads.artifacts.runs import FrozenJob, Heartbeat, RunFolder
from workloads.artifacts.tokens import TokensManifest
from workloads.client import Client
from workloads.config.files import load
from workloads.config.job import Job
from workloads.launchers.local.launcher import LocalLauncher
from workloads.runtime import kinds
from workloads.runtime.tracking import follower
from workloads.serving.fingerprint import stored as stored_fingerprint
from workloads.storage.store import open_store

FIRST, STORED = Path(__file__).with_name("1"), Path(__file__).with_name("2")
TRAINED = ["lora", "sft", "osft", "dpo", "grpo", "tune"]
DOCUMENTS = {
    "runs/*/job.json": FrozenJob,
    "runs/*/submissions/*.json": FrozenJob,
    "runs/*/status.json": Heartbeat,
    "runs/*/checkpoints/*/manifest.json": CheckpointManifest,
    "runs/*/tokens/*/manifest.json": TokensManifest,
    "lora/*/manifest.json": Manifest,
    "models/*/manifest.json": Manifest,
    "*/*/fingerprint.json": fingerprint.Fingerprint,
    "aliases/*/*.json": Move,
}


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    shutil.copytree(FIRST / "model", "model")
    shutil.copy(FIRST / "rows.jsonl", ".")
    monkeypatch.syspath_prepend(Path.cwd())  # for scorer.py
    monkeypatch.setenv("TUNEYARD_VOLUMES", f"work={Path('store').absolute()}")
    return Client({"store": "pvc://work/", "target": "local"})


def part_of(read, stored):
    """Returns `read` without the keys that a later release has added to `stored`."""
    if isinstance(stored, dict):
        return {key: part_of(read[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [part_of(*pair) for pair in zip(read, stored, strict=True)]
    return read


def test_the_job_file_opens():
    job = load(STORED / "job.yaml", Job)
    assert (job.max_steps, job.keep, job.alias, job.group_by) == (200, "last", "support-bot", "customer_id")


@pytest.mark.parametrize("pattern", DOCUMENTS)
def test_each_document_opens_whole(pattern):
    paths = sorted((STORED / "store").glob(pattern))
    assert paths
    for path in paths:
        stored, read = json.loads(path.read_bytes()), DOCUMENTS[pattern].parse(path.read_bytes(), str(path))
        assert part_of(read.model_dump(mode="json"), stored) == stored, path
        if isinstance(read, FrozenJob):
            assert read.spec().job.name == stored["settings"]["name"]


@pytest.mark.parametrize("name", [*TRAINED, "merge"])
def test_a_result_verifies_and_has_its_fingerprint(client, name):
    status = client.run(name).status()
    assert client.verify(name, deep=True).reproduced_loss == pytest.approx(status.eval_loss["after"], abs=1e-4)
    folder = open_store(status.adapter)
    assert fingerprint.read(folder, integrity.read_manifest(folder)).has_users_rows


@pytest.mark.parametrize("name", TRAINED)
def test_a_checkpoint_resumes_on_its_stored_tokens_to_the_weights_that_its_own_release_reached(client, name):
    for pointer in Path("store").glob("*/*.txt"):  # or the job would measure the alias's result too
        pointer.unlink()
    kinds.main(f"store/runs/{name}-interrupted/job.json")
    ours, theirs = (client.run(each).status() for each in (f"{name}-interrupted", name))
    log = "\n".join(client.run(ours.name).logs())
    assert "Resuming from the checkpoint" in log and "passed over" not in log and "tokenising" not in log
    assert (ours.best_step, len(ours.trials)) == (theirs.best_step, len(theirs.trials))
    resumed, unbroken = (load_file(next(Path("store").glob(f"*/{s.name}/*model.safetensors"))) for s in (ours, theirs))
    assert resumed.keys() == unbroken.keys()
    for key, tensor in resumed.items():
        assert tensor == pytest.approx(unbroken[key], abs=1e-3), key


def test_an_alias_has_its_past_and_rolls_back(client):
    (bot,) = (target for target in client.aliases() if target.alias == "bot")
    assert (bot.name, bot.by, bot.previous) == ("tune", "ann", ("pvc://work/lora/lora",))
    assert client.rollback("bot").name == "lora"


def test_the_history_has_each_submission_with_its_owner(client):
    entries = list(history.newest_first(open_store("pvc://work/")))
    assert [entry.name for entry in entries][:4] == ["merge", "predict", "evaluate", "tune-interrupted"]
    assert {entry.owner_key for entry in entries} == {history.owner_key("ann")}
    assert len(client.statuses(owner="ann")) == len(list(Path("store/runs").iterdir()))


def test_curves_trials_phases_and_the_jobs_that_follow_a_result_open(client):
    tuned = client.run("tune").status()
    assert len(tuned.trials) == 4 and tuned.validation_curve and tuned.phases["training"] > 0
    assert client.compare("lora", "tune").same_rows
    assert client.like("tune").job.learning_rate == tuned.trials[0]["settings"]["learning_rate"]
    assert client.run("evaluate").status().metrics["loss"] == pytest.approx(tuned.eval_loss, abs=1e-4)
    assert len(list(client.run("predict").predictions())) == 12


def test_a_resumed_run_keeps_its_trackers_run(client):
    stored = Path("store/runs/lora-interrupted/tracking.txt").read_text()
    assert follower._tracking_id(RunFolder(open_store("pvc://work/"), "lora-interrupted")) == stored


def test_the_fingerprint_that_was_computed_for_a_result_of_format_1_is_found(tmp_path):
    shutil.copytree(FIRST / "store", tmp_path, dirs_exist_ok=True)
    store = open_store(str(shutil.copytree(STORED / "computed", tmp_path, dirs_exist_ok=True)))
    assert len(stored_fingerprint(ResultReference.find(store, "finished"), store).probes) == 8


def test_a_log_that_is_still_in_parts_opens():
    lines = GrowingFile(open_store(str(STORED / "growing")), "log.txt").read()
    assert [int(line.split()[1]) for line in lines] == list(range(86))


def test_a_job_on_this_machine_has_its_submission(tmp_path):
    status = LocalLauncher(shutil.copytree(STORED / "local", tmp_path / "local")).status("job")
    assert (status.state, status.submission, status.owner) == ("succeeded", "0123456789abcdef", "ann")
