"""Installing and removing K3s on real sshd hosts, through the calls that Pulumi makes. The bed is the cluster."""

import json
import subprocess
import sys

import pytest
import yaml

from infra.k3s import install
from infra.k3s.member import members
from infra.k3s.shell import HostError
from infra.program.hosts import NodeProvider, StoreFolderProvider
from infra.stack import CLUSTER_GOES
from tests.commands import until
from tests.infra.k3s.lab import STANDIN, open_lab, platform, write
from tests.infra.platforms import ROOT, RTX_3090, plan_of

pytestmark = pytest.mark.operators()

VERSION = "v1.35.7+k3s1"
ONLINE = f"INSTALL_K3S_SKIP_DOWNLOAD=false INSTALL_K3S_SKIP_START=true INSTALL_K3S_VERSION={VERSION}"
TOKEN = "/etc/rancher/k3s/tuneyard/agent-token"
NODE = NodeProvider()


@pytest.fixture(scope="module")
def lab(bed, tmp_path_factory):
    with open_lab(bed.name, tmp_path_factory.mktemp("lab"), bed) as lab, pytest.MonkeyPatch.context() as patch:
        patch.setattr(install, "PAUSE", 0.1)
        patch.setattr(sys, "tracebacklimit", 1000, raising=False)  # which a provider's error lowers
        yield lab
    bed.kubectl("delete", "node", "--ignore-not-found", *{host.name for host in lab.hosts})


@pytest.fixture(scope="module")
def server(lab):
    host = lab.host("main")
    host.state = NODE.create(props(lab, host)).outs
    host.first_calls = host.calls()
    return host


@pytest.fixture(scope="module")
def agent(lab, server):
    """Shared by several tests, of which the last uninstalls it."""
    return joined(lab, server)


@pytest.fixture(autouse=True)
def forget_calls(lab, server, agent):
    server.calls(), agent.calls()


def joined(lab, server):
    host = lab.host(f"gpu{len(lab.hosts)}")
    host.state = NODE.create(props(lab, server, host)).outs
    host.first_calls = host.calls()
    server.calls()
    return host


def props(lab, *hosts, **keys):
    """Those of the last host."""
    return {"spec": members(plan_of(lab.folder, platform(*hosts, **keys)))[-1].to_json(), "files": "", "joins": ""}


def config(host):
    return yaml.safe_load((host / "/etc/rancher/k3s/config.yaml").read_text())


def node(bed, host):
    return json.loads(bed.kubectl("get", "node", host.name, "--ignore-not-found", "-o", "json") or "null")


def lose(bed, host):
    """Without the minute that the cluster takes to notice."""
    host.power_off()
    silent = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    bed.kubectl("patch", "node", host.name, "--subresource=status", "-p", json.dumps(silent))


def test_server_is_installed_at_the_pinned_version_with_wireguard(server):
    assert server.first_calls[0].endswith(f" {install.INSTALLER_URL}")
    assert server.first_calls[1:3] == [f"install server {ONLINE}", "start k3s"]
    assert config(server) == {
        "node-name": "main",
        "node-ip": server.address,
        "flannel-iface": "eth0",
        "flannel-backend": "wireguard-native",
        "flannel-external-ip": True,
        "tls-san": [server.address],
        "cluster-cidr": "10.42.0.0/16",
        "service-cidr": "10.43.0.0/16",
        "cluster-dns": "10.43.0.10",
        "disable": ["traefik", "servicelb"],
        "secrets-encryption": True,
        "agent-token-file": TOKEN,
    }
    kubeconfig = yaml.safe_load(server.state["kubeconfig"])
    assert kubeconfig["current-context"] == "demo"
    assert kubeconfig["clusters"][0]["cluster"]["server"] == f"https://{server.address}:6443"


def test_agent_joins_by_a_token_that_only_root_ever_sees(bed, lab, server, agent):
    assert agent.first_calls[1:] == [f"install agent {ONLINE}", "start k3s-agent"]
    assert config(agent) == {
        "node-name": agent.name,
        "node-ip": agent.address,
        "flannel-iface": "eth0",
        "server": f"https://{server.address}:6443",
        "token-file": TOKEN,
    }
    assert node(bed, agent)["metadata"]["labels"] == {"tuneyard/pool": "rtx"}
    token = (server / TOKEN).read_text()
    assert (agent / TOKEN).read_text().endswith(f"::node:{token}\n")
    assert (agent / TOKEN).stat().st_mode & 0o077 == 0
    assert token not in json.dumps([server.state, agent.state])
    assert not any(secret in lab.ssh_calls.read_text() for secret in (token, server.state["secret_key"]))


