"""A K3s platform's life through the real Pulumi.

The hosts are named after the bed's two nodes, so that their pods are real: the store's among them.
"""

import base64
import json
import sys
from types import SimpleNamespace

import grpc
import numpy
import pytest
import yaml
from safetensors.numpy import save_file

from infra.kube import Access
from infra.plan import seaweed
from infra.store import reach_store
from tests.bed.fixtures import IMAGE
from tests.commands import until
from tests.infra.k3s.lab import open_lab, platform, write
from tests.infra.k3s.store_image import store_image
from tests.infra.project import Project, programs
from workloads.errors import InputError
from workloads.launchers.kubernetes import boot
from workloads.launchers.kubernetes.api import Api
from workloads.launchers.kubernetes.tunnel import trouble_with
from workloads.storage.store import open_store

pytestmark = [pytest.mark.operators("kuberay"), pytest.mark.usefixtures("earlier_steps")]

POD = ["-n", "ray", "pod", "tuneyard-store-0"]
TEAMMATE = "system:serviceaccount:default:default"
ROWS = '{"prompt": "Two and two?", "completion": "Four."}\n'
ADAPTER = f"{seaweed.URL}lora/first"
IN_THE_JOB = """
import pathlib, sys
from workloads.storage.store import open_store
store = open_store(sys.argv[1])
print(store.read("data/train.jsonl").decode(), end="")
for file in pathlib.Path(sys.argv[2]).iterdir():
    store.write(f"lora/first/{file.name}", file)
"""


