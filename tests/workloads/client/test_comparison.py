import json

import pytest

from tests.workloads.evaluation.test_report import HOSTILE, Page
from tests.workloads.stored_runs import StoredRuns
from workloads.artifacts.documents import now
from workloads.artifacts.runs import HELD_OUT, FrozenJob, Heartbeat, RunFolder, new_submission_id
from workloads.artifacts.verify import deep
from workloads.client import Client
from workloads.errors import InputError
from workloads.llm_training.cli import main


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return StoredRuns(tmp_path)


@pytest.fixture
def client(stored):
    return Client({"store": str(stored.folder), "target": "local"})


def with_other_training_rows(stored, run, validation=lambda examples: examples):
    path = stored.folder / "lora" / run.name / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["data"]["sha256"] = run.name
    path.write_text(json.dumps(manifest))
    rows = deep.unpack(stored.store.read(run.key(HELD_OUT)))
    stored.store.write(run.key(HELD_OUT), deep.pack(deep.HeldOut(validation(rows.examples), rows.pool)))


def test_only_the_settings_that_differ_are_shown_beside_the_scores(stored, client):
    metrics = {"loss": {"before": 3, "after": 1}, "judge": {"before": None, "after": None}}
    stored.copy("faster", {"learning_rate": 0.5, "name": "faster"}, metrics=metrics)
    comparison, first = client.compare("finished", client.run("faster")), client.run("finished").status()
    assert list(comparison.settings) == ["learning_rate"] and comparison.settings["learning_rate"]["faster"] == 0.5
    assert comparison.scores == {
        "loss": {"finished": first.eval_loss["after"], "faster": 1},
        "judge": {"finished": None, "faster": None},
    }
    assert comparison.same_rows is True and not comparison.warnings


def test_runs_compare_by_their_validation_tokens_whatever_they_trained_on(stored, client):
    with_other_training_rows(stored, stored.copy("more-rows"))
    with_other_training_rows(stored, stored.copy("other-rows"), lambda examples: [*examples, examples[0]])
    assert client.compare("finished", "more-rows").same_rows is True
    comparison = client.compare("finished", "other-rows", "more-rows")
    assert comparison.same_rows is False and [run.validation_rows for run in comparison.runs] == [1, 2, 1]
    assert "different rows" in comparison.warnings[0]
    assert "finished, more-rows against other-rows" in Page(comparison.save_page("page.html")).text


@pytest.mark.parametrize("state", ["running", "failed"])
def test_a_run_without_a_result_has_its_curves_and_unknown_rows(stored, client, state):
    run = stored.copy("open")
    stored.store.remove("lora/open")
    run.beat(Heartbeat(state=state, updated=now()))
    run.write_lines("metrics.jsonl", [json.dumps({"step": 3, "steps": 9, "loss": 2, "eval_loss": 1.25})])
    comparison = client.compare("open", "finished")
    table = comparison.score_table()
    assert [table[label][0] for label in ("state", "steps", "validation loss so far")] == [state, "3 of 9", "1.2500"]
    assert comparison.same_rows is None and comparison.warnings
    assert Page(comparison.save_page("page.html")).text.count("━ open") == 2


def test_a_damaged_run_does_not_hide_the_others(stored, client):
    stored.copy("damaged")
    stored.store.write("lora/damaged/manifest.json", b"{")
    assert [run["reason"] for run in client.compare("damaged", "finished").to_json()["runs"]] == [
        "unreadable",
        "succeeded",
    ]


def test_the_command_takes_aliases_and_keeps_users_text_as_text(stored, tmp_path, capsys):
    stored.copy("hostile", {"system": f"{HOSTILE} [bold]\x1b[2J"})
    assert main(["compare", "@latest", "hostile", "interrupted", "--store", str(stored.folder), "--json"]) == 0
    printed = capsys.readouterr()
    document = json.loads(printed.out)
    assert [run["name"] for run in document["runs"]] == ["finished", "hostile", "interrupted"]
    assert f"{HOSTILE} [bold]\\x1b[2J" in printed.err and "\x1b" not in printed.err
    assert document["page"] == str(tmp_path / "compare-finished-hostile-interrupted.html")
    page = Page(document["page"])
    assert HOSTILE in page.text and "polyline" in page.tags
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}


@pytest.mark.parametrize("names", [["finished"], ["finished", "@latest"], ["finished", "nobody"], ["finished"] * 17])
def test_too_few_too_many_or_unknown_jobs_are_refused(client, names):
    with pytest.raises(InputError):
        client.compare(*names)


def test_an_evaluate_job_shows_the_result_that_it_measured_and_no_training_settings(stored, client):
    for name, rank in {"first": 4, "second": 16}.items():
        inputs = {"result": stored.store.url_of(f"lora/{name}"), "chosen": []}
        job = FrozenJob(id=new_submission_id(), kind="evaluate", settings={"lora_rank": rank}, inputs=inputs)
        RunFolder(stored.store, f"of-{name}").freeze(job, 0)
    assert client.compare("of-first", "of-second").settings == {"result": {"of-first": "first", "of-second": "second"}}
