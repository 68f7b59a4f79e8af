"""`run` on this machine. It runs on a cluster in launchers/kubernetes/rayjob/test_jobs_on_the_bed.py."""

import base64
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from tests.commands import cli, document
from tests.workloads.runtime.kinds.commands import AWKWARD, ECHO
from workloads.artifacts.journal import Journal
from workloads.artifacts.runs import RunFolder
from workloads.config import record
from workloads.llm_training import Client, InputError, Program
from workloads.runtime import process
from workloads.storage.store import open_store


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_adapter(folder, value):
    """Another trainer's, beside the one-layer model that it names by a relative path."""
    (model := folder.with_name("base")).mkdir()
    (model / "config.json").write_text("{}")
    save_file({"model.q_proj.weight": np.ones((4, 4), np.float32)}, model / "model.safetensors")
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "./base"}))
    (folder / "manifest.json").write_text("of its own kind")
    shapes = {"A": (2, 4), "B": (4, 2)}
    save_file(
        {f"base_model.model.model.q_proj.lora_{k}.weight": np.full(s, value, np.float32) for k, s in shapes.items()},
        folder / "adapter_model.safetensors",
    )


def test_a_command_gets_its_arguments_as_typed_and_a_copy_of_its_folder(home):
    (home / "echo").write_text(f"#!{sys.executable}{ECHO}")
    (home / "echo").chmod(0o755)
    (home / ".env").write_text("KEY=1")
    open_store("tuneyard-store").write("data/rows.csv", b"a,b")

    ran = cli("run", "--fetch", "data", "--output", "out", "--json", "--", "./echo", *AWKWARD, ".env", cwd=home)

    result = document(ran)
    assert json.loads(Path(result["output"]["output"], "arguments.json").read_text()) == [*AWKWARD, ".env"]
    assert "\ndata echo\n" in ran.stderr and ".env stays behind" in ran.stderr
    run = Client().run()
    run.delete()
    assert run.status().state == "succeeded" and any(line.endswith(" data echo") for line in run.logs())


@pytest.mark.parametrize(
    ("command", "verdict", "exit_status"),
    [
        (["sh", "-c", "echo no luck >&2; exit 3"], "the command ended with status 3: no luck", 1),
        (["sh", "-c", "echo '\x1b[31mKeyError: 7\x1b[0m'; echo tidying; false"], "status 1: KeyError: 7", 1),
        (["python train.py"], 'cannot start "python train.py"', 2),
        (["true"], "left no folder out", 1),
    ],
)
def test_a_failure_is_told_in_one_sentence(home, command, verdict, exit_status):
    write_adapter(home / "out", 1)  # an earlier run's, which is not this one's result
    status = Client().execute(Program(command, adapter="out")).wait()
    assert verdict in status.verdict
    assert (status.state, status.exit_status, status.adapter) == ("failed", exit_status, None)


@pytest.mark.parametrize("value", [1, np.nan])
def test_an_adapter_is_published_only_if_it_verifies_and_is_kept_either_way(home, value):
    write_adapter(home / "made", value)
    client = Client({"name": "theirs"})

    status = client.execute(Program(["mv", "made", "out"], adapter="out")).wait()

    if value == 1:
        assert (status.state, client.latest(), client.verify().files) == ("succeeded", "theirs", 3), status.verdict
        assert "nothing has loaded it: `verify theirs --deep`" in status.verdict
    else:
        assert (status.state, client.latest()) == ("failed", None)
        assert Path(status.verdict.rpartition("kept at ")[2], "adapter_model.safetensors").exists()


def test_mistakes_are_refused_before_anything_is_stored(home):
    with pytest.raises(InputError, match=r'(?s)word of its own.*--adapter "\.\./out" must be inside.*--fetch takes'):
        Program("python train.py", adapter="../out", fetch=["https://example.com/rows.csv"])
    with pytest.raises(InputError, match=r"there is nothing at .*tuneyard-store/data"):
        Client().execute(Program(["true"], fetch=["data"]))
    assert not (home / "tuneyard-store").exists()


def test_an_output_that_is_one_file_is_kept():
    status = Client().execute(Program(["sh", "-c", "echo weights > model.pt"], output="model.pt")).wait()
    assert Path(status.output["output"], "model.pt").read_text() == "weights\n"


def test_what_is_fetched_onto_something_else_is_named(home):
    with pytest.raises(InputError, match=r'2 things to "rows\.csv"'):
        Program(["true"], fetch=["train/rows.csv", "test/rows.csv"])
    open_store("tuneyard-store").write("data/rows.csv", b"a,b")
    (home / "data").write_text("a file")
    status = Client().execute(Program(["true"], fetch=["data"])).wait()
    assert (status.exit_status, "cannot copy" in status.verdict) == (2, True)


@pytest.fixture
def platform(home, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(home / "absent"))
    record.save(record.Record(name="lab", store="pvc://work/", defaults={"workers": 8}))


@pytest.mark.parametrize(("keys", "workers"), [({}, 0), ({"workers": 8}, 8)])
def test_a_platforms_usual_workers_are_not_held_for_a_command(platform, keys, workers):
    groups = Client(keys).manifests(Program(["true"]))[-1]["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert sum(group["replicas"] for group in groups) == workers


def test_the_keys_of_a_store_that_only_fetch_names_reach_the_pods(platform, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")

    def keys(*fetch):
        return [
            key for each in Client().manifests(Program(["true"], fetch=fetch)) for key in each.get("stringData", {})
        ]

    assert "AWS_ACCESS_KEY_ID" in keys("s3://rows/train")
    assert "AWS_ACCESS_KEY_ID" not in keys("data")


def test_fetch_finds_a_folder_or_a_lone_file_in_any_store(place):
    open_store(place.url, place.environ).write("data/rows.csv", b"a,b")

    def found(path):
        return open_store(f"{place.url.rstrip('/')}/{path}", place.environ).file_names()

    assert (found("data"), found("data/rows.csv")) == (["rows.csv"], [""])
    with pytest.raises(InputError, match="nothing at"):
        found("dat")


def test_a_dry_run_shows_one_pod_that_gets_the_folder_and_none_of_our_trainer(home):
    (home / "train.py").write_text("")
    ran = cli("run", "--target", "rayjob", "--store", "pvc://work/", "--dry-run", "--", "python", "train.py", cwd=home)
    *_, code, ray_job = yaml.safe_load_all(ran.stdout)
    assert not ray_job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(code["binaryData"]["job.zip"]))) as bundle:
        assert zipfile.ZipFile(bundle.open("task/folder.zip")).namelist() == ["train.py"]
        assert "torch" not in str(json.loads(bundle.read("task.json"))["pip"])


def test_the_stored_log_has_both_ends_of_a_long_output_and_a_bar_once(home, monkeypatch, capsys):
    monkeypatch.setattr(process, "STORED_LINES", 2)
    run = RunFolder(open_store("store"), "long")
    with Journal(run, run.claim()) as journal, process.Transcript(journal) as transcript:
        transcript.take(["\r", "1%\r", "2%\r", "a\r\n", "b\n", "c\n", "d\n", "e"])
    assert capsys.readouterr().out.split() == ["1%", "a", "b", "c", "d", "e"]
    stored = [line.split(" ", 2)[2] for line in run.lines("log.txt")]
    assert stored == ["1%", "a", "(2 lines are left out here)", "d", "e"]
