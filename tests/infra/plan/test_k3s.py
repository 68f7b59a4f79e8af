"""The plan of a K3s platform, which needs no host."""

import subprocess
from ipaddress import IPv4Network

import pytest
import yaml

from infra.plan import load_plan, seaweed
from infra.plan.k3s import CONTROL_PLANE, Addresses, Network, config
from infra.plan.placeholders import placeholders
from infra.program.providers import refusals
from tests.infra.platforms import EXAMPLES, RTX_3090, k3s, plan_of
from workloads.errors import InputError

CPU = {"name": "cpu", "shape": {"cpus": 8, "memory": 32}}
BUCKET = {"store": "s3://mine/", "store_env": ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]}
PODS = IPv4Network("10.42.0.0/15")


def hosts(*entries, **keys):
    return k3s({"hosts": list(entries)}, **keys)


def of_kind(plan, kind):
    return next(manifest for manifest in plan.site.manifests if manifest["kind"] == kind)


def gpu_values(plan):
    return next(chart.values for chart in plan.charts if chart.release == "gpu-operator")


def test_example_has_a_cpu_server_and_agents_with_two_rtx_3090s_each():
    plan = load_plan(EXAMPLES / "k3s-rtx3090.yaml")
    assert [(node.name, node.pool) for node in plan.site.cluster.nodes] == [
        ("main", None),
        ("gpu1", "rtx3090"),
        ("gpu2", "rtx3090"),
    ]
    (pool,) = plan.site.pools
    assert (pool.total_gpus, pool.card.name, pool.card.bf16) == (4, "RTX 3090", True)
    assert [upload.viggo for upload in plan.uploads] == [True]


def test_one_host_is_a_cluster_whose_pods_leave_room_for_the_server(tmp_path):
    alone, beside = plan_of(tmp_path, hosts("local")), plan_of(tmp_path, k3s())
    assert alone.queues[0].quotas["rtx"].gpus == 2
    assert beside.site.pools[0].room - alone.site.pools[0].room == CONTROL_PLANE + seaweed.REQUESTS


def test_quota_follows_the_hosts(tmp_path):
    plan = plan_of(tmp_path, hosts({"address": "a", "pool": "rtx"}, "b", "c"))
    assert plan.queues[0].quotas["rtx"].gpus == 6


def test_address_gives_the_login_and_the_default_name(tmp_path):
    nodes = plan_of(tmp_path, hosts("ubuntu@10.0.0.2:2222", "GPU_1.example.com")).site.cluster.nodes
    assert [(node.name, node.user, node.host, node.port) for node in nodes] == [
        ("host-10-0-0-2-2222", "ubuntu", "10.0.0.2", 2222),
        ("gpu-1-example-com", None, "GPU_1.example.com", None),
    ]


@pytest.mark.parametrize("host_driver", [False, True])
def test_gpu_operator_leaves_containerds_config_to_k3s(tmp_path, shared, host_driver):
    plan = plan_of(tmp_path, k3s({"host_driver": host_driver}))
    values = gpu_values(plan)
    assert values["cdi"] == {"enabled": True, "nriPluginEnabled": True}
    assert values["driver"]["enabled"] is not host_driver
    # The toolkit runs the NRI plugin, and pods get their GPUs through CDI, with no runtime class.
    assert "toolkit" not in values and plan.site.pools[0].runtime_class is None
    chart = yaml.safe_load((shared / "data/upstream/values/gpu-operator-v26.7.0.yaml").read_text())
    assert chart["toolkit"]["enabled"] and values["cdi"].keys() <= chart["cdi"].keys()


def test_gpu_operator_stays_off_a_host_whose_gpus_the_file_leaves_out(tmp_path):
    server, agent = plan_of(tmp_path, k3s()).site.cluster.nodes
    assert (server.labels, agent.labels) == ({"nvidia.com/gpu.deploy.operands": "false"}, {"tuneyard/pool": "rtx"})


def test_hosts_behind_nat_meet_at_their_public_addresses_through_wireguard():
    server, agent = Addresses("8.1.1.1", None, "main.example.com"), Addresses("8.1.1.2", None, "8.1.1.2")
    settings = config("main", Network(True, PODS), server, None)
    assert (settings["node-external-ip"], settings["tls-san"]) == ("8.1.1.1", ["main.example.com"])
    assert (settings["flannel-backend"], settings["flannel-external-ip"]) == ("wireguard-native", True)
    assert config("gpu", Network(True, PODS), agent, server) == {
        "node-name": "gpu",
        "node-external-ip": "8.1.1.2",
        "server": "https://8.1.1.1:6443",
    }


def test_one_host_behind_nat_does_not_depend_on_reaching_its_own_public_address(tmp_path):
    network = plan_of(tmp_path, hosts("8.1.1.1")).site.cluster.network
    assert "node-external-ip" not in config("main", network, Addresses("8.1.1.1", None, "8.1.1.1"), None)


def test_private_network_uses_only_the_private_interface():
    settings = config("main", Network(False, IPv4Network("172.20.0.0/15")), Addresses("10.0.0.2", "ens4", "x"), None)
    assert (settings["flannel-backend"], settings["node-ip"], settings["flannel-iface"]) == (
        "vxlan",
        "10.0.0.2",
        "ens4",
    )
    assert (settings["service-cidr"], settings["cluster-dns"]) == ("172.21.0.0/16", "172.21.0.10")


