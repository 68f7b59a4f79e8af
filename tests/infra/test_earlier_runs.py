"""A team that gains members finds its earlier work in its own store, and nobody else's."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from infra import earlier_runs
from infra.earlier_runs import RECEIPT, EarlierRuns
from infra.kube import Access, Kube
from infra.program.stores import TeamStoreProvider
from tests.infra.platforms import existing, plan_of
from workloads.artifacts import history
from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.documents import now
from workloads.artifacts.results import Manifest, ResultFolder, result_names
from workloads.artifacts.runs import FrozenJob, Heartbeat, RunFolder, new_submission_id
from workloads.client import Client
from workloads.errors import InputError, UnavailableError
from workloads.storage.store import Store, open_store

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def shared(tmp_path):
    return open_store(str(tmp_path / "shared"))


@pytest.fixture
def own(tmp_path):
    return open_store(str(tmp_path / "search"))


@pytest.fixture
def earlier(shared, own):
    return EarlierRuns(shared, own, "search", "first", readable=["data"])


def submit(store, name, queue="search", **settings):
    run = RunFolder(store, name)
    job = FrozenJob(id=new_submission_id(), owner="ann", queue=queue, settings={"store": f"{store.url}/", **settings})
    run.freeze(job, run.last_submission()[0])
    store.write(run.key(f"data/{job.id}/rows.jsonl"), f"rows of {queue}".encode())
    return job


def finish(store, name, *aliases):
    job, result = RunFolder(store, name).frozen_job(), ResultFolder(store, name)
    store.write(f"{result.prefix}/weights", name.encode())
    base = {"model": "base", "revision": None, "layers": {}}
    result.seal(Manifest(name=name, submitted=job.submitted, base=base, settings=job.settings, libraries={}, files={}))
    RunFolder(store, name).beat(Heartbeat(submission=job.id, state="succeeded"))
    for alias in aliases:
        Alias(store, alias).offer(result, "ann", lambda present: Verdict(True, "it is better"))


def train(store, name, queue="search", aliases=(), **settings):
    submit(store, name, queue, **settings)
    finish(store, name, *aliases)


def files(store):
    return {key: store.read(key) for key in store.list()}


def test_team_gets_its_runs_and_results_on_any_store_and_the_shared_store_stays_as_it_was(place):
    shared, own = (open_store(f"{place.url.rstrip('/')}/{part}", place.environ) for part in ("shared", "search"))
    train(shared, "ours", aliases=["bot"])
    train(shared, "theirs", "vision", aliases=["their-bot"])
    train(shared, "on-a-laptop", None)
    for name in ("ours", "theirs"):
        shared.write(f"predictions/{name}.jsonl", b"answers")
    before, earlier = files(shared), EarlierRuns(shared, own, "search", "first")
    assert not earlier.is_copied()
    earlier.copy()
    assert earlier.is_copied() and files(shared) == before
    assert [entry.name for entry in history.newest_first(own)] == ["ours"]
    assert (own.read("lora/ours/weights"), own.read("predictions/ours.jsonl")) == (b"ours", b"answers")
    assert Alias(own, "bot").url() == own.url_of("lora/ours")
    assert not any(word in f"{key} {content}" for key, content in files(own).items() for word in ("their", "laptop"))


def test_alias_points_at_the_last_of_the_teams_results_and_rolls_back_among_those(shared, own, earlier):
    for name, queue in [("first", "search"), ("between", "vision"), ("second", "search"), ("last", "vision")]:
        train(shared, name, queue, aliases=["latest"])
    earlier.copy()
    assert Alias(own, "latest").result().name == "second"
    assert Alias(own, "latest").roll_back("ann", lambda result: None).name == "first"


def test_urls_lead_to_the_teams_copies_and_inputs_come_along_but_no_other_teams_result(shared, own, earlier):
    train(shared, "base")
    train(shared, "theirs", "vision")
    for key in ("staged/models/m-1/config.json", "staged/models/m-2/config.json", "by-hand/a.jsonl", "by-hand/b.jsonl"):
        shared.write(key, b"input")
    paths = {"start_from": "lora/base", "model": "staged/models/m-1", "eval_data": "by-hand/a.jsonl"}
    submit(shared, "next", data=shared.url_of("data"), **{key: shared.url_of(path) for key, path in paths.items()})
    submit(shared, "borrowed", start_from=shared.url_of("lora/theirs"))
    notes = earlier.copy()
    moved = {key: own.url_of(path) for key, path in paths.items()} | {"store": f"{own.url}/"}
    assert RunFolder(own, "next").frozen_job().settings == moved | {"data": shared.url_of("data")}
    assert ([*own.list("staged")], [*own.list("by-hand")]) == (["models/m-1/config.json"], ["a.jsonl"])
    assert result_names(own) == {"base"}
    assert any("borrowed" in note and "lora/theirs" in note for note in notes)


def test_name_that_was_taken_over_brings_none_of_the_other_teams_rows(shared, own, earlier):
    submit(shared, "reused", "vision")
    submit(shared, "reused")
    earlier.copy()
    assert RunFolder(own, "reused").last_submission()[0] == 2
    assert not any(b"vision" in content for content in files(own).values())


def test_copy_that_was_cut_short_is_completed(shared, own, earlier, monkeypatch):
    def fail_at_the_job(store, key, content):
        if key.endswith("job.json"):
            raise UnavailableError("the store went away")
        write(store, key, content)

    train(shared, "ours", aliases=["bot"])
    write = Store.write
    with monkeypatch.context() as broken, pytest.raises(UnavailableError):
        broken.setattr(Store, "write", fail_at_the_job)
        earlier.copy()
    earlier.copy()
    assert RunFolder(own, "ours").frozen_job() and Alias(own, "bot").result().name == "ours"


def test_job_that_ends_after_the_copy_follows_but_what_the_team_did_since_stays(shared, own, earlier):
    train(shared, "pruned", aliases=["bot"])
    for name in ("late", "resumed"):
        submit(shared, name)
    earlier.copy()
    own.remove("runs/pruned"), own.remove("lora/pruned")
    train(own, "resumed", aliases=["bot"])
    train(own, "same-name")
    before = {name: RunFolder(own, name).frozen_job() for name in ("resumed", "same-name")}
    finish(shared, "late", "bot"), finish(shared, "resumed"), train(shared, "same-name")
    assert not earlier.is_copied()
    EarlierRuns(shared, own, "search", "after a rebuild").copy()
    assert result_names(own) == {"late", "resumed", "same-name"}
    assert {name: RunFolder(own, name).frozen_job() for name in before} == before
    assert Alias(own, "bot").result().name == "resumed"


def test_run_that_later_claims_the_teams_queue_is_copied_only_if_the_team_was_back_in_between(
    shared, own, earlier, monkeypatch
):
    monkeypatch.setattr(earlier_runs, "now", lambda: now() - timedelta(days=1))
    earlier.copy()
    monkeypatch.undo()
    train(shared, "later")
    earlier.copy()
    assert not result_names(own)
    EarlierRuns(shared, own, "search", "second").copy()
    assert result_names(own) == {"later"}


def test_up_gives_a_named_store_the_datasets_and_the_runs_with_the_teams_own_keys(s3_place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    urls = {name: f"{s3_place.url}{name}/" for name in ("shared", "search", "usage")}
    team = {"gpus": 1, "members": ["ann"], "store": urls["search"]}
    places = {"store": urls["shared"], "usage_store": urls["usage"], "store_env": [*s3_place.environ]}
    plan = plan_of(tmp_path, existing(**places, teams={"search": team}, datasets={"faq": "rows.jsonl"}))
    shared, own = (open_store(urls[name], s3_place.environ) for name in ("shared", "search"))
    shared.write("data/train.jsonl", b"by hand")
    train(shared, "ours", data=shared.url_of("faq"))
    for name, value in s3_place.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Kube, "get", lambda kube, manifest: {"metadata": {"uid": "first"}})
    spec = {"team": "search", "shared": urls["shared"], "store": urls["search"]}
    props = {"spec": json.dumps(spec), "access": Access(None, "bed").to_json(), "file": str(plan.file)}
    provider = TeamStoreProvider()
    with pytest.raises(InputError, match="TEAM_SEARCH_AWS_ACCESS_KEY_ID"):
        provider.apply(spec, props, True)

    for name, value in s3_place.environ.items():
        monkeypatch.setenv(f"TEAM_SEARCH_{name}", value)
    made = provider.create(props)
    assert (own.read("data/train.jsonl"), [*own.list("faq")]) == (b"by hand", ["train.jsonl"])
    assert RunFolder(own, "ours").frozen_job().settings["data"] == own.url_of("faq")
    assert not provider.read(made.id, made.outs).outs["drift"]
    train(shared, "late")
    assert provider.read(made.id, made.outs).outs["drift"]


def test_stored_receipt_opens(shared, own):
    own.write(RECEIPT, FORMATS / "2/earlier-runs.json")
    train(shared, "pruned"), train(shared, "new")
    EarlierRuns(shared, own, "search", "second").copy()
    assert result_names(own) == {"new"}


@pytest.fixture
def member(tmp_path, monkeypatch):
    """A member's client after the first release's runs were copied, with the shared store out of reach."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "1", tmp_path / "copy"))
    for path in Path("store/runs").glob("*/job.json"):
        job = json.loads(path.read_text())
        path.write_text(json.dumps(job | {"settings": job["settings"] | {"queue": "search"}}))
    monkeypatch.setenv("TUNEYARD_VOLUMES", f"work={Path('store').absolute()},search={Path('own').absolute()}")
    EarlierRuns(open_store("pvc://work/"), open_store("pvc://search/"), "search", "first").copy()
    shutil.rmtree("store")
    return Client({"store": "pvc://search/", "target": "local"})


def test_member_lists_and_verifies_a_result_of_the_first_release(member):
    assert {status.name for status in member.statuses()} == {"finished", "interrupted"}
    assert {status.name for status in member.statuses(queue="search")} == {"finished", "interrupted"}
    assert (member.latest(), member.run("finished").status().state) == ("finished", "succeeded")
    assert member.verify().adapter == "pvc://search/lora/finished"


@pytest.mark.proof
def test_member_resumes_a_checkpoint_of_the_first_release(member):
    from workloads.runtime.kinds import train as training

    assert training.main("own/runs/interrupted/job.json") == 0
    assert "Resuming from the checkpoint at step 1" in "\n".join(member.run("interrupted").logs())
    assert member.verify("interrupted", deep=True).reproduced_loss
