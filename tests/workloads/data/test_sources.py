import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.workloads.data.rows import read, save
from workloads.data import sources
from workloads.errors import InputError, UnavailableError
from workloads.job.source import Source
from workloads.storage.store import open_store

ROW = b'{"prompt": "q", "completion": "a"}\n'
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append((self.path, self.headers["Authorization"]))
        answers = self.server.answers.get(path, [(404, {}, b"")])
        status, headers, body = answers.pop(0) if answers[1:] else answers[0]
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Gives each path its `answers` in turn, and the last from then on."""
    monkeypatch.setattr(sources, "FIRST_WAIT", 0.001)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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


def test_a_download_outlasts_a_busy_server_and_a_dropped_connection(server, tmp_path):
    cut_short = (200, {"Content-Length": 1000}, ROW * 2)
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
