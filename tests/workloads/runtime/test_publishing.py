"""Which results take an alias, with real jobs on a tiny model."""

import json
import shutil
from pathlib import Path

import pytest

from tests.workloads.data.rows import save
from workloads.artifacts import followups
from workloads.artifacts.aliases import Alias
from workloads.client import Client
from workloads.config.job import Inference
from workloads.config.kinds import MergeSpec
from workloads.errors import InputError, Reason, UnavailableError
from workloads.llm_training import cli
from workloads.runtime import kinds
from workloads.storage.store import open_store
from workloads.trainer import evaluation, methods

WORSE = {"learning_rate": 1e-3}


def pointer(alias="bot"):
    return Path(f"tuneyard-store/aliases/{alias}.txt").read_text().rpartition("/")[2]


def outcome(status):
    return status.exit_status, status.promoted, status.reason


def test_a_worse_an_unchanged_and_an_unrelated_result_each_leave_a_named_alias_alone(tune, tiny_model, tmp_path):
    first = tune("first", alias="bot", epochs=2)
    assert (outcome(first), first.alias, Client().latest()) == ((0, True, Reason.SUCCEEDED), "bot", None)

    worse = tune("worse", alias="bot", **WORSE)
    assert outcome(worse) == (0, False, Reason.NOT_PROMOTED)
    assert f"{worse.eval_loss['after']:.4f} against {first.eval_loss['after']:.4f}" in worse.verdict
    assert outcome(tune("unchanged", alias="bot", learning_rate=1e-30)) == (1, False, Reason.NOT_IMPROVED)

    recipes = [{"prompt": f"Soup {n}?", "completion": f"Boil {n} leeks, then stir slowly."} for n in range(20)]
    other_rows = save(tmp_path / "recipes.jsonl", recipes)
    other_task = tune("other-task", alias="bot", epochs=4, data=other_rows, eval_data=None)
    assert outcome(other_task) == (0, False, Reason.NOT_PROMOTED) and "on the rows of first" in other_task.verdict
    other_base = tune("other-base", alias="bot", epochs=4, model=str(shutil.copytree(tiny_model, tmp_path / "copy")))
    assert outcome(other_base) == (0, False, Reason.NOT_PROMOTED) and "its base model is" in other_base.verdict
    assert pointer() == "first" and Client().verify("worse").adapter == worse.adapter


def test_a_better_result_takes_the_alias_and_rollback_restores_the_one_before(tune, capsys):
    tune("first", alias="bot", **WORSE)
    better = tune("better", alias="@bot", start_from="@bot", scorers=["exact_match"])
    assert (outcome(better), pointer()) == ((0, True, Reason.SUCCEEDED), "better")
    assert Client().run("@bot").name == "better" and Client().verify("@bot").adapter == better.adapter
    assert Client().evaluate("@bot").wait().output["result"] == better.adapter

    assert cli.main(["rollback", "@bot"]) == 0 and pointer() == "first"
    assert cli.main(["promote", "@bot", "--alias", "staging"]) == 0 and pointer("staging") == "first"
    capsys.readouterr()
    assert cli.main(["aliases", "--json"]) == 0
    listed = [(each["alias"], each["by"], each["why"]) for each in json.loads(capsys.readouterr().out)["aliases"]]
    assert listed == [("bot", better.owner, "rolled back from better"), ("staging", better.owner, "promoted by hand")]
    assert cli.main(["promote", "better", "--alias", "none"]) == 2


