"""Other trainers' adapters compute what their trainers saw, under every command that takes one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload
from peft import PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.models import WORDS
from tests.workloads.adapters import (
    ADDED,
    edit_json,
    edit_tensors,
    logits,
    write_adapter,
    write_four_bit,
    write_multimodal,
)
from tests.workloads.data.rows import save
from workloads.artifacts.documents import now
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.results import BaseModelRecord, Manifest, ResultFolder
from workloads.artifacts.verify import verify_stored
from workloads.client import Client, checks
from workloads.config.job import Job
from workloads.errors import InputError, JobError, Reason
from workloads.storage.store import open_store
from workloads.trainer import adapter, evaluation
from workloads.trainer import model as models
from workloads.trainer.methods import full

CPU = torch.device("cpu")
BOTH_ENDS = ["embed_tokens", "lm_head"]
# Whether the base ties its head to its embeddings, and the arguments of write_adapter.
KINDS = {
    "tied head": (True, {"target_modules": ["q_proj", *BOTH_ENDS]}),
    "tied head alone": (True, {"target_modules": ["lm_head"]}),
    "tied update": (True, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied and saved": (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "added tokens": (False, {"added": ADDED, "modules_to_save": BOTH_ENDS}),
    "added tokens, tied": (True, {"added": ADDED, "modules_to_save": ["embed_tokens"]}),
    "added tokens, frozen": (False, {"added": ADDED}),
    "added tokens, adapted": (True, {"added": ADDED, "target_modules": BOTH_ENDS}),
    "trainable tokens": (True, {"added": ADDED, "trainable_token_indices": [100, WORDS, WORDS + 1]}),
    "fewer tokens": (False, {"rows": WORDS - 8}),
    "saved norms": (False, {"modules_to_save": ["norm", "input_layernorm"]}),
    "dora": (False, {"target_modules": "all-linear", "use_dora": True}),
    "rslora": (False, {"use_rslora": True}),
    "patterns": (
        False,
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 32}},
    ),
}


def verify(folder, **options):
    return verify_stored(open_store(str(folder)), "", **options)


def loaded(base, result):
    return evaluation.load(Job(), base, result, "fp32", CPU)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


@pytest.fixture
def theirs(tmp_path, tiny_model_of):
    """Writes an adapter of one of KINDS, and returns its base, its folder and its logits."""

    def write(kind):
        is_tied, settings = KINDS[kind]
        base = tiny_model_of("llama", tie_word_embeddings=True) if is_tied else tiny_model_of("llama")
        return base, tmp_path / "theirs", write_adapter(tmp_path / "theirs", base, **settings)

    return write


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_verifies_loads_and_merges_with_its_trainers_logits(theirs, tmp_path, kind):
    base, folder, expected = theirs(kind)
    assert verify(folder, deep=True).deep
    assert_same(logits(loaded(base, folder)), expected)
    full.merge(base, folder, folder, "fp32", tmp_path / "merged")
    assert_same(logits(loaded(base, tmp_path / "merged")), expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").get_vocab() == models.tokenizer(folder).get_vocab()


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_that_is_trained_further_is_saved_whole(theirs, tmp_path, kind):
    base, folder, expected = theirs(kind)
    peft = adapter.attach(models.load(base, torch.float32, "none", models.on(CPU)), folder, trainable=True)
    assert_same(logits(peft), expected)
    assert adapter.is_plain_lora(peft) == (kind in {"rslora", "fewer tokens", "added tokens, frozen"})
    trained = {name: parameter for name, parameter in peft.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        parameter.data = parameter.data + torch.randn_like(parameter) * 0.05
    adapter.save(peft, tmp_path / "ours", {name: parameter.detach() for name, parameter in trained.items()})
    verify(tmp_path / "ours")
    assert_same(logits(loaded(base, tmp_path / "ours")), logits(peft))


@pytest.mark.parametrize(("kind", "stays_tied"), [("tied head", False), ("tied and saved", True)])
def test_a_merge_unties_the_head_only_if_it_differs_from_the_embeddings(theirs, tmp_path, kind, stays_tied):
    base, folder, _ = theirs(kind)
    full.merge(base, folder, folder, "fp32", tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" not in load_file(tmp_path / "merged/model.safetensors")) == stays_tied


def test_offloaded_embeddings_are_resized_with_their_values(tiny_model, monkeypatch):
    model, dispatched = loaded(tiny_model, None), []
    expected = logits(model)
    cpu_offload(model, execution_device=CPU).hf_device_map = {"model": 0, "lm_head": "cpu"}
    monkeypatch.setattr(adapter, "dispatch_model", lambda _, device_map: dispatched.append(device_map))
    adapter.resize_vocabulary(model, WORDS + 1)
    assert_same(logits(model), torch.cat([expected, expected.mean(-1, keepdim=True)], -1))
    assert dispatched == [model.hf_device_map]


def test_verification_names_both_vocabulary_sizes(theirs):
    verified = verify(theirs("added tokens")[1])
    assert verified.resized_vocabulary == (WORDS, WORDS + 2)
    assert "2,050 tokens and its base model has 2,048" in str(verified)


def test_an_adapter_that_left_out_its_added_embeddings_fails_with_both_sizes(theirs):
    base, folder, _ = theirs("added tokens, adapted")
    edit_tensors(folder / "adapter_model.safetensors", lambda found: {n: t for n, t in found.items() if "lora_" in n})
    for check in (lambda: verify(folder), lambda: loaded(base, folder)):
        with pytest.raises(JobError, match=r"2050.*2048") as caught:
            check()
        assert caught.value.reason == Reason.VERIFICATION_FAILED


@pytest.mark.parametrize("kind", ["tied head", "added tokens", "dora", "four bits"])
def test_every_job_starts_from_the_adapter_as_it_was_trained(theirs, tune, tiny_model, tmp_path, kind):
    if kind == "four bits":
        base, folder = write_four_bit(tmp_path / "base", tiny_model), tmp_path / "theirs"
        write_adapter(folder, tiny_model, target_modules="all-linear")
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    else:
        folder = theirs(kind)[1]
    rows = [{"prompt": f"Say <ticket>{n}</ticket>.", "completion": f"<ticket>{n}"} for n in range(6)]
    data, held_out = str(save(tmp_path / "train.jsonl", rows[:4])), str(save(tmp_path / "new.jsonl", rows[4:]))
    evaluated = Client().evaluate(folder, {"data": held_out, "examples": 0}).wait()
    assert evaluated.state == "succeeded", evaluated.verdict
    loss = evaluated.metrics["loss"]
    assert abs(loss["after"] - loss["before"]) > 0.01
    for method in ("lora", "sft"):
        status = tune(method, method, start_from=str(folder), data=data, eval_data=held_out, learning_rate=1e-3)
        assert status.state == "succeeded", status.verdict
        assert status.eval_loss["before"] == pytest.approx(loss["after"], abs=1e-3)
    for result in (folder, "lora"):
        merged = Client().merge(result).wait()
        assert merged.state == "succeeded", merged.verdict
    answers = [
        [row["answer"] for row in run.predictions()]
        for result in ("lora", merged.name)
        if (run := Client().predict(result, {"data": held_out, "max_new_tokens": 3})).wait()
    ]
    assert len(answers[0]) == 2 and answers[0] == answers[1]


def test_evaluate_repeats_the_loss_of_a_job_that_replaced_an_unlearned_end_token(tune, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>").save_pretrained(base)
    for name in ("config.json", "generation_config.json"):
        edit_json(base / name, eos_token_id=0)
    trained = tune("tuned", model=str(base), examples=0)
    assert Client().evaluate("tuned").wait().metrics["loss"] == pytest.approx(trained.eval_loss, abs=1e-4)


def test_an_adapter_on_a_four_bit_base_verifies_and_merges(tiny_model, tiny_model_of, tmp_path):
    base, folder = write_four_bit(tmp_path / "base", tiny_model), tmp_path / "theirs"
    write_adapter(folder, tiny_model, target_modules="all-linear")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    assert verify(folder, deep=True).tensors == 28
    full.merge(base, folder, folder, "fp32", tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert_same(logits(loaded(base, tmp_path / "merged")), logits(loaded(base, folder)))
    wider = write_four_bit(tmp_path / "wider", tiny_model_of("llama", hidden_size=64))
    with pytest.raises(JobError, match="has the shape"):
        verify(folder, model=str(wider))


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_5"])
def test_an_adapter_of_a_model_with_a_vision_tower_verifies_and_merges(tune, tiny_model, tmp_path, family):
    base, folder = write_multimodal(tmp_path / "base", tiny_model, family), tmp_path / "theirs"
    expected = write_adapter(folder, base, loader=AutoModelForImageTextToText, target_modules=["q_proj", "lm_head"])
    assert verify(folder, deep=True).deep
    merged = Client().merge(folder).wait()
    assert merged.state == "succeeded", merged.verdict
    assert_same(logits(AutoModelForImageTextToText.from_pretrained(merged.adapter)), expected)
    stored, recorded = (
        load_file(base / "model.safetensors"),
        json.loads(Path(merged.adapter, "manifest.json").read_text()),
    )
    assert stored.keys() <= load_file(Path(merged.adapter, "model.safetensors")).keys()
    assert len(recorded["base"]["tensors"]) == len(stored)

    peft = adapter.attach(models.load(base, torch.float32, "none", models.on(CPU)), folder, trainable=True)
    adapter.save(peft, tmp_path / "ours")
    assert not [name for name in load_file(tmp_path / "ours/adapter_model.safetensors") if "vision" in name]
    verify(tmp_path / "ours")
    assert_same(logits(loaded(base, tmp_path / "ours")), expected)


def test_a_text_only_adapter_fails_verification_until_it_is_renamed(tiny_model, tmp_path):
    base, folder = write_multimodal(tmp_path / "base", tiny_model, "qwen3_5"), tmp_path / "theirs"
    expected = write_adapter(folder, base, target_modules="all-linear", rank_pattern={"model.layers.1.mlp.up_proj": 2})
    with pytest.raises(JobError, match="text-only"):
        verify(folder)
    assert_same(logits(loaded(base, folder)), expected)
    full.merge(base, folder, folder, "fp32", tmp_path / "merged")
    assert_same(logits(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")), expected)
    model = models.load(base, torch.float32, "none", models.on(CPU))
    adapter.save(adapter.attach(model, folder, trainable=True), tmp_path / "ours")
    assert verify(tmp_path / "ours", deep=True).tensors == len(load_file(folder / "adapter_model.safetensors"))


def test_the_first_releases_text_only_adapter_fails_verification_and_can_still_be_fetched(tiny_model, tmp_path):
    base, folder = write_multimodal(tmp_path / "base", tiny_model, "qwen3_5"), tmp_path / "old"
    write_adapter(folder, base, target_modules="all-linear")
    layers = models.linear_layers(AutoModelForCausalLM.from_pretrained(base))
    store, record = open_store(str(tmp_path / "store")), BaseModelRecord(model=str(base), revision=None, layers=layers)
    result = ResultFolder(store, "old")
    manifest = Manifest(
        name="old", submitted=now(), base=record, settings={}, libraries={}, files=result.upload(folder)
    )
    store.write("lora/old/manifest.json", manifest.model_dump_json(exclude={"serving"}).encode())
    with pytest.raises(JobError, match="vLLM would ignore"):
        verify_stored(store, result.prefix)
    assert (ResultReference.find(store, "old").fetch(tmp_path / "to merge") / "adapter_model.safetensors").exists()


def test_an_adapter_with_the_checkpoints_older_names_verifies(tiny_model, tmp_path):
    base, folder = write_multimodal(tmp_path / "base", tiny_model, "gemma3"), tmp_path / "theirs"
    expected = write_adapter(folder, base)
    edit_tensors(
        folder / "adapter_model.safetensors",
        lambda found: {
            n.replace("model.model.language_model", "model.language_model.model"): t for n, t in found.items()
        },
    )
    verify(folder)
    assert_same(logits(loaded(base, folder)), expected)


def test_layers_that_transformers_skips_need_no_adapter_and_survive_a_merge(tiny_model, tmp_path):
    base, folder = write_multimodal(tmp_path / "base", tiny_model, "qwen3_5"), tmp_path / "theirs"
    extra = "mtp.layers.0.self_attn.q_proj.weight"
    edit_tensors(base / "model.safetensors", lambda found: found | {extra: torch.ones(32, 32)})
    write_adapter(folder, base, loader=AutoModelForImageTextToText)
    verify(folder)
    full.merge(base, folder, folder, "fp32", tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors")[extra].all()
    loaded(base, tmp_path / "merged")


def test_an_adapter_of_stacked_experts_verifies_but_not_with_a_misplaced_tensor(tiny_model_of, tmp_path):
    base = tiny_model_of("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16)
    write_adapter(tmp_path, base, target_modules="all-linear")
    assert verify(tmp_path, deep=True).deep
    stray = "base_model.model.model.layers.9.mlp.experts.lora_A.weight"
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda found: found | {stray: torch.ones(16, 16)})
    with pytest.raises(JobError, match="would ignore"):
        verify(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "base_model.model.score.weight",
        "base_model.model.lm_head.modules_to_save.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.weight",
        "base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight",
        "model.norm.weight",
    ],
)
def test_a_tensor_that_peft_would_skip_is_never_verified_or_loaded(tiny_model, tmp_path, name):
    write_adapter(tmp_path, tiny_model)
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda found: found | {name: torch.ones(WORDS, 32)})
    for check in (lambda: verify(tmp_path), lambda: loaded(tiny_model, tmp_path)):
        with pytest.raises(JobError, match="would ignore") as caught:
            check()
        assert caught.value.reason == Reason.VERIFICATION_FAILED


def test_a_learned_prompt_verifies_and_is_never_silently_left_out(tiny_model, tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).save_pretrained(tmp_path)
    assert verify(tmp_path, deep=True).deep
    for use in (
        lambda: loaded(tiny_model, tmp_path),
        lambda: full.merge(tiny_model, tmp_path, tiny_model, "fp32", tmp_path / "m"),
    ):
        with pytest.raises(InputError):
            use()


@pytest.mark.parametrize(
    ("model_type", "changes", "fault"),
    [
        ("llama", {"hidden_size": 64}, "has the shape"),
        ("llama", {"num_hidden_layers": 3}, "is missing"),
        ("llama", {"num_hidden_layers": 1}, "matches no layer"),
        ("gpt2", {}, "none of the layers"),
    ],
)
def test_another_models_adapter_is_refused_before_any_job_starts(
    theirs, tune, tiny_model_of, tmp_path, model_type, changes, fault
):
    folder = theirs("rslora")[1]
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny_model_of(model_type, **changes)))
    rows = {"data": str(save(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}]))}
    for start in (
        lambda: tune("tuned", start_from=str(folder)),
        lambda: Client().evaluate(folder, rows),
        lambda: Client().predict(folder, rows),
        lambda: Client().merge(folder),
    ):
        with pytest.raises(InputError, match=f"does not fit .*{fault}"):
            start()
    assert not list(tmp_path.glob("*/runs/*/job.json"))


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_that_fits_passes_the_check_before_a_job(theirs, in_this_process, kind):
    base, folder, _ = theirs(kind)
    job = Job(model=str(base))
    assert checks.check_followup(job, None, None, None, measures_rows=False, result=open_store(str(folder))) == []
