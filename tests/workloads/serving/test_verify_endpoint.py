"""`verify --endpoint`, against a server that gives no more than OpenAI's API promises."""

import json
import shutil
import sys

import pytest

from tests.commands import cli
from tests.servers import free_port
from tests.workloads.adapters import write_adapter
from tests.workloads.data.rows import save
from tests.workloads.rows import keys_for
from tests.workloads.serving.plain_server import OPENAI_FIELDS, PlainServer
from tests.workloads.serving.tuned import client_of, train
from workloads.errors import InputError, JobError, Reason
from workloads.llm_training.cli import main
from workloads.serving import fingerprint
from workloads.serving.fingerprint_gaps import Cause

KEY = "a-key-of-this-test"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("verify")
    quick = {"model": str(tiny_model), "batch_size": 4, "learning_rate": 1e-2, "examples": 0}
    texts = save(folder / "texts.jsonl", [{"text": f"The text number {n} is about the sea. " * 2} for n in range(12)])
    rows = quick | keys_for("lora", folder)
    train(folder, tuned=rows, other=rows | {"seed": 1, "epochs": 4}, text=quick | {"data": str(texts)})
    return folder


@pytest.fixture
def server_of(folder, tiny_model):
    return lambda name, **options: PlainServer(tiny_model, name and folder / "store/lora" / name, **options)


