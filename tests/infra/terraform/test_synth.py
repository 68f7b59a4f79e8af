import json

import pytest
import yaml

from infra.__main__ import main
from infra.terraform import steps
from infra.terraform.synth import instructions, synth
from tests.infra.platforms import EXAMPLES, aks, existing, plan_of, write
from tests.infra.terraform.project import TerraformProject


def text_in(folder):
    return "".join(path.read_text() for path in sorted(folder.rglob("*")) if path.is_file())


def test_k3s_example_is_a_valid_stack_with_its_store_and_without_its_hosts(tmp_path):
    project = TerraformProject(tmp_path)
    printed = project.synth((EXAMPLES / "k3s-rtx3090.yaml").read_text())
    assert "kubectl label node gpu1 --overwrite tuneyard/pool=rtx3090" in printed
    assert printed.startswith("Wrote my stacks/platform.")
    assert json.loads(project.terraform("validate", "-json"))["diagnostics"] == []
    stack = json.dumps(project.written("platform"))
    assert "StatefulSet" in stack
    assert "example.com" not in stack
    agent = yaml.safe_load((project.out / "platform/hosts/gpu1.yaml").read_text())
    assert agent == {"node-name": "gpu1", "node-external-ip": "192.168.10.11", "server": "https://192.168.10.10:6443"}


def test_platform_with_a_store_of_the_users_has_no_storage_stack(tmp_path):
    plan = plan_of(tmp_path, aks({"store_group": "mine"}, store="azure://results@mine.blob.core.windows.net/"))
    assert synth(plan, tmp_path / "out") == [tmp_path / "out/platform"]


def test_second_synth_gives_the_same_files_and_keeps_the_state_and_the_users_own(tmp_path):
    plan, out = plan_of(tmp_path, aks()), tmp_path / "out"
    synth(plan, out)
    for name in ("storage/terraform.tfstate", "platform/backend.tf", "platform/.gitignore"):
        (out / name).write_text(f"my {name}")
    before = text_in(out)
    synth(plan, out)
    assert text_in(out) == before
    assert [(out / name).stat().st_mode & 0o077 for name in ("storage", "platform")] == [0, 0]
    assert "backend" not in json.loads((out / "platform/cdk.tf.json").read_text())["terraform"]


def test_no_key_and_no_token_of_a_url_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-key")
    datasets = {"data": "https://example.invalid/train.jsonl?token=hush-token"}
    plan = plan_of(tmp_path, existing(store="s3://results/", store_env=["AWS_SECRET_ACCESS_KEY"], datasets=datasets))
    printed = "\n".join(instructions(plan, synth(plan, tmp_path / "out")))
    assert 'export TF_VAR_AWS_SECRET_ACCESS_KEY="$AWS_SECRET_ACCESS_KEY"' in printed
    assert "hush" not in printed + text_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("keys", "out", "environ", "message"),
    [
        ({"charts": "https://me:hush@charts.invalid"}, "out", {}, "charts: a password"),
        ({"pools": []}, "out", {}, "pools"),
        ({}, "platform.yaml", {}, "Give a folder as --out"),
        ({}, "out", {"PATH": ""}, "synth needs Node.js"),
    ],
)
def test_mistake_is_explained_and_nothing_is_written(tmp_path, monkeypatch, capsys, keys, out, environ, message):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert main(["synth", str(write(tmp_path, existing(**keys))), "--out", str(tmp_path / out)]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "hush" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["platform.yaml"]


def test_step_refuses_a_platform_file_that_has_changed_since_synth(tmp_path, monkeypatch, capsys):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "2 + 2", "completion": "4"}')
    document = existing(store="s3://results/", store_secret="keys", datasets={"data": "rows.jsonl"})
    (folder,) = synth(plan_of(tmp_path, document), tmp_path / "out")
    (run,) = json.loads((folder / "cdk.tf.json").read_text())["resource"]["terraform_data"]["upload"]["provisioner"]
    for name, value in run["local-exec"]["environment"].items():
        monkeypatch.setenv(name, value)
    write(tmp_path, document | {"users": ["alice"]})
    assert steps.main("upload") == 2
    assert "Run `tuneyard synth` again" in capsys.readouterr().err


def test_relative_kubeconfig_is_found_from_the_stacks_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "mine:/etc/theirs")
    (folder,) = synth(plan_of(tmp_path, existing()), tmp_path / "out")
    variables = json.loads((folder / "cdk.tf.json").read_text())["variable"]
    assert variables["kubeconfig"]["default"] == f"{tmp_path}/mine:/etc/theirs"
