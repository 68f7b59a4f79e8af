import pytest
import torch

from workloads.errors import JobError
from workloads.training import device

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def pretend(name, capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)

    return pretend


@pytest.mark.parametrize(("name", "capability", "precision"), [("Tesla T4", (7, 5), "fp16"), ("A100", (8, 0), "bf16")])
def test_precision_follows_compute_capability_and_not_what_the_card_claims(card, name, capability, precision):
    card(name, capability)
    assert device.precision("auto", CARD) == precision


def test_bf16_on_a_t4_is_refused(card):
    card("Tesla T4", (7, 5))
    with pytest.raises(JobError, match=r"Tesla T4 does not compute in bf16\. Use --precision fp16"):
        device.precision("bf16", CARD)


def test_without_a_gpu_auto_is_the_processor_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.backend(device.find("auto")) == "gloo"
    with pytest.raises(JobError, match="needs a GPU"):
        device.find("cuda")


def test_more_workers_than_cards_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(JobError, match="this machine has 2"):
        device.find("auto")
