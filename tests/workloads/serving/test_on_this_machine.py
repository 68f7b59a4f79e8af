"""`serve` and `chat` as a user runs them, over transformers."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest

from tests.commands import PROGRAM, until
from tests.workloads.adapters import write_adapter
from tests.workloads.serving.results import ANSWERS, CALL, QUESTION, streamed_answer, tool_calls, whole_answer
from workloads.artifacts.followups import settle
from workloads.client.followups import spec_of
from workloads.config.kinds import PredictSpec
from workloads.errors import InputError
from workloads.llm_training.cli import main
from workloads.serving.catalog import Catalog
from workloads.serving.protocol import MAX_BODY_BYTES

# OpenAI's client calls plain completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    trained.point("local", "agrees")
    command = [*PROGRAM, "serve", "agrees", "@local", "denies", "--store", trained.folder, "--port", "0", "--json"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True)
    try:
        printed = "".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}"
        assert printed != "}", (folder / "log").read_text()
        document = json.loads(printed)
        key_file, children = Path(document["key_file"]), psutil.Process(process.pid).children()
        with openai.OpenAI(base_url=document["url"], api_key=key_file.read_text().strip(), max_retries=0) as client:
            yield SimpleNamespace(client=client, process=process, log=folder / "log", **document)
    finally:
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 0, (folder / "log").read_text()
    assert not key_file.exists()
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize("answer", [whole_answer, streamed_answer])
def test_two_adapters_with_different_templates_give_their_own_answers(served, answer):
    assert dict(answer(served.client, name) for name in ANSWERS) == ANSWERS
    assert [model.id for model in served.client.models.list()] == ["agrees", "@local", "denies"]


def test_tool_calls_come_parsed(served):
    assert tool_calls(served.client, "denies") == [[CALL], [CALL]]


@pytest.mark.parametrize("answer", [whole_answer, streamed_answer])
def test_answer_ends_before_a_stop_text_that_spans_tokens(served, answer):
    assert answer(served.client, "denies", stop=["t at"]) == ("denies", "no no")


def test_sampling_follows_the_seed(served):
    def sample(seed):
        reply = served.client.completions.create(model="agrees", prompt="Say", temperature=2, top_p=0.95, seed=seed)
        return reply.choices[0].text

    assert sample(1) == sample(1) != sample(2)


def test_batch_of_one_prompt_is_answered_and_a_larger_one_refused(served):
    def complete(prompt):
        return served.client.completions.create(model="agrees", prompt=prompt, temperature=0).choices[0].text

    assert complete(["Say"]) == complete("Say")
    with pytest.raises(openai.BadRequestError, match="one prompt"):
        complete(["Say", "Say"])


def test_body_that_the_gateway_takes_is_not_too_large_for_the_engine(served):
    padding = {"chat_template_kwargs": {"unused": "é" * (MAX_BODY_BYTES // 4)}}
    assert whole_answer(served.client, "agrees", extra_body=padding) == ("agrees", ANSWERS["agrees"])


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"n": 2}, "n"),
        ({"max_tokens": 10**6}, "context_length_exceeded"),
        ({"extra_body": {"repetition_penalty": 1e-300}}, "repetition_penalty"),
    ],
)
def test_request_that_the_engine_cannot_honour_is_refused(served, fields, fault):
    with pytest.raises(openai.BadRequestError) as refused:
        served.client.chat.completions.create(model="agrees", messages=QUESTION, **fields)
    assert fault in (refused.value.param, refused.value.code)


def test_caller_who_leaves_frees_the_engine(served):
    # The engine takes one request at a time, and these would keep it for minutes.
    endless = {"model": "agrees", "prompt": "Say", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    for _ in range(30):
        with served.client.completions.create(**endless, stream=True, timeout=3) as stream:
            next(stream)
    assert whole_answer(served.client.with_options(timeout=3), "agrees") == ("agrees", ANSWERS["agrees"])


def test_key_is_in_no_argument_or_log_and_only_its_owner_can_read_it(served):
    process = psutil.Process(served.process.pid)
    arguments = [each.cmdline() for each in (process, *process.children())]
    assert len(arguments) == 2
    assert served.client.api_key not in repr(arguments) + served.log.read_text()
    assert Path(served.key_file).stat().st_mode & 0o077 == 0


def test_gateway_loads_no_torch(served):
    assert "libtorch" not in Path(f"/proc/{served.process.pid}/maps").read_text()


def test_alias_that_moves_to_a_wrong_result_stays_and_says_so(served, trained):
    trained.point("local", "impostor")
    until(lambda: "@local stays with agrees" in served.log.read_text(), 60, 0.1)
    assert [whole_answer(served.client, name) for name in ("local", "denies")] == list(ANSWERS.items())


def test_chat_talks_to_a_whole_model_as_it_was_trained(trained, tmp_path):
    ran = subprocess.run(
        [*PROGRAM, "chat", "merged", "--store", trained.folder],
        input=b"\xef\xbb\xbfSay 1.\r\n\r\nSay 2.",
        cwd=tmp_path,
        capture_output=True,
        env=os.environ | {"HTTP_PROXY": "http://127.0.0.1:1"},
    )
    assert (ran.returncode, ran.stdout.decode().splitlines()) == (0, [ANSWERS["agrees"]] * 2), ran.stderr.decode()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agrees", "merged"], "merged is a whole model"),
        (["agree"], 'did you mean "agrees"'),
        (["@nowhere"], "no alias"),
        (["Qwen/Qwen3-8B"], "submit --model Qwen/Qwen3-8B"),
        (["agrees", "--detach"], "Leave --detach out"),
        (["--name", "denies"], "serve denies"),
        (["agrees", "--idle-minutes", "nan"], "idle_minutes"),
        (["agrees", "--port", "70000"], "port"),
    ],
)
def test_mistake_is_refused_before_an_engine_starts(trained, arguments, words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", *arguments, "--store", str(trained.folder)]) == 2
    assert words in capsys.readouterr().err


def test_message_in_the_place_of_a_result_is_sent_to_standard_input(capsys):
    assert main(["chat", "Say 1."]) == 2
    assert "echo 'Say 1.' | tuneyard chat" in capsys.readouterr().err


@pytest.mark.parametrize(("keys", "is_told"), [({}, True), ({"system": "Be brief."}, False)])
def test_predict_names_the_system_message_that_chat_would_send(trained, caplog, keys, is_told):
    spec = spec_of(PredictSpec, "agrees", trained.client.job, {"data": "new.jsonl"} | keys)
    with caplog.at_level("INFO", "workloads"):
        settle(spec, trained.store)
    assert ('system message "Be brief."' in caplog.text) is is_told


def test_adapter_that_vllm_cannot_load_is_sent_to_merge(trained, tmp_path):
    write_adapter(tmp_path, trained.base, use_dora=True)
    with pytest.raises(InputError, match="Run `merge`"):
        Catalog(trained.store).read(str(tmp_path))


def test_another_trainers_adapter_needs_a_computed_fingerprint(trained, tmp_path):
    write_adapter(tmp_path, trained.base)
    with pytest.raises(InputError, match="without a fingerprint"):
        Catalog(trained.store).read(str(tmp_path))
    computed = Catalog(trained.store, computes=True).read(str(tmp_path))
    assert Catalog(trained.store).read(str(tmp_path)) == computed
    assert computed.request_defaults == {"chat_template": (trained.base / "chat_template.jinja").read_text()}
