"""One suite for every scheme."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import AZURITE_KEY, connection_string, free_port
from workloads.errors import InputError, UnavailableError
from workloads.storage import store as stores
from workloads.storage.store import open_store


@pytest.fixture
def store(place):
    return open_store(*place)


def test_what_is_written_is_read_back(store):
    store.write("a/b.txt", b"first")
    store.write("a/b.txt", b"second")
    assert store.read("a/b.txt") == b"second"


def test_an_empty_store_holds_nothing(store, tmp_path):
    assert (store.read("a"), store.list("a"), store.folders("a")) == (None, {}, ())
    with pytest.raises(FileNotFoundError):
        store.download("a", tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_a_file_of_several_parts_survives_the_round_trip(store, tmp_path):
    content = os.urandom(12 << 20)
    (tmp_path / "up").write_bytes(content)
    store.write("big", tmp_path / "up")
    store.download("big", tmp_path / "new" / "down")
    assert (tmp_path / "new" / "down").read_bytes() == content


@pytest.mark.parametrize("name", ["with space.jsonl", "données.csv", "100%.txt", "a+b=c&d (1).txt"])
def test_names_stay_as_typed(store, name):
    store.write(f"data/{name}", b"rows")
    assert store.list("data") == {name: 4}
    assert store.read(f"data/{name}") == b"rows"


def test_a_prefix_is_a_folder_and_not_the_start_of_a_name(store):
    for key in ("runs/a/x", "runs/a/deep/y", "runs/ab/x"):
        store.write(key, b"1")
    assert store.list("runs/a") == {"deep/y": 1, "x": 1}
    assert store.folders("runs") == ("a", "ab")
    store.remove("runs/a")
    assert store.list() == {"runs/ab/x": 1}


def test_of_many_who_create_one_key_only_one_succeeds(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create("once", b"%d" % n), range(8)))
    assert won.count(True) == 1
    assert store.read("once") == b"%d" % won.index(True)


def test_a_url_may_name_a_place_inside_a_store(place, store):
    store.write("data/train.jsonl", b"rows")
    assert open_store(store.url_of("data"), place.environ).list() == {"train.jsonl": 4}


def test_a_volume_is_found_where_it_is_mounted(tmp_path):
    open_store("pvc://shared/team", {"TUNEYARD_VOLUMES": f"other=/nowhere,shared={tmp_path}"}).write("a", b"1")
    assert (tmp_path / "team" / "a").read_bytes() == b"1"
    with pytest.raises(InputError, match="TUNEYARD_VOLUMES=shared=PATH"):
        open_store("pvc://shared/")


@pytest.mark.parametrize(
    "url",
    [
        "gs://bucket",
        "azure://container",
        "s3://",
        "https://a.example/b?sig=SECRET",
        "s3:/bucket",
        "a.blob.core.windows.net/c",
        "s3://KEY:SECRET@b/",
    ],
)
def test_a_mistyped_url_is_told_the_right_form(url):
    with pytest.raises(InputError, match=r"CONTAINER@ACCOUNT|s3://BUCKET|cannot hold a key") as caught:
        open_store(url)
    assert "SECRET" not in str(caught.value)


USES = {"read": lambda s: s.read("a"), "write": lambda s: s.write("a", b"1"), "list": lambda s: s.list("a")}


@pytest.mark.parametrize("use", USES)
def test_a_wrong_key_is_refused_at_once_and_never_shown(use, azure_place, s3_place):
    wrong = "V3JvbmdLZXk="
    text = azure_place.environ["AZURE_STORAGE_CONNECTION_STRING"].replace(AZURITE_KEY, wrong)
    for url, environ in [
        (azure_place.url, {"AZURE_STORAGE_CONNECTION_STRING": text}),
        (s3_place.url, s3_place.environ | {"AWS_SECRET_ACCESS_KEY": wrong}),
    ]:
        with pytest.raises(InputError, match="access is refused") as caught:
            USES[use](open_store(url, environ))
        assert wrong not in str(caught.value)


@pytest.mark.parametrize("use", USES)
def test_a_missing_container_is_named(use, azure_place):
    with pytest.raises(InputError, match="no such container"):
        USES[use](open_store("azure://missing@tests.blob.core.windows.net/", azure_place.environ))


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot write to .*file/store"):
        open_store(str(tmp_path / "file" / "store")).write("a", b"1")


def test_a_store_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(stores, "FIRST_CONTACT_TIMEOUT", 0)
    environ = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(f"http://127.0.0.1:{free_port()}")}
    with pytest.raises(UnavailableError, match="Check the address"):
        open_store("azure://runs@tests.blob.core.windows.net/", environ).read("a")


def test_s3_reads_a_profile_and_says_so_when_there_is_none(s3_place, tmp_path, monkeypatch):
    given = s3_place.environ
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    with pytest.raises(InputError, match="no credentials"):
        open_store(s3_place.url).read("a")
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url={given['AWS_ENDPOINT_URL']}\naws_access_key_id={given['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key={given['AWS_SECRET_ACCESS_KEY']}\n"
    )
    open_store(s3_place.url).write("a", b"1")
    assert open_store(*s3_place).read("a") == b"1"


def test_azure_without_a_login_says_to_log_in(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="az login"):
        open_store("azure://runs@tests.blob.core.windows.net/").read("a")


@pytest.mark.parametrize("verb", ["write", "create"])
def test_a_folders_file_is_on_the_disk_before_its_write_returns(tmp_path, monkeypatch, verb):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    getattr(open_store(str(tmp_path)), verb)("lora/job/manifest.json", b"{}")
    assert flushed == [(tmp_path / name).stat().st_ino for name in ("lora/job/manifest.json", "lora/job", "lora", "")]
