import itertools
import json
import traceback
from types import SimpleNamespace

import pytest

from tests.proxy import serving
from tests.workloads.data.rows import read, save
from workloads.config.source import Source
from workloads.data import sources
from workloads.errors import InputError, UnavailableError
from workloads.storage import retry
from workloads.storage.store import Store, open_store

ROW = b'{"prompt": "q", "completion": "a"}\n'
COMMIT = "c" * 40


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Gives each path its `answers` in turn, and the last from then on."""
    clock = itertools.count(1, sources.RETRY_SECONDS / 6)  # time runs out at the sixth failure
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    server = SimpleNamespace(answers={}, asked=[])

    def answer(_method, path, headers, _body):
        server.asked.append((path, headers["Authorization"]))
        answers = server.answers.get(path.partition("?")[0], [(404, {}, b"")])
        return answers.pop(0) if answers[1:] else answers[0]

    with serving(answer) as server.url:
        yield server


@pytest.mark.parametrize(
    ("location", "local"),
    [
        ("rows.jsonl", True),
        ("missing/rows.jsonl", True),
        ("here/missing", True),
        ("./sample", True),
        ("~/rows", True),
        ("sample", False),
        ("owner/name", False),
        ("hf://datasets/here/name@main", False),
        ("s3://bucket/rows.jsonl", False),
    ],
)
def test_a_location_is_a_path_unless_it_can_only_be_something_else(tmp_path, monkeypatch, location, local):
    monkeypatch.chdir(save(tmp_path / "here/file", "").parents[1])
    assert sources.is_local(location) == local


def test_an_empty_location_does_not_mean_the_sample():
    with pytest.raises(ValueError, match="at least 1 character"):
        Source(data="")


def test_a_download_outlasts_a_busy_server_and_a_dropped_connection(server, tmp_path):
    cut_short = (200, {"content-length": 1000}, ROW * 2)
    server.answers["/old"] = [(302, {"Location": "/rows"}, b"")]
    server.answers["/rows"] = [(503, {}, b""), (429, {}, b""), cut_short, (200, {}, ROW)]
    assert sources.fetch(f"{server.url}/old?sig=1", tmp_path).read_bytes() == ROW
    assert server.asked[0][0] == "/old?sig=1"


@pytest.mark.parametrize(
    ("status", "error", "tries"), [(403, InputError, 1), (404, InputError, 1), (500, UnavailableError, 6)]
)
def test_a_failed_download_never_shows_its_signature(server, tmp_path, caplog, status, error, tries):
    caplog.set_level("INFO")
    server.answers["/rows.jsonl"] = [(status, {}, b"")]
    url = server.url.replace("//", "//me:SECRET@") + "/rows.jsonl?sig=SECRET"
    with pytest.raises(error, match=rf"cannot download {server.url}/rows.jsonl \({status}\)") as raised:
        sources.fetch(url, tmp_path)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + caplog.text
    assert len(server.asked) == tries


def test_a_hub_data_set_brings_only_the_files_that_are_needed(server, tmp_path):
    files = ["README.md", "en/train-00000-of-00001.jsonl", "en/test.jsonl", "de/train-00000-of-00001.jsonl"]
    listing = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    server.answers["/api/datasets/owner/name/revision/v1"] = [(429, {}, b""), (200, {}, json.dumps(listing).encode())]
    headers = {"ETag": '"1"', "X-Repo-Commit": COMMIT}
    server.answers[f"/datasets/owner/name/resolve/{COMMIT}/{files[1]}"] = [(200, headers, ROW)]
    environ = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_token"}
    folder = sources.fetch("owner/name@v1", tmp_path / "copy", environ, Source(dataset="en"))
    assert len(read(folder, dataset="en")) == 1
    assert {token for _, token in server.asked} == {"Bearer hf_token"}


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "RepoNotFound", "no file or folder owner/name, and the hub shows you no"), (403, "GatedRepo", "is gated")],
)
def test_a_refusal_by_the_hub_is_put_into_words(server, tmp_path, status, code, message):
    server.answers["/api/datasets/owner/name"] = [(status, {"X-Error-Code": code}, b"")]
    with pytest.raises(InputError, match=message):
        sources.fetch("owner/name", tmp_path, {"HF_ENDPOINT": server.url})


def test_a_store_url_names_a_file_or_a_folder(azure_place, tmp_path):
    store = open_store(azure_place.url, azure_place.environ)
    for name in ("train.jsonl", "val.jsonl", "test.jsonl"):
        store.write(f"data/{name}", ROW)
    folder = sources.fetch(store.url_of("data") + "/", tmp_path / "a", azure_place.environ)
    assert sorted(path.name for path in folder.iterdir()) == ["train.jsonl", "val.jsonl"]
    assert sources.fetch(store.url_of("data/test.jsonl"), tmp_path / "b", azure_place.environ).read_bytes() == ROW
    with pytest.raises(InputError, match=r"there is nothing at .*/dat\. Upload"):
        sources.fetch(store.url_of("dat"), tmp_path / "c", azure_place.environ)


def test_an_empty_folder_is_called_that_to_a_key_that_opens_nothing_else(azure_place, tmp_path, monkeypatch):
    def refuse(store, key, path):
        raise InputError("access is refused")

    monkeypatch.setattr(Store, "download", refuse)
    url = azure_place.url.rstrip("/")
    for name, words in {"data": "there is nothing at", "rows.csv": "access is refused"}.items():
        with pytest.raises(InputError, match=words):
            sources.fetch(f"{url}/{name}", tmp_path, azure_place.environ)
