import json
import shutil

import pytest

from infra import datasets
from tests.infra.platforms import aks, plan_of
from tests.infra.web import served
from workloads.errors import InputError
from workloads.storage.store import open_store

ROW = '{"prompt": "a", "completion": "b"}\n'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(azure_place):
    return open_store(*azure_place)


def prepared(folder, source, **keys):
    return datasets.prepare(plan_of(folder, aks(datasets={"data": str(source)}, **keys)))["data"]


def files(folder, **contents):
    for name, content in contents.items():
        (folder / f"{name}.jsonl").write_text(content)
    return {f"{name}.jsonl": folder / f"{name}.jsonl" for name in contents}


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_viggo_is_downloaded_once_and_converted_to_the_samples_rows(tmp_path, shared):
    with served(shared / "data/viggo") as address:
        source = f"viggo@{address}"
        first = datasets.hashes(prepared(tmp_path, source))
    again = prepared(tmp_path, source)
    assert datasets.hashes(again) == first
    for name in "train.jsonl", "val.jsonl", "test.jsonl":
        assert rows(again[name]) == rows(shared / "data/viggo" / name)


def test_viggo_that_was_saved_again_is_refused_by_its_hash(tmp_path, shared):
    copy = shutil.copytree(shared / "data/viggo", tmp_path / "copy", ignore=shutil.ignore_patterns("*.json*"))
    (copy / "valid.csv").write_bytes((copy / "valid.csv").read_bytes() + b"\n")
    with pytest.raises(InputError, match=r"not ViGGO's valid\.csv"):
        prepared(tmp_path, f"viggo@{copy}")


def test_bad_rows_of_every_dataset_are_reported_together(tmp_path):
    (tmp_path / "split").mkdir()
    files(tmp_path / "split", train=ROW, val=ROW + "{broken\n")
    files(tmp_path, other="{broken\n" + ROW)
    with pytest.raises(InputError, match=r"(?s)datasets\.data: .*val\.jsonl.*line 2.*datasets\.more: .*line 1"):
        datasets.prepare(plan_of(tmp_path, aks(datasets={"data": "split", "more": "other.jsonl"})))


def test_table_is_checked_with_the_platforms_templates_and_becomes_the_training_file(tmp_path):
    (tmp_path / "test cases.csv").write_text("ticket,verdict\nslow,bug\n")
    assert list(prepared(tmp_path, "test cases.csv", defaults={"prompt": "{ticket}", "response": "{verdict}"})) == [
        "train.csv"
    ]


def test_only_what_changed_is_uploaded_again(tmp_path, store):
    assert datasets.upload(store, "data", files(tmp_path, train=ROW, val=ROW)) == ["train.jsonl", "val.jsonl"]
    assert datasets.upload(store, "data", files(tmp_path, train=ROW, val=ROW)) == []
    assert datasets.upload(store, "data", files(tmp_path, train=ROW, val=ROW.replace("b", "c"))) == ["val.jsonl"]


def test_file_that_the_dataset_no_longer_has_goes_and_the_users_own_stays(tmp_path, store):
    datasets.upload(store, "data", files(tmp_path, train=ROW, val=ROW))
    store.write("data/notes.txt", b"mine")
    datasets.upload(store, "data", files(tmp_path, train=ROW))
    assert set(store.list("data")) == {"train.jsonl", "notes.txt"}


def test_users_own_file_is_never_overwritten(tmp_path, store):
    store.write("data/train.jsonl", b"mine")
    with pytest.raises(InputError, match="is not the platform's"):
        datasets.upload(store, "data", files(tmp_path, val=ROW, train=ROW))
    assert store.list() == {"data/train.jsonl": 4}


def test_upload_that_was_cut_before_its_receipt_goes_on(tmp_path, store):
    store.write("data/train.jsonl", ROW.encode())
    wanted = files(tmp_path, train=ROW, val=ROW)
    datasets.upload(store, "data", wanted)
    assert datasets.uploaded(store, "data") == datasets.hashes(wanted)
