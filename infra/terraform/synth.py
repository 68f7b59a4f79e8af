"""Writes a plan's stacks to a folder, through cdktf."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from infra.plan import Plan, azure, k3s
from infra.plan.placeholders import variables
from infra.terraform.k3s import node_commands, node_configs
from infra.terraform.objects import CHART
from infra.terraform.platform import stacks
from infra.terraform.stack import FILE, Body, Stack
from workloads.errors import InputError

TERRAFORM = ">= 1.11"  # for write-only arguments
PROVIDERS = {"azurerm": "~> 4.74", "helm": "~> 3.1", "kubernetes": "~> 3.1", "random": "~> 3.9"}
IGNORED = ".terraform/\n*.tfstate\n*.tfstate.*\n*.tfvars\n*.tfvars.json\n"


def synth(plan: Plan, out: Path) -> list[Path]:
    """Writes the stacks of `plan` into the folder `out`, with each K3s host's configuration.

    Returns:
        The stacks' folders, in the order to apply them.

    Raises:
        InputError: If Node.js is missing, or `out` cannot be written.
    """
    folders = write(stacks(plan), out)
    if isinstance(plan.site.cluster, k3s.Hosts):
        (hosts := folders[-1] / "hosts").mkdir(exist_ok=True)
        for name, config in node_configs(plan.site.cluster).items():
            (hosts / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folders


def write(wanted: list[Stack], out: Path) -> list[Path]:
    """Writes the stacks `wanted` into the folder `out`. Their state, and the user's own files, are left alone.

    Returns:
        The stacks' folders.

    Raises:
        InputError: If Node.js is missing, or `out` cannot be written.
    """
    texts = _through_cdktf(wanted)
    try:
        for name, text in texts.items():
            (out / name).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PermissionError):  # it is someone else's
                (out / name).chmod(0o700)  # Terraform lets everyone read a local state and its backups
            (out / name / FILE).write_text(text, encoding="utf-8")
            if not (ignore := out / name / ".gitignore").exists():
                ignore.write_text(IGNORED)
        shutil.copytree(CHART, out / "platform/chart", dirs_exist_ok=True, copy_function=shutil.copyfile)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror or error}. Give a folder as --out.") from None
    return [out / name for name in texts]


def instructions(plan: Plan, folders: list[Path]) -> Iterator[str]:
    """Yields the commands that the user runs next, to apply the stacks of `plan` in `folders`."""
    cluster = plan.site.cluster
    yield f"Wrote {' and '.join(map(str, folders))}. Next:"
    if isinstance(cluster, azure.Azure):
        yield "  # The state will hold the cluster administrator's key. Share it only through a backend that encrypts."
    if isinstance(cluster, k3s.Hosts):
        yield f"  # Install K3s {cluster.settings.version} on the hosts, with {cluster.nodes[0].name} as the server."
        yield f"  # Each host's /etc/rancher/k3s/config.yaml is in {folders[-1] / 'hosts'}; agents need the token too."
        yield from (f"  {command}" for command in node_commands(cluster))
        yield '  export TF_VAR_context="$(kubectl config current-context)"'
    yield from (f'  export TF_VAR_{name}="${name}"' for name in variables(plan.stages))
    commands = [f"terraform -chdir={shlex.quote(str(folder))}" for folder in folders]
    yield from (f"  {terraform} init && {terraform} apply" for terraform in commands)
    if isinstance(cluster, azure.Azure):
        yield f'  eval "$({commands[-1]} output -raw get_credentials)"'
    context = ["--context", plan.site.context] if plan.site.context else []
    yield f"  tuneyard connect {shlex.join([*context, '--namespace', plan.record.namespace])}"


def _through_cdktf(wanted: list[Stack]) -> dict[str, str]:
    if not shutil.which(os.environ.get("JSII_NODE", "node")):
        raise InputError("synth needs Node.js, which cdktf runs on. Get it from https://nodejs.org")
    os.environ["CHECKPOINT_DISABLE"] = "1"
    # Node only writes a file here, so a banner about its support dates would bury the instructions for nothing.
    for kind in ["DEPRECATED", "END_OF_LIFE", "UNTESTED"]:
        os.environ.setdefault(f"JSII_SILENCE_WARNING_{kind}_NODE_VERSION", ",".join(map(str, range(20, 50))))
    import cdktf  # it starts Node

    with tempfile.TemporaryDirectory() as scratch:
        app = cdktf.App(outdir=scratch, stack_traces=False, hcl_output=False)
        for stack in wanted:
            scope = cdktf.TerraformStack(app, stack.name)
            scope.add_override("terraform.required_version", TERRAFORM)
            # cdktf's own would put the state in the current folder, and forbid a backend.tf of the user's.
            scope.add_override("terraform.backend", None)
            for words, body in stack.written().items():
                _construct(scope, words, body)
        app.synth()
        return {s.name: Path(scratch, "stacks", s.name, FILE).read_text(encoding="utf-8") for s in wanted}


def _construct(scope: Any, words: tuple[str, ...], body: Body) -> None:
    """Adds one block through cdktf's generic classes. azurerm's own bindings take half a minute and 1 GB to import."""
    import cdktf

    path = ".".join(words)
    construct: cdktf.TerraformElement
    match words:
        case "provider", name:
            construct = cdktf.TerraformProvider(
                scope,
                path,
                terraform_resource_type=name,
                terraform_provider_source=f"hashicorp/{name}",
                terraform_generator_metadata={"provider_name": name, "provider_version_constraint": PROVIDERS[name]},
            )
        case "resource", kind, name:
            construct = cdktf.TerraformResource(scope, path, terraform_resource_type=kind)
        case "data", kind, name:
            construct = cdktf.TerraformDataSource(scope, path, terraform_resource_type=kind)
        case "variable", name:
            construct = cdktf.TerraformVariable(scope, path)
        case "output", name:
            # As an override, a list would be appended to itself.
            construct, body = cdktf.TerraformOutput(scope, path, **body), {}
        case "local", name:
            return scope.add_override(f"locals.{name}", body["value"])
        case _:  # cdktf is older than ephemeral resources
            return scope.add_override(path, body)
    construct.override_logical_id(name)
    for key, value in body.items():
        construct.add_override(key, value)
    return None
