"""prune, on a store that is written by hand."""

import io
import json
from datetime import timedelta
from pathlib import Path

import pytest

from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.documents import now
from workloads.artifacts.results import BaseModelRecord, Manifest, ResultFolder
from workloads.artifacts.runs import FrozenJob, Heartbeat, RunFolder, new_submission_id
from workloads.client import Client
from workloads.errors import InputError
from workloads.llm_training import cli
from workloads.serving.cluster_report import Report
from workloads.serving.settings import GatewayStatus, ModelStatus
from workloads.serving.settings import State as EndpointState
from workloads.storage.store import Store, open_store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_store(str(tmp_path / "tuneyard-store"))


@pytest.fixture
def stored(store):
    """Stores a run that ended some days ago. One that succeeded has a result."""

    def add(name, state="succeeded", *, days=40, owner=None, alias=None, model="hub/model", on="", **settings):
        ended, run = now() - timedelta(days=days), RunFolder(store, name)
        owner = Client()._destination.user if owner is None else owner
        job = FrozenJob(id=new_submission_id(), owner=owner, submitted=ended, settings={"model": model, **settings})
        job.cluster = on
        run.freeze(job, run.last_submission()[0])
        run.beat(Heartbeat(submission=job.id, state=state, updated=ended))
        store.write(run.key("data/id/rows.jsonl"), b"{}")
        store.write(run.key("checkpoints/step-1/weights"), b"12345")
        result, base = ResultFolder(store, name), BaseModelRecord(model=model, revision=None, layers={})
        if state == "succeeded":
            result.seal(Manifest(name=name, submitted=ended, base=base, settings=settings, libraries={}, files={}))
        if alias:
            Alias(store, alias).offer(result, owner, lambda present: Verdict(True, ""))

    return add


def names(**wanted):
    return {run.name for run in Client().prunable(**wanted)}


def test_by_default_only_your_own_old_runs_without_a_result_may_go(stored, store):
    stored("failed", "failed")
    stored("recent", "failed", days=2)
    stored("theirs", "failed", owner="bo")
    stored("unowned", "cancelled", owner="")
    stored("adapter")
    stored("unverified", "failed")
    store.write("runs/unverified/unverified/adapter_model.safetensors", b"")
    stored("damaged", "failed")
    store.write("runs/damaged/job.json", b"{")
    assert names() == {"failed"}
    assert names(older_than_days=1, owner="all") == {"failed", "recent", "theirs", "unowned"}
    assert names(results=True) == {"failed", "adapter", "unverified"}


def test_what_an_alias_its_rollback_another_result_or_a_live_job_needs_stays(stored, store):
    stored("oldest-rows", "failed")
    stored("base", data="pvc://work/runs/oldest-rows/data/id/rows.jsonl")
    stored("long-ago", alias="bot")
    stored("rollback", alias="bot")
    stored("served", alias="bot", model=store.url_of("models/base"))
    stored("latest-one", alias="latest")
    stored("parent")
    stored("by-name")
    stored("rows", "failed")
    stored("live", "running", days=0, start_from=store.url_of("lora/parent"), data=store.url_of("runs/rows/data/id"))
    stored("queued", "submitted", days=0, start_from="by-name")
    stored("unneeded", start_from=store.url_of("lora/long-ago"))
    assert names(results=True, older_than_days=0) == {"long-ago", "unneeded"}


def test_a_run_that_is_promoted_or_submitted_again_while_the_user_is_asked_stays(stored, store):
    for name, state in {"promoted": "succeeded", "again": "failed", "old": "succeeded"}.items():
        stored(name, state)
    listed = Client().prunable(results=True)
    Alias(store, "bot").offer(ResultFolder(store, "promoted"), "bo", lambda present: Verdict(True, ""))
    stored("again", "failed")
    assert [run.name for run in Client().prune(listed)] == ["old"]
    assert not [path for path in Path(store.url).rglob("*") if "old" in path.name]
    assert {status.name for status in Client().statuses()} == {"promoted", "again"}


@pytest.mark.parametrize(
    ("flags", "typed", "status", "removed"),
    [([], None, 2, False), ([], "\n", 0, False), ([], "y\n", 0, True), (["--yes"], None, 0, True)],
)
def test_the_command_lists_the_runs_and_asks_first(stored, store, monkeypatch, capsys, flags, typed, status, removed):
    class Keyboard(io.StringIO):
        def isatty(self):
            return typed is not None

    stored("failed", "failed")
    monkeypatch.setattr("sys.stdin", Keyboard(typed or "y\n"))
    assert cli.main(["prune", "--json", *flags]) == status
    printed = capsys.readouterr()
    assert "checkpoints, data" in printed.err
    assert (json.loads(printed.out).get("removed") == ["failed"], not store.list("runs")) == (removed, removed)


