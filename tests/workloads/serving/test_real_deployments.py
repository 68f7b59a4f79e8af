"""The demo's adapter in the real vLLM, llama-server and Ollama: right deployments pass, and wrong ones fail.

Run with -s, it prints the gaps that docs/verification.md lists.
"""

import json
import shlex
import shutil
import subprocess

import pytest

from tests import engines
from tests.workloads.adapters import edit_tensors
from tests.workloads.serving.tuned import client_of, train
from workloads.artifacts.fingerprint import FINGERPRINT, Fingerprint
from workloads.artifacts.verify.fingerprinting import Fingerprinting
from workloads.artifacts.verify.prompts import Chosen, PromptWriter
from workloads.config.job import Job
from workloads.serving.endpoint_check import Server, check
from workloads.serving.export import architectures
from workloads.serving.export import engines as checking
from workloads.serving.fingerprint_gaps import Cause

pytestmark = pytest.mark.proof

WRONG_TEMPLATE = (
    "{% for turn in messages if turn.role != 'system' %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def demo(tmp_path_factory, small_model):
    """The folder of a store with the demo's adapter, and with another of the same task."""
    folder = tmp_path_factory.mktemp("demo")
    train(folder, demo={}, other={"seed": 1, "examples": 0})
    return folder


@pytest.fixture(scope="module")
def exported(demo, tmp_path_factory):
    """A folder with the demo's GGUF export in right/, the command that it printed, and wrong adapters beside it.

    fp32.gguf has the base model's very weights. conda-forge's llama.cpp uses no AVX, and is far slower in fp16.
    """
    folder, client = tmp_path_factory.mktemp("exported"), client_of(demo)
    with pytest.MonkeyPatch.context() as patch:
        engines.put_on_path(patch, "llama-server")
        patch.setenv("OMP_THREAD_LIMIT", "1")  # beside other tests, its threads would mostly wait for each other
        right = client.export("demo", format="gguf", out=folder / "right")
        assert right.checked_in == "llama-server"
        (folder / "command").write_text(right.command)
        client.export("other", format="gguf", out=folder / "other", adapter_only=True)
        patch.setattr(architectures.Architecture, "with_rows_in_order", lambda self, name, values, config: values)
        client.export("demo", format="gguf", out=folder / "unpermuted", adapter_only=True)
    (folder / "wrong.jinja").write_text(WRONG_TEMPLATE)
    convert(folder, "F32", "fp32.gguf")
    return folder


def convert(folder, kind, name):
    command = [engines.program("llama-quantize"), "right/base.gguf", name, kind, "1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def in_bf16(demo, small_model):
    """The demo's fingerprint as a job on a GPU computes it."""
    result = demo / "store/lora/demo"
    prompts = [probe.prompt for probe in Fingerprint.model_validate_json((result / FINGERPRINT).read_text()).probes]
    job, writer = Job.thaw({"device": "cpu"}), PromptWriter(result, {})
    return Fingerprinting(job, small_model, result, writer, Chosen(prompts, True), "bf16").finish()


def cause_at(demo, url, label, name=None, precision="bf16"):
    return cause_of(client_of(demo).verify_endpoint("demo", url, served_as=name, precision=precision).comparison, label)


def cause_of(found, label):
    print(f"\n{label}: gap {found.gap:.4f}, to the base {found.base_gap:.4f}, {found.positions} tokens, {found.cause}")
    return found.cause


def assert_gives_tuneyards_answers(demo, ask):
    """They are the answers that the job itself showed after training. `ask` must set no temperature."""
    shown = json.loads((demo / "store/lora/demo/manifest.json").read_text())["results"]["answers"]
    assert len(shown) == 3
    for row in shown:
        system, user = row["prompt"].removeprefix("system: ").split("user: ")
        messages = [{"role": "system", "content": system.strip()}, {"role": "user", "content": user}]
        assert ask(messages)["message"]["content"] == row["after"]


def test_vllm_in_fp32_passes_the_finest_limit(demo, small_model, tmp_path):
    with engines.vllm_server(
        tmp_path, small_model, "--enable-lora", "--lora-modules", f"demo={demo}/store/lora/demo"
    ) as url:
        assert cause_at(demo, url, "vLLM fp32", precision="fp32") is None


def test_in_vllm_in_bf16_only_the_right_adapter_passes(demo, in_bf16, small_model, tmp_path):
    ignored = shutil.copytree(demo / "store/lora/demo", tmp_path / "ignored")
    edit_tensors(
        ignored / "adapter_model.safetensors",
        lambda found: {name.replace(".layers.", ".language_model.layers."): each for name, each in found.items()},
    )
    adapters = [f"demo={demo}/store/lora/demo", f"other={demo}/store/lora/other", f"ignored={ignored}"]
    flags = ["--dtype", "bfloat16", "--served-model-name", "base", "--enable-lora", "--lora-modules", *adapters]
    expected = {"demo": None, "base": Cause.BASE_MODEL, "ignored": Cause.BASE_MODEL, "other": Cause.OTHER_WEIGHTS}
    with engines.vllm_server(tmp_path, small_model, *flags) as url:
        assert {name: cause_at(demo, url, f"vLLM bf16 {name}", name) for name in expected} == expected
        assert cause_of(check(in_bf16, Server(url), "demo"), "vLLM bf16, fingerprint in bf16") is None


def test_vllm_with_a_wrong_chat_template_fails(demo, small_model, tmp_path):
    (tmp_path / "wrong.jinja").write_text(WRONG_TEMPLATE)
    flags = ["--chat-template", "wrong.jinja", "--enable-lora", "--lora-modules", f"demo={demo}/store/lora/demo"]
    with engines.vllm_server(tmp_path, small_model, *flags) as url:
        assert cause_at(demo, url, "vLLM, wrong template") is Cause.OTHER_PROMPT


def test_the_export_gives_tuneyards_answers_in_llama_server(demo, exported):
    with engines.llama_server(exported / "right", *shlex.split((exported / "command").read_text())[1:]) as url:
        assert cause_at(demo, url, "llama-server f16", precision="fp16") is None
        assert_gives_tuneyards_answers(
            demo, lambda turns: Server(url).request("chat/completions", {"messages": turns})["choices"][0]
        )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", Cause.BASE_MODEL),
        ("--lora other/adapter.gguf", Cause.OTHER_WEIGHTS),
        ("--lora unpermuted/adapter.gguf", Cause.OTHER_WEIGHTS),
        ("--lora right/adapter.gguf --chat-template-file wrong.jinja", Cause.OTHER_PROMPT),
    ],
)
def test_a_wrong_deployment_in_llama_server_fails_with_its_cause(demo, exported, flags, cause):
    with engines.llama_server(exported, "--model", "fp32.gguf", *shlex.split(flags)) as url:
        assert cause_at(demo, url, f"llama-server {flags}") is cause


