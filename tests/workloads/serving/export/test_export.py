"""What an export holds and refuses. No engine runs here."""

import json
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt

from tests.workloads.adapters import ADDED, edit_json, write_adapter
from tests.workloads.data.rows import save
from tests.workloads.serving.tuned import client_of, train
from workloads.errors import InputError
from workloads.llm_training.cli import main
from workloads.serving import export

SECRET = "Zanzibar"
SYSTEM = 'Be brief.\n```\n"""\nFROM elsewhere\n<script>alert(1)</script>\n# Heading'


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("export")
    rows = [{"prompt": f"Say {SECRET} {n}.", "completion": f"yes {SECRET}"} for n in range(12)]
    data = str(save(folder / f"{SECRET}.jsonl", rows))
    train(folder, tuned={"model": str(tiny_model), "data": data, "system": SYSTEM, "learning_rate": 1e-2})
    return folder


@pytest.mark.parametrize("format", ["gguf", "ollama", "hub"])
def test_no_export_holds_a_users_row_or_the_name_of_their_data(folder, tmp_path, format):
    assert SECRET in (folder / "store/lora/tuned/fingerprint.json").read_text()
    exported = client_of(folder).export("tuned", format=format, out=tmp_path / "out", skip_check=True)
    assert exported.files == sorted(path.name for path in (tmp_path / "out").iterdir())
    assert not [name for name in exported.files if SECRET.encode() in (tmp_path / "out" / name).read_bytes()]


def test_the_hub_folder_is_the_adapter_with_a_card_in_which_users_text_stays_text(folder, tmp_path, caplog):
    client, result = client_of(folder), folder / "store/lora/tuned"
    client.export("tuned", format="hub", out=tmp_path)
    assert "set base_model_name_or_path" in caplog.text
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (result / "adapter_model.safetensors").read_bytes()
    assert client.verify(tmp_path, deep=True).deep
    _, metadata, card = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["library_name"] == "peft"
    blocks = MarkdownIt("commonmark").enable("table").parse(card)
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h1", "h2", "h2", "h2"]
    assert not [block for block in blocks if "script" in block.content and block.type != "fence"]
    assert any(f"system\n{SYSTEM}<|im_end|>" in block.content for block in blocks if block.type == "fence")
    manifest = json.loads((result / "manifest.json").read_text())
    assert f"| `train_rows` | {manifest['data']['counts']['train_rows']} |" in card
    assert f"{manifest['results']['eval_loss']['after']:.4f}" in card


def test_the_command_says_when_no_engine_has_checked_the_export(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = ["--format", "gguf", "--out", str(tmp_path / "out"), "--store", str(folder / "store"), "--json"]
    assert main(["export", *arguments]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["checked_in"], found["files"]) == (None, ["adapter.gguf", "base.gguf", "chat_template.jinja"])
    assert "llama-server" in found["not_checked"]


@pytest.mark.parametrize("meanwhile", [False, True])
def test_a_users_files_are_never_overwritten(folder, tmp_path, monkeypatch, meanwhile):
    def write_own_file():
        (tmp_path / "README.md").write_text("mine")
        return "a card"

    if meanwhile:
        monkeypatch.setattr(export.model_card, "text", lambda source: write_own_file())
    else:
        write_own_file()
    for out in (tmp_path, tmp_path / "README.md"):
        with pytest.raises(InputError, match="nothing is overwritten"):
            client_of(folder).export("tuned", format="hub", out=out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("README.md", "mine")]


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("mistral", {}, "MistralForCausalLM"),
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"alpha_pattern": {"q_proj": 4}}, "alpha_pattern"),
        ("llama", {"added": ADDED, "modules_to_save": ["embed_tokens", "lm_head"]}, "`merge`"),
    ],
)
@pytest.mark.parametrize("format", ["gguf", "ollama"])
def test_what_has_not_been_proven_is_refused(tiny_model_of, tmp_path, format, model_type, settings, named):
    write_adapter(tmp_path / "theirs", tiny_model_of(model_type), **settings)
    with pytest.raises(InputError, match=named):
        client_of(tmp_path).export(tmp_path / "theirs", format=format, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_base_model_with_an_unproven_setting_leaves_the_adapter_alone_to_export(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    write_adapter(tmp_path / "theirs", base)
    edit_json(base / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    client, wanted = client_of(tmp_path), {"format": "gguf", "out": tmp_path / "out"}
    with pytest.raises(InputError, match="--adapter-only"):
        client.export(tmp_path / "theirs", **wanted)
    assert client.export(tmp_path / "theirs", **wanted, adapter_only=True).files == [
        "adapter.gguf",
        "chat_template.jinja",
    ]


def test_a_template_that_ollama_cannot_repeat_is_refused(tiny_model, tmp_path):
    write_adapter(tmp_path / "theirs", tiny_model)
    template = tmp_path / "theirs/chat_template.jinja"
    template.write_text(template.read_text().replace("message['role'] + ", "message['role'] ~ loop.index ~ "))
    with pytest.raises(InputError, match="--format gguf"):
        client_of(tmp_path).export(tmp_path / "theirs", format="ollama", out=tmp_path / "out")
