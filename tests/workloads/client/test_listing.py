"""`list` and a bare `status`, in a store that has many runs."""

import collections
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.proxy import azurite_behind
from workloads.artifacts import history
from workloads.artifacts.runs import FrozenJob, Heartbeat, RunFolder
from workloads.errors import InputError, Reason
from workloads.llm_training import Client, cli
from workloads.storage.store import Store, open_store

STORED = Path(__file__).parents[2] / "formats/1/store"
START = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def as_ann(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGNAME", "ann")


def submit(store, number, owner="bob", queue="a", state="failed"):
    job = FrozenJob(
        id=f"{number:016}", owner=owner, queue=queue, submitted=START + timedelta(hours=number), settings={}
    )
    run = RunFolder(store, f"job-{number}")
    run.freeze(job, run.last_submission()[0])
    run.beat(Heartbeat(submission=job.id, state=state, cause="no luck"))


def printed(capsys, *arguments):
    assert cli.main([*arguments, "--store", "store", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def requests(monkeypatch):
    """Counts what a server would be asked: one request for each call, and one for each further page of 1,000 names."""
    counted, call = collections.Counter(), Store._call

    def counting(store, verb, request):
        counted[verb] += 1
        answer = call(store, verb, request)
        if verb == "list":
            counted[verb] += len(answer["common_prefixes"] if isinstance(answer, dict) else answer) // 1000
        return answer

    monkeypatch.setattr(Store, "_call", counting)
    return counted


@pytest.mark.parametrize("release", ["this", "the first"])
def test_with_2000_runs_status_and_list_make_under_100_requests(release, requests, capsys, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # 8,000 writes
    if release == "this":
        store = open_store("store")
        for number in range(2000):
            submit(store, number, "ann" if number == 3 else "bob")
    else:
        for number in range(2000):
            shutil.copytree(STORED / "runs/interrupted", f"store/runs/job-{number}")

    requests.clear()
    newest = printed(capsys, "status")
    assert requests.total() < 100 and (release == "the first" or newest["name"] == "job-3")
    requests.clear()
    listed = printed(capsys, "list")["jobs"]
    assert requests.total() < 100 and len(listed) == 20
    assert release == "the first" or [job["name"] for job in listed] == [f"job-{n}" for n in range(1999, 1979, -1)]


def test_a_server_is_asked_for_one_page_of_a_long_history(azure_place, monkeypatch):
    monkeypatch.setattr(history, "_ONE_PAGE", 3)
    for number in range(5):
        submit(open_store(*azure_place), number)
    asked = []
    with azurite_behind(azure_place, lambda _, path, forward: asked.append(path) or forward()) as environ:
        newest = history.newest_first(open_store(azure_place.url, environ))
        assert [next(newest).name for _ in range(3)] == ["job-4", "job-3", "job-2"] and len(asked) == 1
        assert [entry.name for entry in newest] == ["job-1", "job-0"]


def test_list_filters_by_owner_queue_and_state(capsys):
    for number in range(30):
        submit(open_store("store"), number, *{0: ("ann", "b"), 1: ("bob", "b", "cancelled")}.get(number, ()))

    def names(*flags):
        return [job["name"] for job in printed(capsys, "list", *flags)["jobs"]]

    assert names("--owner", "me") == names("--owner", "ann") == ["job-0"]
    assert (names("--queue", "b"), names("--state", "cancelled")) == (["job-1", "job-0"], ["job-1"])
    assert (len(names()), len(names("--all")), names("--owner", "ann", "--queue", "a")) == (20, 30, [])
    with pytest.raises(InputError, match="Choose from: queued"):
        Client({"store": "store"}).statuses(state="runing")
    cli.main(["list", "--store", "store", "--owner", "me"])
    heading, row = map(str.split, capsys.readouterr().out.splitlines())
    assert (heading[:6], row[:4]) == (
        ["NAME", "STATE", "OWNER", "QUEUE", "GPUS", "AGE"],
        ["job-0", "failed", "ann", "b"],
    )


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("job.json", '"version": 1,', '"version": 2,'),
        ("status.json", '"version": 1,', '"version": 2,'),
        ("job.json", 'Z"', '"'),
        ("status.json", 'Z"', '"'),
        ("status.json", '"seconds_left"', '"other"'),
        ("status.json", "}", ""),
    ],
)
def test_one_unreadable_run_is_marked_and_the_others_are_listed(file, old, new, capsys):
    path = shutil.copytree(STORED, Path("store")) / "runs/interrupted" / file
    path.write_text(path.read_text().replace(old, new))
    reasons = {job["name"]: job["reason"] for job in printed(capsys, "list")["jobs"]}
    assert reasons == {"finished": Reason.SUCCEEDED, "interrupted": Reason.UNREADABLE}


def test_a_job_whose_owner_is_unknown_is_never_ended_by_default(capsys):
    shutil.copytree(STORED, "store")
    assert printed(capsys, "status")["name"] in ("finished", "interrupted")
    assert cli.main(["delete", "--store", "store", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["reason"] == Reason.NOT_FOUND
