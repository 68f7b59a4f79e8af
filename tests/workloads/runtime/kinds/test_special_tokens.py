"""New tokens are learned, and travel with the result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models import WORDS
from tests.workloads import two_workers
from tests.workloads.adapters import ADDED, edit_json, edit_tensors, logits
from tests.workloads.data.rows import save
from workloads.artifacts.verify import verify_stored
from workloads.client import Client
from workloads.config.job import Job
from workloads.errors import InputError, JobError
from workloads.storage.store import open_store
from workloads.trainer import loop

ANSWER = "<ticket>yes</ticket>"
MODELS = {"untied": {}, "tied": {"tie_word_embeddings": True}, "spare rows": {"vocab_size": WORDS + 16}}


@pytest.fixture
def keys(tmp_path):
    rows = [{"prompt": f"Say {n}.", "completion": ANSWER} for n in range(6)]
    data, held_out = str(save(tmp_path / "train.jsonl", rows[:4])), str(save(tmp_path / "new.jsonl", rows[4:]))
    return {"data": data, "eval_data": held_out, "special_tokens": ADDED, "epochs": 2}


@pytest.fixture
def check(in_this_process, tiny_model, keys):
    return lambda **changes: Client({"model": str(tiny_model), "device": "cpu"} | keys | changes).check()


def succeeded(status):
    assert status.state == "succeeded", status.verdict
    return status


def manifest(status):
    return json.loads(Path(status.adapter, "manifest.json").read_text())


def answers(result, keys):
    run = Client().predict(result, {"data": keys["eval_data"], "max_new_tokens": 5})
    succeeded(run.wait())
    return {row["answer"] for row in run.predictions()}


@pytest.mark.parametrize(("method", "model"), [*(("lora", model) for model in MODELS), ("sft", "tied")])
def test_the_model_learns_to_write_new_tokens(tune, tiny_model_of, keys, method, model):
    base = tiny_model_of("llama", **MODELS[model])
    keys |= {"epochs": 30, "learning_rate": 3e-2, "scorers": ["exact_match"]}
    tuned = succeeded(tune("tuned", method, model=str(base), **keys))
    assert tuned.metrics["exact_match"]["after"] == 1
    assert AutoTokenizer.from_pretrained(tuned.adapter).encode("".join(ADDED)) == [WORDS, WORDS + 1]
    assert answers("tuned", keys) == {ANSWER}
    evaluated = succeeded(Client().evaluate("tuned").wait())
    assert evaluated.metrics["loss"] == pytest.approx(tuned.eval_loss, abs=1e-4)
    assert manifest(tuned)["serving"]["needs_merge"] == (method == "lora")
    if method == "lora":
        stored = load_file(Path(tuned.adapter, "adapter_model.safetensors"))
        rows = [tensor.shape for name, tensor in stored.items() if ".lora_" not in name]
        assert rows == [(2, 32)] * (1 if model == "tied" else 2)
        merged = succeeded(Client().merge("tuned").wait())
        assert not manifest(merged)["serving"]["needs_merge"]
        assert answers(merged.name, keys) == {ANSWER}
        plain = AutoModelForCausalLM.from_pretrained(base)
        plain.resize_token_embeddings(max(plain.config.vocab_size, WORDS + 2))
        expected = logits(AutoModelForCausalLM.from_pretrained(merged.adapter))
        torch.testing.assert_close(logits(PeftModel.from_pretrained(plain, tuned.adapter)), expected, rtol=0, atol=1e-3)


def test_training_continues_from_a_result_that_has_new_tokens(tune, check, keys):
    first = succeeded(tune("first", **keys))
    assert not check(start_from="first", special_tokens=[]).vllm.supported
    for method, tokens in {"lora": ADDED, "sft": [*ADDED, "Say 1"], "osft": []}.items():
        status = succeeded(tune(method, method, **keys | {"special_tokens": tokens}, start_from="first"))
        assert status.eval_loss["before"] == pytest.approx(first.eval_loss["after"], abs=0.01)
    with pytest.raises(InputError, match="`merge` it"):
        tune("dpo", "dpo", start_from="first")
    succeeded(tune("dpo", "dpo", start_from=succeeded(Client().merge("first").wait()).name))
    with pytest.raises(InputError, match="`merge` it"):
        check(start_from="first", special_tokens=[*ADDED, "Say 1"])


def test_a_resumed_run_equals_an_unbroken_one(tune, keys, monkeypatch):
    keys |= {"epochs": 4, "checkpoint_seconds": 0}
    unbroken, require_finite = succeeded(tune("unbroken", **keys)), loop.require_finite

    def fail_late(what, value, step, *others):
        if step >= 3:
            raise JobError("interrupted")
        require_finite(what, value, step, *others)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "require_finite", fail_late)
        assert tune("resumed", **keys).state == "failed"
    assert list(Path(unbroken.adapter).parents[1].glob("runs/resumed/checkpoints/*/manifest.json"))
    resumed = succeeded(tune("resumed", **keys))
    weights = [load_file(Path(each.adapter, "adapter_model.safetensors")) for each in (unbroken, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_two_workers_learn_what_one_does_whether_or_not_they_shard(tune, tiny_model_of, keys, tmp_path):
    keys |= {"device": "cpu", "batch_size": 4, "learning_rate": 1e-2, "examples": 1}
    expected, frozen = {}, []
    for model in ("tied", "untied"):
        own = keys | {"model": str(tiny_model_of("llama", **MODELS[model]))}
        alone = succeeded(tune(model, **own))
        for sharding in ("none", "fsdp"):
            name, store = f"{model}-{sharding}", str(tmp_path / "store")
            job = Job(**own, name=name, store=store, target="local", workers=2, sharding=sharding)
            frozen.append(two_workers.freeze(job, tmp_path))
            expected[name] = alone.eval_loss
    printed = two_workers.run(*frozen)
    for name, loss in expected.items():
        path = tmp_path / "store/lora" / name / "manifest.json"
        assert path.exists(), printed
        assert json.loads(path.read_text())["results"]["eval_loss"] == pytest.approx(loss, abs=2e-3)


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"quantize": "4bit"}])
def test_new_tokens_train_in_lower_precision(tune, keys, settings):
    loss = succeeded(tune("tuned", **keys | settings)).eval_loss
    assert loss["after"] < loss["before"]


@pytest.mark.parametrize("family", ["Gemma 4 E2B", "Qwen3.5"])
def test_models_with_other_embeddings_take_new_tokens(tune, family_model, keys, family):
    succeeded(tune("tuned", model=str(family_model(family)), **keys))
    succeeded(Client().merge("tuned").wait())


def test_a_base_model_still_learns_to_stop_at_its_own_end_token(tune, tiny_model, keys, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>").save_pretrained(base)
    for name in ("config.json", "generation_config.json"):
        edit_json(base / name, eos_token_id=0)
    tuned = succeeded(tune("tuned", model=str(base), **keys))
    assert load_file(Path(tuned.adapter).parents[1] / "runs/tuned/held_out.safetensors")["ids"].tolist().count(0) == 2


def test_an_adapter_that_lost_a_tokens_row_fails_verification(tune, keys, tmp_path):
    folder = shutil.copytree(succeeded(tune("tuned", **keys)).adapter, tmp_path / "copy")
    (folder / "manifest.json").unlink()
    assert verify_stored(open_store(str(folder)), "").resized_vocabulary == (WORDS, WORDS + 2)
    weights = folder / "adapter_model.safetensors"
    edit_tensors(weights, lambda found: {name: t[:1] if "token_adapter" in name else t for name, t in found.items()})
    with pytest.raises(JobError, match="expected 2 rows"):
        verify_stored(open_store(str(folder)), "")
    edit_tensors(weights, lambda found: {name: t for name, t in found.items() if ".lora_" in name})
    with pytest.raises(JobError, match=r"missing for model\.embed_tokens"):
        verify_stored(open_store(str(folder)), "")


def test_check_counts_each_as_one_token_and_names_merge(check):
    findings = check()
    assert findings.data.trained_tokens == check(special_tokens=[], data=_plain_rows()).data.trained_tokens + 4 * 2
    assert not findings.vllm.supported
    assert any("`merge`" in warning for warning in findings.warnings)
    assert check(method="sft").vllm.supported


def _plain_rows():
    return str(save(Path("plain.jsonl"), [{"prompt": f"Say {n}.", "completion": "yes"} for n in range(4)]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"special_tokens": ["<ticket>", " "]}, "a token is empty"),
        ({"special_tokens": ["<|im_end|>", "<ticket>"]}, r'already has "<\|im_end\|>"\.'),
        ({"special_tokens": ["<ticket>", "<tikcet>"]}, 'no training row has "<tikcet>",'),
        ({"special_tokens": ["Say 5"]}, 'no training row has "Say 5"'),
        ({"target_modules": ["lm_head"]}, "out of target_modules"),
        *(({"method": method}, "lora or sft") for method in ("osft", "dpo", "grpo")),
    ],
)
def test_tokens_that_cannot_be_learned_are_refused(check, changes, message):
    with pytest.raises(InputError, match=message):
        check(**changes)
