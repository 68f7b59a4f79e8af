"""submit --like."""

import json
from pathlib import Path

import pytest

from workloads.artifacts.runs import FrozenJob, RunFolder, new_submission_id
from workloads.client import Client
from workloads.errors import InputError
from workloads.llm_training import cli
from workloads.storage.store import open_store


def settings(name):
    return json.loads(Path(f"tuneyard-store/runs/{name}/job.json").read_text())["settings"]


def test_a_stored_job_runs_again_with_only_the_changes_and_not_under_its_alias(tune, tmp_path):
    (scorer := tmp_path / "scorers.py").write_text("def constant(answer, row):\n    return 0.25\n")
    tune("first", alias="bot", lora_rank=4, seed=7, scorers=["scorers.py:constant"])
    scorer.unlink()
    (tmp_path / "job.yaml").write_text("epochs: 2\nlora_rank: 2\n")
    assert cli.main(["submit", "job.yaml", "--like", "@bot", "--name", "second", "--lora-rank", "6"]) == 0
    first, second = settings("first"), settings("second")
    changed = {key: value for key, value in second.items() if first[key] != value}
    assert changed == {"name": "second", "alias": "latest", "epochs": 2, "lora_rank": 6}
    assert Client().run("second").status().metrics["constant"]["after"] == 0.25

    assert Client({"method": "sft"}).like("first").job.learning_rate == 1e-4
    Client().evaluate("first", {"name": "scored"})
    with pytest.raises(InputError, match="Give the name of a fine-tune"):
        Client().like("scored")


def test_a_job_of_the_first_release_is_repeated_on_its_own_split_and_only_on_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = {"store": str(Path(__file__).parents[2] / "formats/1/store")}
    assert Client(place).like("finished").job.split_format == 1
    assert Client(place | {"data": "other.jsonl"}).like("finished").job.split_format == 2


@pytest.mark.parametrize(("keys", "is_told"), [({}, True), ({"alias": "bot"}, False)])
def test_the_stored_jobs_alias_is_mentioned_unless_the_new_job_has_one(tmp_path, monkeypatch, caplog, keys, is_told):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "workloads")
    job = FrozenJob(id=new_submission_id(), settings={"alias": "bot"})
    RunFolder(open_store(str(tmp_path / "tuneyard-store")), "first").freeze(job, 0)
    Client(keys).like("first")
    assert ("not taken over" in caplog.text) is is_told


@pytest.mark.parametrize(("method", "keys"), [("lora", {"lora_rank"}), ("sft", set())])
def test_what_nobody_chose_for_the_new_job_does_not_count_as_chosen(tmp_path, monkeypatch, method, keys):
    monkeypatch.chdir(tmp_path)
    job = Client({"store": str(Path(__file__).parents[2] / "formats/1/store"), "method": method}).like("finished").job
    assert job.model_fields_set & {"lora_rank", "dpo_beta", "temperature", "image"} == keys
