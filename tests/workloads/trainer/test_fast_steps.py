"""DPO and GRPO in the fast computation, with TRL's own steps as the reference."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.workloads.trainer.runs import Run, assert_close, fixed_answers, in_workers
from tests.workloads.trainer.test_backends import plant_wrong_position
from tests.workloads.trainer.test_engine import fail_above
from workloads.trainer import memory
from workloads.trainer.fast.computation import Fast

METHODS = ["dpo", "grpo"]
# Seven rows, so that an epoch's last step is short.
RECIPE = {"count": 7, "max_steps": 3, "generations": 3, "temperature": 0.7, "max_new_tokens": 6, "keep": "last"}


@pytest.fixture(autouse=True)
def same_answers():
    with fixed_answers():
        yield


@pytest.fixture(scope="module")
def started(model_of, tmp_path_factory):
    """A model and a trained adapter of it. A new adapter's A matrices would have no gradient."""
    model = model_of()
    return {"model": model, "start": Run(tmp_path_factory.mktemp("start")).train(model, epochs=1).out}


def with_gradients(folder, then_take=None, **settings):
    """Gives a run and its steps' gradients. It goes on with those of `then_take`, so that two runs stay together."""
    found = []

    def record(optimiser, *_):
        gradients = [parameter.grad for group in optimiser.param_groups for parameter in group["params"]]
        found.append({place: gradient.clone() for place, gradient in enumerate(gradients)})
        if then_take:
            torch._foreach_copy_(gradients, list(then_take[len(found) - 1].values()))

    with register_optimizer_step_pre_hook(record):
        return Run(folder).train(**RECIPE | settings), found


def assert_steps_are_trls(folder, **settings):
    trl, expected = with_gradients(folder / "trl", computation="plain", **settings)
    fast, found = with_gradients(folder / "fast", expected, **settings)
    assert trl.notes[0].endswith("with TRL") and fast.notes[0].endswith("with the fast computation"), fast.notes
    assert len(found) == RECIPE["max_steps"]
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-4)
    for ours, theirs in zip(fast.steps, trl.steps, strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-4, abs=1e-6)
    assert fast.outcome.after.margins == pytest.approx(trl.outcome.after.margins, abs=1e-3)
    return fast


@pytest.mark.parametrize("fits", [10_000, 110, 20], ids=["one pass", "micro-batches", "recomputed"])
@pytest.mark.parametrize("method", METHODS)
def test_each_steps_gradient_is_trls(started, tmp_path, monkeypatch, method, fits):
    monkeypatch.setattr(memory, "budget", lambda *_, **__: memory.Budget(fits, 10_000))
    assert_steps_are_trls(tmp_path, method=method, **started)


def test_running_out_of_memory_changes_no_gradient(started, tmp_path, monkeypatch):
    backward = Fast.backward_by_row

    def limited(fast, rows, *others):
        if len(rows) > 3:  # past the check
            fail_above(fast._model, 90, torch.OutOfMemoryError())
        return backward(fast, rows, *others)

    monkeypatch.setattr(Fast, "backward_by_row", limited)
    assert assert_steps_are_trls(tmp_path, method="dpo", **started).notes[1].startswith("Out of memory")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("error:Unable to fetch remote file", "error:Could not find a config file")
def test_a_checkpoint_that_trl_alone_wrote_resumes_in_the_fast_computation(started, tmp_path, method):
    settings = RECIPE | started | {"method": method}
    unbroken = Run(tmp_path / "trl").train(computation="plain", checkpoint_seconds=0, **settings)
    shutil.copytree(unbroken.folder / "step-00001", tmp_path / "resumed/step-00001")
    resumed = Run(tmp_path / "resumed").train(**settings)
    assert resumed.notes[0].endswith("the fast computation")
    assert [p.loss for p in resumed.steps] == pytest.approx([p.loss for p in unbroken.steps[1:]], abs=1e-4)
    assert_close(resumed.adapter, unbroken.adapter, 1e-3)


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"precision": "fp16"}, {"quantize": "4bit"}], ids=str)
def test_an_adapter_in_fp32_trains_on_a_model_with_fewer_bits(model_of, tmp_path, settings):
    run = Run(tmp_path).train(model_of("qwen2"), method="dpo", **RECIPE | settings | {"count": 4})
    # No check covers the loss scale that TRL keeps on a GPU in fp16.
    assert run.notes[0].endswith("TRL" if settings == {"precision": "fp16"} else "the fast computation"), run.notes
    assert run.steps[0].loss == pytest.approx(0.6931, abs=1e-4) and run.steps[-1].loss < 0.6
    assert {tensor.dtype for tensor in run.adapter.values()} == {torch.float32}


def test_an_adapter_that_goes_on_over_4_bits_starts_from_its_exact_values(started, tmp_path):
    settings = {"method": "dpo", "precision": "bf16", "quantize": "4bit", "max_steps": 1, "learning_rate": 1e-9}
    run = Run(tmp_path).train(**RECIPE | started | settings)
    assert_close(run.adapter, load_file(started["start"] / "adapter_model.safetensors"), 1e-5)


def test_after_a_failed_check_trl_takes_the_steps(started, tmp_path, monkeypatch):
    expected = Run(tmp_path / "trl").train(method="dpo", computation="plain", **RECIPE | started)
    plant_wrong_position(monkeypatch)
    run = Run(tmp_path / "fast").train(method="dpo", **RECIPE | started)
    assert "differs by" in run.notes[0] and run.notes[1].endswith("with TRL")
    assert_close(run.adapter, expected.adapter)


def test_a_model_whose_experts_trl_balances_stays_with_trl(model_of, tmp_path):
    model = model_of("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    assert Run(tmp_path).train(model, method="dpo", max_steps=1).notes[0].endswith("with TRL")


@pytest.mark.proof  # each worker imports TRL
def test_two_workers_take_trls_steps(started, tmp_path):
    runs = [{"method": method, "computation": name} for method in METHODS for name in ("fast", "plain")]
    folders = [tmp_path / "-".join(each.values()) for each in runs]
    calls = [
        ("train_on_fixed_answers", RECIPE | started | each | {"folder": folder})
        for each, folder in zip(runs, folders, strict=True)
    ]
    assert in_workers(2, tmp_path, calls) == [0, 0]
    for fast, trl in zip(map(Run, folders[::2]), map(Run, folders[1::2]), strict=True):
        assert fast.report["notes"][0].endswith("the fast computation")
        assert fast.report["norms"] == pytest.approx(trl.report["norms"], rel=1e-3)
        assert fast.report["losses"] == pytest.approx(trl.report["losses"], abs=1e-4)
        assert_close(fast.adapter, trl.adapter, 1e-3)