@pytest.mark.parametrize(("early", "late"), [({"epochs": 2}, {}), ({}, {"epochs": 2})])
def test_of_two_jobs_that_finish_together_the_better_ends_up_on_the_alias(tune, monkeypatch, early, late):
    tune("first", alias="bot", **WORSE)
    tune("early", alias="none", **early)
    measure = evaluation.measure_alone

    def let_the_other_job_move_first(*arguments):
        monkeypatch.setattr(evaluation, "measure_alone", measure)
        Client().promote("early", "bot")
        return measure(*arguments)

    monkeypatch.setattr(evaluation, "measure_alone", let_the_other_job_move_first)
    assert tune("late", alias="bot", **late).promoted is bool(late)
    assert pointer() == ("late" if late else "early")


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_other_methods_compete_by_their_own_measure(tune, method):
    order = [("first", WORSE), ("better", {}), ("worse", WORSE)]
    assert [tune(name, method, alias="bot", **keys).promoted for name, keys in order] == [True, True, False]
    assert Client().verify("@bot").adapter.endswith("/better")


def test_a_job_that_is_stopped_while_it_compares_does_not_train_again(tune, monkeypatch):
    def fail(*_):
        raise UnavailableError("the store went away")

    tune("first", alias="bot", **WORSE)
    with monkeypatch.context() as broken:
        broken.setattr(Alias, "offer", fail)
        assert "`promote better --alias bot`" in tune("better", alias="bot").verdict
    monkeypatch.setattr(methods, "train", lambda _: pytest.fail("it trained again"))
    assert kinds.main("job.json") == 0 and pointer() == "better"


def test_a_damaged_result_keeps_its_alias_until_a_person_decides(tune):
    tune("first", alias="bot", **WORSE)
    Path("tuneyard-store/lora/first/adapter_model.safetensors").write_bytes(b"")
    assert (outcome(tune("better", alias="bot")), pointer()) == ((0, False, Reason.NOT_PROMOTED), "first")


def test_latest_stays_with_a_better_result_on_the_same_rows_and_moves_where_the_rows_differ(tune):
    tune("good")
    assert (outcome(tune("worse", **WORSE)), Client().latest()) == ((0, False, Reason.NOT_PROMOTED), "good")
    unoffered = tune("unoffered", alias="none", epochs=2)
    assert (outcome(unoffered), unoffered.alias, Client().latest()) == ((0, False, Reason.NOT_PROMOTED), None, "good")
    other = tune("other", max_eval_samples=3, **WORSE)
    assert other.promoted and Client().latest() == "other" and "different rows" in other.notes[-1]
    assert Client().rollback().name == Client().latest() == "good"


def test_no_alias_moves_for_a_result_that_made_a_scorer_worse(tune, tmp_path):
    counting = "calls = []\ndef tiring(answer, row):\n    calls.append(1)\n    return len(calls) % 2\n"
    (tmp_path / "scorers.py").write_text(counting)  # each row is scored before, and then after
    status = tune("job", scorers=["scorers.py:tiring"])
    assert (outcome(status), Client().latest()) == ((1, False, Reason.NOT_IMPROVED), None)
    assert "tiring fell from 1.0000 to 0.0000" in status.verdict


def test_a_command_without_a_result_does_not_silently_take_that_of_another_teams_queue(tune, caplog):
    owner, manifest = tune("theirs").owner, Path("tuneyard-store/lora/theirs/manifest.json")
    document = json.loads(manifest.read_text())
    document["settings"] |= {"target": "rayjob", "queue": "search"}
    manifest.write_text(json.dumps(document))

    def settled(user, queue, result=""):
        spec = MergeSpec(job=Inference(target="rayjob", queue=queue), result=result, chosen=[])
        return followups.settle(spec, open_store("tuneyard-store"), user)[2].manifest.name

    with pytest.raises(InputError, match=f"is from queue search, and belongs to {owner}"):
        settled("bo", "ads")
    assert settled(owner, "ads") == settled("bo", "search") == settled("bo", "ads", "latest") == "theirs"

    job = Path("tuneyard-store/runs/theirs/job.json")  # as after a teardown, when the cluster's name for a user is gone
    job.write_text(json.dumps(json.loads(job.read_text()) | {"owner": "admin"}))
    assert Client().verify().adapter.endswith("/theirs") and "is from queue search" in caplog.text