def test_rerun_neither_installs_nor_restarts_and_keeps_the_keys(lab, server, agent):
    for host, wanted in [(server, props(lab, server)), (agent, props(lab, server, agent))]:
        assert not NODE.diff("", NODE.read("", host.state).outs, wanted).changes
        # As when the state was lost.
        assert NODE.create(wanted).outs == host.state
        assert [call for call in host.calls() if not call.startswith("kubectl label")] == []


def test_labels_and_taints_change_in_place_and_a_version_by_a_restart(bed, lab, server, agent):
    state = agent.state
    for marks in [{"labels": {"rack": "a"}, "taints": ["a=b:NoSchedule"]}, {"taints": ["c:NoExecute"]}]:
        state = NODE.update("", state, props(lab, server, agent, pools=[RTX_3090 | marks])).outs
    live = node(bed, agent)
    assert live["metadata"]["labels"] == {"tuneyard/pool": "rtx"}
    assert [taint["key"] for taint in live["spec"]["taints"] if "/" not in taint["key"]] == ["c"]
    assert agent.calls() == []
    NODE.update("", state, props(lab, server, agent, cluster={"version": "v1.36.2+k3s1"}))
    assert agent.calls()[1:] == [f"install agent {ONLINE.replace(VERSION, 'v1.36.2+k3s1')}", "start k3s-agent"]


def test_host_that_was_wiped_is_seen_by_a_refresh_and_joins_again(lab, server, agent):
    subprocess.run(agent.console("k3s-agent-uninstall.sh"), check=True)
    refreshed, wanted = NODE.read("", agent.state).outs, props(lab, server, agent)
    assert refreshed["drift"] == "K3s is not installed" and NODE.diff("", refreshed, wanted).changes
    NODE.update("", refreshed, wanted)
    assert server.calls()[0] == f"kubectl delete node {agent.name} --ignore-not-found"
    assert agent.calls()[-1] == "start k3s-agent"


def test_changed_host_key_stops_every_step_on_a_host_that_is_up(bed, lab, server):
    agent = joined(lab, server)
    agent.change_key()
    assert NODE.read("", agent.state).outs == agent.state
    with pytest.raises(HostError, match="host key has changed"):
        NODE.update("", agent.state, props(lab, server, agent, cluster={"version": "v1.36.2+k3s1"}))
    with pytest.raises(HostError, match=r"host key has changed.*yet its node is Ready"):
        NODE.delete("", agent.state)
    assert agent.calls() == server.calls() == []
    rekeyed = NODE.update("", agent.state, props(lab, server, agent.entry(host_key=agent.host_key))).outs
    NODE.delete("", rekeyed)
    assert agent.calls() == ["uninstall agent"] and node(bed, agent) is None


def test_name_moves_to_another_machine_which_is_then_lost_for_good_and_removed(bed, lab, server, capsys):
    first = joined(lab, server)
    second = lab.host(first.name)
    moved = props(lab, second.entry(name="main"))
    with pytest.raises(HostError, match="its new address is another machine"):
        NODE.update("", server.state, moved)
    assert StoreFolderProvider().update("", server.state, moved).outs == server.state
    state = NODE.update("", first.state, props(lab, server, second)).outs
    assert (first.calls(), second.calls()[-1]) == (["uninstall agent"], "start k3s-agent")

    lose(bed, second)
    server.calls()
    assert NODE.read("", state).outs == state
    NODE.delete("", state)
    assert server.calls() == ["kubectl apply -f -", f"kubectl delete node {second.name} --ignore-not-found"]
    assert "If it comes back, run k3s-agent-uninstall.sh" in capsys.readouterr().err

    def may_register(name):
        wanted = json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
        try:
            return bool(bed.kubectl("create", "--dry-run=server", "-f", "-", stdin=wanted))
        except AssertionError as error:
            assert "this host was removed" in str(error)
            return False

    until(lambda: not may_register(second.name), 20)
    assert may_register("another")
    NODE.delete("", NODE.create(props(lab, server, first)).outs)  # which waits for its node