@pytest.fixture(scope="module")
def life(bed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    # It is empty, since the bed runs the real controller itself.
    write(folder / "charts/kuberay-operator/Chart.yaml", "apiVersion: v2\nname: kuberay-operator\nversion: 1.0.0\n")
    write(folder / "rows.jsonl", ROWS)
    keys = {
        "cluster": {"store_image": store_image(bed)},
        "charts": str(folder / "charts"),
        "addons": {"gpu_operator": "none", "kueue": "none", "kuberay": {"namespace": "operators"}},
        "datasets": {"data": str(folder / "rows.jsonl")},
        "users": [TEAMMATE],
        "defaults": {"image": IMAGE, "install": False, "device": "cpu", "workers": 1},
    }
    programs()  # nothing can be downloaded from the lab's network
    with open_lab(bed.name, folder, bed) as lab:
        (server, agent), project = lab.hosts_of_the_bed(), Project(folder)
        project.write(platform(server, agent, **keys))
        first = project.infra("up", "--yes")
        yield SimpleNamespace(lab=lab, server=server, agent=agent, project=project, keys=keys, first=first)


@pytest.fixture(scope="module")
def files(bed, tmp_path_factory):
    """A model of one layer, and an adapter for it that is large enough to be sent in parts."""
    model, adapter = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("adapter")
    layer, random = "model.layers.0.self_attn.q_proj", numpy.random.default_rng(0).random
    save_file({f"{layer}.weight": random((16, 262144), "float32")}, model / "model.safetensors")
    write(model / "config.json", '{"model_type": "llama"}')
    shapes = {"A": (16, 262144), "B": (16, 16)}
    tensors = {f"base_model.model.{layer}.lora_{part}.weight": random(shapes[part], "float32") for part in shapes}
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": ["q_proj"]}
    write(adapter / "adapter_config.json", json.dumps(settings))
    return SimpleNamespace(model=model, adapter=bed.share(adapter))


def client(life, *arguments, **options):
    return life.project.run(sys.executable, "-m", "workloads.llm_training", *arguments, **options)


def store_of(life):
    return reach_store(
        seaweed.URL, "ray", Access((life.project.folder / ".tuneyard/kubeconfig").read_text(), None), 400
    )


def keys_of(bed):
    data = bed.get("-n", "ray", "secret", seaweed.NAME)["data"]
    return {name: base64.b64decode(value).decode() for name, value in data.items()}


def installs(host):
    return [call.split()[0] for call in host.calls() if call.startswith(("install", "uninstall"))]


@pytest.mark.step
def test_up_installs_both_hosts_and_fills_the_store(life, bed):
    assert installs(life.server) == installs(life.agent) == ["install"]
    assert bed.get(*POD)["spec"]["nodeName"] == "node1"
    assert store_of(life).read("data/train.jsonl").decode() == ROWS
    assert list((life.server / "/var/lib/tuneyard/demo").glob("*.dat"))


def test_no_token_or_key_is_in_the_state_or_the_output(life, bed):
    admin = yaml.safe_load((bed.state / "admin.conf").read_text())["users"][0]["user"]["client-key-data"]
    token = (life.server / "/etc/rancher/k3s/tuneyard/agent-token").read_text()
    texts = [life.first, *(path.read_text() for path in life.project.home.rglob("*") if path.is_file())]
    assert any("StatefulSet" in text for text in texts[1:])
    for secret in (admin[:60], token, keys_of(bed)["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret in text for text in texts)


def test_second_up_changes_nothing(life):
    life.project.pulumi("up", "--yes", "--skip-preview", "--expect-no-changes")
    assert life.server.calls() == life.agent.calls() == []


def test_store_serves_nothing_without_its_keys(life, bed):
    address = bed.get(*POD)["status"]["podIP"]
    listed = bed.kubectl("exec", "-n", "ray", POD[-1], "-c", "store", "--", "cat", "/proc/net/tcp", "/proc/net/tcp6")
    listening = [row[1].split(":") for row in map(str.split, listed.splitlines()) if row[3] == "0A"]
    # All else is on 127.0.0.2, where a port forward does not lead.
    assert {int(port, 16) for host, port in listening if host != "0200007F"} == {8333, 18333}
    with grpc.insecure_channel(f"{address}:18333", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/messaging_pb.SeaweedS3IamCache/ListPolicies")
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            call(b"", timeout=60)
    wrong = keys_of(bed) | {"AWS_ENDPOINT_URL": f"http://{address}:8333", "AWS_SECRET_ACCESS_KEY": "guessed"}
    with pytest.raises(InputError):
        open_store(seaweed.URL, wrong).read("data/train.jsonl")


@pytest.mark.step
def test_jobs_pod_reads_the_dataset_and_writes_an_adapter(life, bed, files):
    printed = client(life, "submit", "--dry-run", "--name", "first")
    *beside, job = filter(None, yaml.safe_load_all(printed[printed.index("apiVersion") :]))
    spec = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"] | {"restartPolicy": "Never"}
    spec["containers"][0]["command"] = [
        f"{boot.ROOT}/env/bin/python",
        "-c",
        IN_THE_JOB,
        seaweed.URL,
        str(files.adapter),
    ]
    bed.apply(
        *beside, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job", "namespace": "ray"}, "spec": spec}
    )
    until(lambda: bed.get("-n", "ray", "pod", "job")["status"]["phase"] in {"Succeeded", "Failed"})
    assert bed.kubectl("-n", "ray", "logs", "job") == ROWS
    assert "adapter_model.safetensors" in store_of(life).list("lora/first")


def test_teammate_verifies_from_a_laptop_whatever_their_own_aws_settings(life, bed, files, tmp_path):
    config = yaml.safe_load((life.project.folder / ".tuneyard/kubeconfig").read_text())
    config["users"][0]["user"] = {"token": bed.kubectl("create", "token", "default").strip()}
    write(tmp_path / "kubeconfig", json.dumps(config))
    theirs = {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1", "AWS_SESSION_TOKEN": "other", "AWS_ACCESS_KEY_ID": "other"}
    laptop = Project(tmp_path, theirs | {"KUBECONFIG": str(tmp_path / "kubeconfig")})
    command = [sys.executable, "-m", "workloads.llm_training"]
    laptop.run(*command, "connect")
    assert "verified" in laptop.run(*command, "verify", ADAPTER, "--model", str(files.model)).lower()


def test_files_outlive_the_pod_and_an_open_tunnel_finds_the_next(life, bed):
    store, first = store_of(life), bed.get(*POD)["metadata"]["uid"]
    store.write("runs/note", b"kept")
    bed.kubectl("delete", *POD, "--grace-period=1")
    until(lambda: trouble_with(Api("ray", kubeconfig=bed.state / "admin.conf").get("Pod", POD[-1])) is None)
    assert bed.get(*POD)["metadata"]["uid"] != first
    assert store.read("runs/note") == b"kept"


def test_doctor_looks_at_the_hosts_and_the_store(life):
    printed = life.project.infra("doctor", status=None)  # since the chart is empty
    assert f"ok    store: {seaweed.URL} can be read" in printed
    assert "ok    host node2: ubuntu 24.04" in printed


@pytest.mark.step
def test_faulty_new_host_stops_the_update_before_anything_changes(life):
    life.new = life.lab.host("node3", gpus=1)
    life.project.write(platform(life.server, life.new, **life.keys))
    assert "host node3: has 1 GPU, not 2" in life.project.pulumi("up", "--yes", "--refresh=false", status=None)
    assert life.new.calls() == life.agent.calls() == []


@pytest.mark.step
def test_added_host_joins_and_removed_host_is_drained_and_uninstalled(life, bed):
    sleeper = {"name": "sleeper", "image": IMAGE, "command": ["sleep", "infinity"]}
    spec = {"nodeName": "node2", "containers": [sleeper], "terminationGracePeriodSeconds": 0}
    bed.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "sleeper", "namespace": "ray"}, "spec": spec})
    life.new.put("/sys/bus/pci/devices/9/vendor", "0x10de")
    life.new.put("/sys/bus/pci/devices/9/class", "0x030200")
    life.project.pulumi("up", "--yes", "--skip-preview", "--refresh=false")
    assert (installs(life.new), installs(life.agent)) == (["install"], ["uninstall"])
    assert [call.split()[1] for call in life.server.calls() if "node2" in call] == ["drain", "delete"]
    assert bed.kubectl("get", "nodes", "-o", "name").split() == ["node/node1", "node/node3"]
    assert bed.kubectl("-n", "ray", "get", "pod", "sleeper", "--ignore-not-found") == ""


@pytest.mark.step
def test_teardown_keeps_the_files_and_a_rebuilt_platform_serves_them_with_new_keys(life, bed, files):
    before, printed = keys_of(bed), life.project.infra("teardown", "--yes")
    goes, _, stays = printed.partition("What stays:")
    assert "/var/lib/tuneyard/demo on node1" in stays and "PersistentVolumeClaim" not in goes
    assert installs(life.server) == installs(life.new) == ["uninstall"]
    # K3s's uninstaller kills every container, and the cluster's objects go with it.
    bed.kubectl("-n", "ray", "delete", "statefulsets,pods,secrets,configmaps", "--all", "--force", "--grace-period=0")
    bed.kubectl("-n", "operators", "delete", "secrets", "--all")

    life.project.write(platform(life.server.entry(pool="rtx"), **life.keys))
    life.project.pulumi("up", "--yes", "--skip-preview", "--refresh=false")
    assert keys_of(bed)["AWS_SECRET_ACCESS_KEY"] != before["AWS_SECRET_ACCESS_KEY"]
    weights = (files.adapter / "adapter_model.safetensors").read_bytes()
    assert store_of(life).read("lora/first/adapter_model.safetensors") == weights


def test_only_delete_data_removes_the_files_after_naming_the_adapters(life):
    assert "lora/first" in life.project.infra("teardown", "--yes", "--delete-data")
    assert list((life.server / "/var/lib/tuneyard").iterdir()) == []