@pytest.fixture
def verify(folder, capsys, monkeypatch):
    """Gives the exit status, the JSON and the standard error of the command."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        capsys.readouterr()
        status = main(["verify", *map(str, arguments), "--store", "store", "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    return run


@pytest.mark.parametrize("name", ["tuned", "text"])
def test_the_right_adapter_passes_the_finest_limit(verify, server_of, name):
    with server_of(name).running() as url:
        status, found, _ = verify(name, "--endpoint", url, "--precision", "fp32")
    assert (status, found["passed"], found["cause"], found["rules_out_base"]) == (0, True, None, True)
    assert found["gap"] < 1e-3 and found["positions"] > 1


@pytest.mark.parametrize(("precision", "verdict"), [("fp32", "Verified: "), ("quantized", "Not conclusive: ")])
def test_a_pass_that_another_adapter_could_earn_is_not_called_verified(verify, server_of, precision, verdict):
    with server_of("tuned").running() as url:
        status, found, said = verify("tuned", "--endpoint", url, "--precision", precision)
    assert (status, found["conclusive"], verdict in said) == (0, precision == "fp32", True)


@pytest.mark.parametrize(("served", "cause"), [(None, Cause.BASE_MODEL), ("other", Cause.OTHER_WEIGHTS)])
def test_other_weights_fail_with_their_cause(verify, server_of, served, cause):
    with server_of(served).running() as url:
        status, found, _ = verify("tuned", "--endpoint", url)
    assert (status, found["passed"], found["cause"]) == (1, False, cause)


@pytest.mark.parametrize(
    "change",
    [("You are", "Remember that you are"), ("<|im_start|>assistant\n", "<|im_start|>assistant:")],
    ids=["longer", "same length"],
)
def test_another_template_fails_as_another_prompt(verify, server_of, change):
    server = server_of("tuned")
    server.tokenizer.chat_template = server.tokenizer.chat_template.replace(*change)
    with server.running() as url:
        status, found, _ = verify("tuned", "--endpoint", url, "--precision", "fp32")
    assert (status, found["cause"]) == (1, Cause.OTHER_PROMPT)


@pytest.mark.parametrize("options", [{"logprobs": 0}, {"logprobs": 1}, {"fields": OPENAI_FIELDS - {"logprobs"}}])
def test_a_server_without_log_probabilities_gets_exit_status_2(verify, server_of, options):
    with server_of("tuned", **options).running() as url:
        status, found, _ = verify("tuned", "--endpoint", url)
    assert (status, found["reason"]) == (2, Reason.NO_LOGPROBS)


def test_it_says_that_it_sends_validation_rows_before_it_sends_anything(verify):
    url = f"http://127.0.0.1:{free_port()}"
    status, found, said = verify("tuned", "--endpoint", url)
    assert said.splitlines()[0] == f"Sending 4 validation rows to {url}/v1"
    assert (status, found["reason"]) == (1, Reason.UNAVAILABLE)


def test_among_several_models_the_results_own_name_is_taken_and_never_a_guess(verify, server_of):
    with server_of("tuned", names=["base", "tuned:latest"]).running() as url:
        assert verify("tuned", "--endpoint", f"{url}/v1/chat/completions")[1]["served_as"] == "tuned:latest"
        assert verify("tuned", "--endpoint", f"{url}/v1/", "--served-as", "base")[1]["served_as"] == "base"
        for arguments in (["other"], ["tuned", "--served-as", "missing"]):
            status, found, _ = verify(*arguments, "--endpoint", url)
            assert (status, found["reason"]) == (1, Reason.VERIFICATION_FAILED)


def test_the_key_comes_from_its_variable_and_is_never_shown(verify, server_of, monkeypatch):
    server = server_of("tuned", key=KEY)
    with server.running() as url:
        monkeypatch.setenv("TUNEYARD_API_KEY", f"not-{KEY}")
        refused = verify("tuned", "--endpoint", url)
        in_the_url = verify("tuned", "--endpoint", url.replace("//", f"//me:{KEY}@"))
        assert not any(server.requests), "no row was sent"
        monkeypatch.setenv("TUNEYARD_API_KEY", f"{KEY}\n")
        accepted = verify("tuned", "--endpoint", url)
    assert (refused[1]["reason"], in_the_url[1]["reason"], accepted[0]) == (Reason.FORBIDDEN, Reason.INVALID_INPUT, 0)
    assert KEY not in str([refused, in_the_url, accepted])


@pytest.mark.parametrize(
    "arguments",
    [["--endpoint", ""], ["--endpoint", "localhost:8000"], ["--served-as", "x"], ["--endpoint", "x", "--deep"]],
)
def test_wrong_arguments_are_refused(verify, arguments):
    assert verify("tuned", *arguments)[1]["reason"] == Reason.INVALID_INPUT


def test_a_stored_fingerprint_needs_no_torch_and_loopback_needs_no_proxy(folder, server_of, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(torch=None, peft=None)")
    environ = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path]), "HTTP_PROXY": f"http://127.0.0.1:{free_port()}"}
    with server_of("tuned").running() as url:
        ran = cli("verify", "tuned", "--endpoint", url, "--store", "store", cwd=folder, env=environ | {"NO_PROXY": ""})
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text(path.read_text() + " ")])
def test_a_damaged_fingerprint_fails_the_results_verification(folder, tmp_path, damage):
    shutil.copytree(folder / "store", tmp_path / "store")
    damage(tmp_path / "store/lora/tuned/fingerprint.json")
    client, url = client_of(tmp_path), f"http://127.0.0.1:{free_port()}"
    for attempt in (lambda: client.verify("tuned"), lambda: client.verify_endpoint("tuned", url)):
        with pytest.raises(JobError, match=r"fingerprint\.json") as raised:
            attempt()
        assert raised.value.reason is Reason.VERIFICATION_FAILED


@pytest.mark.parametrize("name", ["tuned", "text"])
def test_an_older_result_gets_a_fingerprint_of_its_rows_once(folder, server_of, tmp_path, monkeypatch, name):
    result = shutil.copytree(folder / "store", tmp_path / "store") / "lora" / name
    manifest = json.loads((result / "manifest.json").read_text())
    del manifest["files"]["fingerprint.json"]
    (result / "manifest.json").write_text(json.dumps(manifest))
    from_training = json.loads((result / "fingerprint.json").read_text())
    (result / "fingerprint.json").unlink()
    with server_of(name).running() as url:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="torch"):
            patch.setitem(sys.modules, "torch", None)
            client_of(tmp_path).verify_endpoint(name, url)
        assert client_of(tmp_path).verify_endpoint(name, url, precision="fp32").passed
        monkeypatch.setattr(fingerprint, "_compute", lambda *_: pytest.fail("it was computed again"))
        assert client_of(tmp_path).verify_endpoint(name, url, precision="fp32").passed
    (kept,) = (tmp_path / "store/runs" / name).glob("fingerprint-*.json")
    ours, theirs = (each["probes"][0]["prompt"] for each in (json.loads(kept.read_text()), from_training))
    assert ours["messages"] == theirs["messages"] and ours["text"][:20] == theirs["text"][:20]


def test_another_trainers_adapter_gets_a_new_fingerprint_when_its_files_change(tiny_model, tmp_path):
    write_adapter(tmp_path / "theirs", tiny_model, target_modules="all-linear")
    with PlainServer(tiny_model, tmp_path / "theirs").running() as url:
        assert client_of(tmp_path).verify_endpoint(tmp_path / "theirs", url, precision="fp32").passed
        write_adapter(tmp_path / "theirs", tiny_model, target_modules="all-linear", lora_alpha=32)
        assert not client_of(tmp_path).verify_endpoint(tmp_path / "theirs", url).passed