def test_built_in_store_opens_no_port_of_a_host_and_keeps_its_keys_in_one_secret(tmp_path):
    plan = plan_of(tmp_path, k3s({"store_folder": "/mnt/big/"}))
    assert (plan.record.store, plan.record.store_secret) == (seaweed.URL, "tuneyard-store")
    assert of_kind(plan, "PersistentVolume")["spec"]["hostPath"]["path"] == "/mnt/big/demo"
    assert of_kind(plan, "Service")["spec"]["type"] == "ClusterIP"
    assert of_kind(plan, "NetworkPolicy")["spec"]["ingress"] == [{"ports": [{"port": 8333, "protocol": "TCP"}]}]
    pod = of_kind(plan, "StatefulSet")["spec"]["template"]["spec"]
    assert "hostPort" not in str(pod) and "hostNetwork" not in pod
    assert "-master.telemetry=false" in pod["containers"][0]["command"]
    assert [manifest["kind"] for manifest in plan.site.manifests if placeholders(manifest)] == ["Secret"]


def test_store_of_the_users_own_replaces_the_built_in_one(tmp_path):
    plan = plan_of(tmp_path, k3s(**BUCKET))
    assert (plan.site.manifests, plan.site.owns_store, plan.site.cluster.store_folder) == ([], False, None)


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({"hosts": ["ubuntu@10.0.0.2", "ubuntu@10.0.0.4", "ubuntu@10.0.0.5"], "version": "v1.36.2+k3s1"}, []),
        ({"hosts": ["ubuntu@10.0.0.3", "ubuntu@10.0.0.2"]}, ["cluster", "storage"]),
        ({"network": "private"}, ["cluster"]),
        ({"store_folder": "/mnt"}, ["storage"]),
    ],
)
def test_change_that_would_lose_the_cluster_or_the_files_is_refused(tmp_path, change, refused):
    old, new = plan_of(tmp_path, k3s()), plan_of(tmp_path, k3s(change))
    guarded = {"cluster": (old.fixed, new.fixed), "storage": (old.site.fixed_storage, new.site.fixed_storage)}
    assert [name for name, settings in guarded.items() if refusals(name, *settings)] == refused


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        (hosts("-oProxyCommand=x"), "should read [USER@]HOST[:PORT]"),
        (hosts("a", "ubuntu@A:22"), "lists a more than once"),
        (hosts({"address": "a", "name": "x"}, {"address": "b", "name": "x"}), '2 hosts are named "x"'),
        (hosts("a", {"address": "b", "pool": "rtz"}), 'did you mean "rtx"?'),
        (hosts({"address": "a", "pool": "cpu"}, "b", pools=[CPU, RTX_3090]), 'host "b" needs a pool'),
        (hosts({"address": "a", "pool": "rtx"}, pools=[CPU, RTX_3090]), 'pool "cpu" has no host'),
        (hosts("local", "b"), 'host "local" needs a private_address'),
        (hosts("root@local"), "takes no user"),
        (hosts("10.42.0.7"), "is in the pods' range"),
        (hosts({"address": "a", "host_key": "SHA256:abc"}), "ssh_host_ed25519_key.pub"),
        (hosts("a", pools=[RTX_3090 | {"taints": ["a:NoSchedule"]}]), "has the server"),
        (k3s({"hosts": ["8.1.1.1"], "network": "private"}), "8.1.1.1 is public"),
        (k3s({"version": "1.25"}), "should be a release like"),
        (k3s({"pod_network": "10.42.0.0/24"}), "from /12 to /17"),
        (k3s({"store_folder": "/var/lib/rancher/store"}), "do not outlast a teardown"),
        (k3s({"store_folder": "/mnt/../var/lib/rancher"}), "should be a path like"),
        (k3s({"store_folder": "/mnt"}, **BUCKET), "keep one"),
        (k3s(store="s3://mine/"), "jobs need its keys"),
        (k3s(store="pvc://mine/"), "would go with the cluster"),
        (k3s(pools=[RTX_3090 | {"max": 4}]), "remove max"),
        (k3s(pools=[{"name": "rtx"}]), "needs the shape of one host"),
    ],
)
def test_fault_in_the_file_is_named(tmp_path, document, fault):
    with pytest.raises(InputError) as refused:
        plan_of(tmp_path, document)
    assert fault in str(refused.value)


@pytest.mark.parametrize("chattr", ['echo "$@"', "false"], ids=["ext4", "another file system"])
def test_the_stores_folder_is_made_synchronous_where_that_is_possible(tmp_path, chattr):
    (server,) = [each for each in plan_of(tmp_path, k3s()).site.manifests if seaweed.is_among([each])]
    script = server["spec"]["template"]["spec"]["initContainers"][0]["command"][-1].replace("/data", "data")
    (tmp_path / "data").mkdir()
    command = ["sh", "-c", f"chown() {{ true; }}; chattr() {{ {chattr}; }}; {script}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ("a power cut can lose" if chattr == "false" else "-R +S .") in printed
