"""Whole jobs: the template and its arguments are the same throughout, and answers are read and counted truly."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.workloads.data.rows import assistant, call, chat, numbered, save, user
from tests.workloads.data.trl_templates import FOLDER
from workloads.artifacts.result_tokenizer import with_tokenizer_of
from workloads.artifacts.results import ResultFolder
from workloads.artifacts.serving import Serving
from workloads.client import Client
from workloads.data import tokenizer
from workloads.errors import InputError, Reason
from workloads.storage.store import open_store
from workloads.trainer import generation
from workloads.trainer.methods import grpo

QUESTION_AND_REPLY = (
    "{% for m in messages %}"
    "{{ 'Reply: ' + m.content + eos_token if m.role == 'assistant' else 'Question: ' + m.content }}"
    "{% endfor %}{{ 'Reply:' if add_generation_prompt }}"
)
HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>"]
TICKET = "<ticket>refund</ticket>"


@pytest.fixture
def model_with(tiny_model, tmp_path):
    """Gives a copy of the tiny model, with more special tokens or other tokenizer settings."""

    def build(tokens=(), resize=True, **settings):
        folder = shutil.copytree(tiny_model, tmp_path / "changed")
        changed = AutoTokenizer.from_pretrained(folder)
        changed.add_tokens(list(tokens), special_tokens=True)
        for key, value in settings.items():
            setattr(changed, key, value)
        changed.save_pretrained(folder)
        if tokens and resize:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_pretrained(tiny_model)
            model.resize_token_embeddings(len(changed), mean_resizing=False)
            model.save_pretrained(folder)
        return str(folder)

    return build


@pytest.fixture
def asked(monkeypatch):
    """The prompts that models are given."""
    prompts, answer = [], generation.answer

    def recording(model, reader, given, *rest, **options):
        prompts.extend(given)
        return answer(model, reader, given, *rest, **options)

    monkeypatch.setattr(generation, "answer", recording)
    return prompts


def manifest_of(name):
    return ResultFolder.find(open_store("tuneyard-store"), name).manifest()


def rows_answered_with(answer, tmp_path):
    path = str(save(tmp_path / "same.jsonl", [row | {"completion": answer} for row in numbered(4)]))
    return {"data": path, "eval_data": path}


def test_special_tokens_in_an_answer_stay_and_the_templates_markers_go(tune, model_with, tmp_path):
    template = (FOLDER / "gptoss.jinja").read_text("utf-8")
    model = model_with([*HARMONY, "<ticket>", "</ticket>"], chat_template=template, eos_token="<|return|>")
    rows = rows_answered_with(TICKET, tmp_path)
    status = tune("tickets", "sft", model=model, **rows, epochs=40, scorers=["exact_match"], sharding="none")
    assert status.metrics["exact_match"] == {"before": 0, "after": 1}
    assert manifest_of("tickets").results.answer_counts.cut_off == 0
    assert manifest_of("tickets").serving == Serving(skip_special_tokens=False)
    assert "2025-01-01" in AutoTokenizer.from_pretrained(status.adapter).chat_template

    run = Client().predict("tickets")
    run.wait()
    assert [row["answer"] for row in run.predictions()] == [TICKET] * 4

    keys = {"model": status.adapter, "scorers": ["exact_match"], "temperature": 0.01, "max_new_tokens": 20}
    tune("rewarded", "grpo", **rows, **keys, epochs=2)
    steps = Path("tuneyard-store/runs/rewarded/metrics.jsonl").read_text().splitlines()
    assert {json.loads(step)["reward"] for step in steps} == {1}


def test_an_answer_that_a_scorer_fails_on_ties_with_the_worst_to_its_prompt():
    assert grpo.without_failures(list("aaabb"), [-1, None, -5, None, None]) == [-1, -5, -5, 0, 0]


@pytest.mark.parametrize(
    ("rewards", "complete", "earned"),
    [
        ([1, 1, 0.5], [True, False, True], [1, 0, 0.5]),
        ([-2, -1, -3], [True, False, False], [-2, -2, -3]),
        ([1, 0.5, 0], [False, False, False], [1, 0.5, 0]),
    ],
)
def test_an_answer_that_never_ends_earns_nothing_beside_one_that_does(rewards, complete, earned):
    assert grpo.without_runaways(list("aaab"), [*rewards, 7], [*complete, False]) == [*earned, 7]


def test_a_token_beyond_the_models_vocabulary_is_refused_by_name(tune, model_with, tmp_path):
    with pytest.raises(InputError, match=r'line 1: the token "<ticket>" has the id 2,048.* only 2,048 entries'):
        tune("unfit", model=model_with(["<ticket>"], resize=False), **rows_answered_with(TICKET, tmp_path))


def test_template_arguments_are_recorded_and_inherited(tune, model_with, asked):
    model = model_with(chat_template=(FOLDER / "qwen3.jinja").read_text("utf-8"))
    status = tune("plain", model=model, chat_template_kwargs={"enable_thinking": False})
    assert any("--default-chat-template-kwargs '{\"enable_thinking\": false}'" in note for note in status.notes)
    Client().evaluate("plain", {"examples": 1}).wait()
    Client().predict("plain", {"max_new_tokens": 1}).wait()
    tune("further", start_from="plain")
    prompts = AutoTokenizer.from_pretrained(model).batch_decode(asked)
    assert len(prompts) == 10 and all(prompt.endswith("</think>\n\n") for prompt in prompts)
    assert manifest_of("further").serving == Serving(chat_template_kwargs={"enable_thinking": False})


def test_vllm_builds_the_trained_prompt_with_the_flags_that_the_job_names(tune, model_with, asked, vllm, tmp_path):
    model = model_with(chat_template="{{ mood }} on {{ strftime_now('%d %b %Y') }}. " + QUESTION_AND_REPLY)
    result = {"role": "tool", "content": "Dry", "tool_call_id": "call00001"}
    turns = [user("Rain?"), assistant(None, tool_calls=[call("weather", city="Lyon")]), result]
    rows = str(save(tmp_path / "calls.jsonl", [chat(*turns, assistant("No"))]))
    status = tune("calls", model=model, data=rows, eval_data=rows, chat_template_kwargs={"mood": "Glad"})
    flags = manifest_of("calls").serving.advice().partition("start vLLM with ")[2].partition(". RESULT is")[0]
    (served,) = vllm.compare(model, status.adapter, [turns], shlex.split(flags.replace("RESULT", status.adapter)), 2)
    assert served.prompt_ids == asked[-1]
    prompt = AutoTokenizer.from_pretrained(model).decode(served.prompt_ids)
    assert prompt.startswith("Glad on 01 Jan 2025. ") and "<tool_response>" in prompt


def test_an_adapters_own_template_is_used_and_kept(tune, tiny_model, tmp_path, asked):
    theirs = tmp_path / "theirs"
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig()).save_pretrained(theirs)
    AutoTokenizer.from_pretrained(tiny_model, chat_template=QUESTION_AND_REPLY).save_pretrained(theirs)
    keys = {"data": str(save(tmp_path / "new.jsonl", numbered(1))), "max_new_tokens": 1}
    Client().evaluate(str(theirs), keys).wait()
    Client().predict(str(theirs), keys).wait()
    status = tune("further", start_from=str(theirs))
    prompts = AutoTokenizer.from_pretrained(tiny_model).batch_decode(asked)
    assert len(prompts) == 5 and all(text.startswith("Question: ") and text.endswith("Reply:") for text in prompts)
    assert Path(status.adapter, "chat_template.jinja").read_text() == QUESTION_AND_REPLY
    assert manifest_of("further").serving == Serving(chat_template="chat_template.jinja")
    assert any("--chat-template RESULT/chat_template.jinja" in note for note in status.notes)


@pytest.mark.parametrize("kept", [["chat_template.jinja"], ["tokenizer.json", "tokenizer_config.json"], []])
def test_an_adapter_with_only_some_tokenizer_files_gets_the_rest_from_its_base(tiny_model, tmp_path, kept):
    theirs = tmp_path / "theirs"
    AutoTokenizer.from_pretrained(tiny_model, chat_template=QUESTION_AND_REPLY).save_pretrained(theirs)
    for path in theirs.iterdir():
        if path.name not in kept:
            path.unlink()
    own, base = (
        tokenizer.load(with_tokenizer_of(open_store(str(theirs)), tiny_model, tmp_path / "both")),
        tokenizer.load(tiny_model),
    )
    assert own.template == (QUESTION_AND_REPLY if "chat_template.jinja" in kept else base.template)
    assert own.has_the_tokens_of(base)


def test_failed_scores_and_cut_off_answers_are_shown_and_the_result_is_not_published(tune, tmp_path):
    code = "def picky(answer, row):\n    return 1 / (answer == row.expected or row.place.endswith('1'))"
    status = tune("picky", scorers=[f"{save(tmp_path / 'picky.py', code)}:picky"], max_new_tokens=1)
    assert (status.state, status.exit_status, Client().latest()) == ("failed", 1, None)
    manifest = manifest_of("picky")
    assert manifest.objection_reason == Reason.SCORER_FAILED
    counts = json.loads(Path(status.adapter, "manifest.json").read_text())["results"]["answer_counts"]
    assert counts == {"answered": 4, "cut_off": 4, "scorer_failures": {"picky": {"before": 3, "after": 3}}}
    for text in ("\n".join(status.notes), Path(status.report).read_text()):
        assert "picky failed on 3 of" in text and "4 answers reached the token limit" in text