def test_the_nearest_wrong_deployment_also_fails_a_fingerprint_in_bf16(exported, in_bf16):
    with engines.llama_server(exported, "--model", "fp32.gguf", "--lora", "unpermuted/adapter.gguf") as url:
        assert cause_of(check(in_bf16, Server(url), "any"), "unpermuted, fingerprint in bf16") is Cause.OTHER_WEIGHTS


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_on_quantized_weights_the_adapter_passes_and_the_base_model_fails(demo, exported, kind):
    convert(exported, kind, f"{kind}.gguf")
    for flags, cause in [(["--lora", "right/adapter.gguf"], None), ([], Cause.BASE_MODEL)]:
        with engines.llama_server(exported, "--model", f"{kind}.gguf", *flags) as url:
            assert cause_at(demo, url, f"llama-server {kind} {flags}", precision="quantized") is cause


def test_the_export_gives_tuneyards_answers_in_ollama(demo, tmp_path, monkeypatch):
    engines.put_on_path(monkeypatch, "ollama")
    engines.give_ollama_one_thread(monkeypatch)
    exported = client_of(demo).export("demo", format="ollama", out=tmp_path)
    assert (exported.checked_in, cause_of(exported.comparison, "Ollama f16")) == ("ollama", None)
    with checking.ollama(tmp_path, 256) as server:
        assert_gives_tuneyards_answers(demo, lambda turns: engines.ollama_chat(server, turns))
