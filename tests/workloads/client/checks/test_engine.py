"""What is refused before an endpoint takes a GPU."""

import contextlib

import pytest

from queues import GpuModel
from tests.workloads.launchers.kubernetes.endpoint.drafts import RECORD, SPEC, draft
from workloads.client.checks import engine, memory
from workloads.errors import InputError
from workloads.launchers.kubernetes.endpoint.manifests import topology
from workloads.launchers.kubernetes.topology import Site

T4, A100 = GpuModel("T4", 16, bf16=False), GpuModel("A100", 80, bf16=True)
SEVEN_B = memory.Shape(7_600_000_000, 0, 0, {}, layers=28, hidden=3584, inner=18944, vocabulary=152064, keys=512)
CONFIG = {"num_attention_heads": 28}


def test_a_model_that_does_not_fit_is_refused_with_the_gpus_that_would_do():
    assert "--gpus 2" in engine.refusal(SPEC, SEVEN_B, CONFIG, T4, 1)
    assert engine.refusal(SPEC, SEVEN_B, CONFIG, T4, 2) is engine.refusal(SPEC, SEVEN_B, CONFIG, A100, 1) is None


def test_gpus_that_do_not_divide_the_attention_heads_are_refused():
    assert engine.refusal(SPEC, SEVEN_B, CONFIG, A100, 8)
    grouped = CONFIG | {"num_key_value_heads": 4}
    assert "4 key heads" in engine.refusal(SPEC, SEVEN_B, grouped, A100, 7)
    assert engine.refusal(SPEC, SEVEN_B, {"num_attention_heads": 16, "num_key_value_heads": 2}, A100, 4) is None


def test_model_that_vllm_runs_in_fp32_on_a_t4_takes_no_adapter_there_and_twice_the_memory():
    gemma, merged = CONFIG | {"model_type": "gemma3"}, SPEC.model_copy(update={"max_rank": 0})
    assert "`merge`" in engine.refusal(SPEC, SEVEN_B, gemma, T4, 4)
    assert "--gpus 4" in engine.refusal(merged, SEVEN_B, gemma, T4, 2)
    assert engine.refusal(merged, SEVEN_B, gemma, T4, 4) is engine.refusal(SPEC, SEVEN_B, gemma, A100, 1) is None


def test_states_of_linear_attention_need_room_too():
    states = {"linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    states |= {"mamba_ssm_dtype": "float32", "layer_types": [*["linear_attention"] * 3, "full_attention"] * 16}
    l4 = GpuModel("L4", 22, bf16=True)
    assert engine.refusal(SPEC, SEVEN_B, CONFIG, l4, 1) is None
    assert "--gpus 2" in engine.refusal(SPEC, SEVEN_B, CONFIG | states, l4, 1)


@pytest.mark.parametrize(
    ("accelerator", "another_image_helps"), [("none", True), ("ascend", True), ("nvidia-shared", False)]
)
def test_an_accelerator_that_does_not_suit_vllm_is_refused(accelerator, another_image_helps):
    pods = topology(draft(accelerator=accelerator).endpoint.task, Site(RECORD))
    with pytest.raises(InputError):
        engine.require_suitable(pods, is_the_makers_image=True)
    with contextlib.nullcontext() if another_image_helps else pytest.raises(InputError):
        engine.require_suitable(pods, is_the_makers_image=False)