def test_server_that_is_gone_is_passed_over_only_by_teardown(lab, agent, monkeypatch):
    lost = lab.host("main")
    lost.power_off()
    with pytest.raises(HostError, match="teardown --cluster-gone"):
        NODE.delete("", props(lab, lost, agent))
    assert agent.calls() == []
    monkeypatch.setenv(CLUSTER_GOES, "1")
    NODE.delete("", props(lab, lost, agent))
    NODE.delete("", props(lab, lost))
    assert agent.calls() == ["uninstall agent"]


def test_install_that_fails_says_why_and_leaves_only_the_users_own_settings(lab, server, monkeypatch):
    host = lab.host("unlucky")
    host.put("/var/download-fails", "")
    host.put("/etc/rancher/k3s/config.yaml.d/mine.yaml", "debug: true")
    with pytest.raises(HostError, match="Download failed"):
        NODE.create(props(lab, server, host))
    assert [path.name for path in (host / "/etc/rancher").glob("*/*")] == ["config.yaml.d"]

    (host / "/var/download-fails").unlink()
    host.program("journalctl", f'echo "not authorized: $(cat {TOKEN})"')
    monkeypatch.setattr(install, "READY_SECONDS", 0)
    with pytest.raises(HostError, match=r"not Ready.*port 6443.*\nnot authorized: \[token\]$"):
        NODE.create(props(lab, server, host))
    assert host.calls()[-1] == "uninstall agent"
    assert (host / "/etc/rancher/k3s/config.yaml.d/mine.yaml").exists()
    host.power_off()


def test_installer_with_another_hash_is_not_run(lab, server):
    host = lab.host("intercepted")
    (host / "/var/standin/install.sh").write_text("touch /var/was-run")
    with pytest.raises(HostError, match="is not K3s's own, so it was not run"):
        NODE.create(props(lab, server, host))
    assert not (host / "/var/was-run").exists()
    host.power_off()


def test_offline_files_are_sent_once_and_nothing_is_downloaded(lab, server):
    folder, host = lab.folder / "k3s files", lab.host("airgap")
    write(folder / "install.sh", (STANDIN / "install.sh").read_text())
    write(folder / "k3s", (STANDIN / "k3s").read_text().replace("VERSION", "v1.34.1+k3s1"))
    for name in ["k3s-airgap-images-amd64.tar.zst", "k3s-airgap-images-arm64.tar.zst", "ray's.tar", "registries.yaml"]:
        write(folder / name, name)
    wanted = props(lab, server, host, cluster={"offline": folder.name})
    with pytest.raises(HostError, match=r"is v1.34.1\+k3s1, and cluster.version is v1.35.7"):
        NODE.create(wanted)

    write(folder / "k3s", (STANDIN / "k3s").read_text().replace("VERSION", VERSION))
    host.calls()
    NODE.update("", NODE.create(wanted).outs, wanted)
    assert host.calls() == [f"install agent {ONLINE.replace('false', 'true')}", "start k3s-agent"]
    sent = {path.read_text() for path in (host / "/var/lib/rancher/k3s/agent/images").iterdir()}
    assert sent == {"k3s-airgap-images-amd64.tar.zst", "ray's.tar"}
    assert (host / "/etc/rancher/k3s/registries.yaml").exists()
    host.power_off()


def test_this_machine_alone_is_a_cluster_without_ssh(bed, lab):
    host = lab.host("workstation")
    wanted = props(lab, {"name": host.name, "address": "local"})
    create = f"from infra.program.hosts import NodeProvider; print(NodeProvider().create({wanted}).outs['kubeconfig'])"
    on_it = host.console(f"PYTHONPATH={ROOT}", sys.executable, "-c", create)
    assert "server: https://127.0.0.1:6443" in subprocess.run(on_it, capture_output=True, text=True, check=True).stdout
    assert "Accepted" not in (host.root / "sshd.log").read_text()
    assert node(bed, host)["metadata"]["labels"]["tuneyard/pool"] == "rtx"
    assert "node-ip" not in config(host)
    host.power_off()