@pytest.mark.parametrize("url", ["pvc://models", "s3://team-lora", "s3://bucket/runs", "/mnt/models/"])
def test_what_a_result_needs_stays_in_a_store_that_is_named_like_one_of_its_folders(stored, url):
    stored("rows", "failed")
    stored("base")
    stored("served", alias="bot", model=f"{url}/models/base", data=f"{url}/runs/rows/data/id")
    assert names(results=True) == set()


def test_weights_without_a_manifest_and_a_failed_jobs_predictions_count_as_results(stored, store):
    stored("lost-manifest")
    store.write("lora/lost-manifest/adapter_model.safetensors", b"1")
    store.delete("lora/lost-manifest/manifest.json")
    stored("answered", "failed")
    store.write("predictions/answered.jsonl", b"{}")
    assert (names(), names(results=True)) == (set(), {"lost-manifest", "answered"})


def test_a_job_that_may_be_waiting_on_another_cluster_stays(stored):
    stored("queued", "submitted", days=2, on="platform lab, namespace ray")
    stored("preempted", "running", days=2, on="platform lab, namespace ray")
    stored("abandoned", "submitted", on="platform lab, namespace ray")
    stored("killed-here", "running", days=2)
    assert names(older_than_days=1) == {"abandoned", "killed-here"}
    assert "platform lab" in Client().run("queued").status().verdict


def test_a_silent_job_that_finishes_while_the_user_is_asked_keeps_its_result(stored, store):
    stored("late", "running")
    listed, run = Client().prunable(), RunFolder(store, "late")
    job, base = run.frozen_job(), BaseModelRecord(model="hub/model", revision=None, layers={})
    result = ResultFolder(store, "late")
    result.seal(Manifest(name="late", submitted=job.submitted, base=base, settings={}, libraries={}, files={}))
    run.beat(Heartbeat(submission=job.id, state="succeeded"))
    assert (len(listed), Client().prune(listed)) == (1, [])
    assert result.manifest()


def test_no_rollback_leads_to_another_result_that_took_a_pruned_name(stored, store):
    for name, days in {"first": 1, "reused": 40, "third": 40, "fourth": 40}.items():
        stored(name, alias="bot", days=days)
    alias = Alias(store, "bot")
    before = alias.target()
    assert [run.name for run in Client().prune(Client().prunable(results=True))] == ["reused"]
    assert (alias.target().name, alias.target().at) == ("fourth", before.at)
    stored("reused", model="hub/another", owner="bo", days=0)
    assert [alias.roll_back("ann", lambda result: None).name for _ in range(2)] == ["third", "first"]


def test_an_empty_owner_does_not_mean_the_runs_that_have_none(stored):
    stored("unowned", "failed", owner="")
    with pytest.raises(InputError):
        names(owner="")


def test_what_an_endpoint_serves_or_would_fall_back_on_stays(stored, store):
    for name in ("served", "fallback", "unused"):
        stored(name)
    planned = Client().prunable(results=True)
    models = [ModelStatus(name="served"), ModelStatus(name="@prod", last_checked=store.url_of("lora/fallback"))]
    report = Report(revision="1", status=GatewayStatus(state=EndpointState.IDLE, models=models))
    store.write(Report.key("bot", "id"), report.encode())
    assert names(results=True) == {"unused"}
    assert [run.name for run in Client().prune(planned)] == ["unused"]


def test_with_nothing_to_prune_the_command_names_the_flags_that_would_widen_it(stored, capsys):
    stored("recent", "failed", days=2)
    assert cli.main(["prune", "--results"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "last 30 days (--older-than)" in printed and "--owner" in printed and "--results" not in printed


def test_an_alias_without_its_sign_is_suggested_in_place_of_a_job(stored):
    stored("bot-2", alias="bot")
    with pytest.raises(InputError, match='did you mean "@bot"'):
        Client().run("bot")


def test_a_pruned_name_is_not_suggested_for_itself_while_its_empty_folder_is_listed(stored, monkeypatch):
    monkeypatch.setattr(Store, "folders", lambda store, prefix: ("gone", "other"))
    with pytest.raises(InputError, match="`list` shows those that there are"):
        Client().run("gone")
