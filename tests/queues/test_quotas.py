from decimal import Decimal

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from queues import Resources, Taint, aks_allocatable, derive_queues, most_jobs, pod_sizes, queue_faults, queue_manifests
from queues.resources import NOTHING, quantity
from tests.queues.pools import head_pool, pool

TWO_TEAMS = {"team-a": {"a100": 4}, "team-b": {"a100": 4}}


@pytest.mark.parametrize(
    ("text", "amount"), [("500m", "0.5"), ("4", 4), ("1.5Gi", 3 << 29), ("2k", 2000), ("1e3", 1000), ("3G", 3 * 10**9)]
)
def test_quantities_are_read_as_kubernetes_reads_them(text, amount):
    assert quantity(text) == Decimal(amount)


@pytest.mark.parametrize("text", ["32GB", "32gi", "-1", "", "4 ", "Gi"])
def test_what_kubernetes_would_refuse_is_no_quantity(text):
    with pytest.raises(ValueError, match="such as 4, 500m or 16Gi"):
        quantity(text)


def test_quantities_are_written_as_the_server_would_rewrite_them():
    assert Resources(2000, 2048).quantities() == {"cpu": "2", "memory": "2Gi"}
    assert Resources(1500, 1025).quantities() == {"cpu": "1500m", "memory": "1025Mi"}
    assert NOTHING.quantities() == {"cpu": "0", "memory": "0"}


@pytest.mark.parametrize("text", ["sku=gpu:NoSchedule", "nvidia.com/gpu:NoExecute"])
def test_a_taint_is_read_and_written_in_kubectls_form(text):
    assert str(Taint.parse(text)) == text


@pytest.mark.parametrize(("cpus", "millicpus"), [(2, 1900), (4, 3860), (8, 7820), (64, 63260), (96, 94940)])
def test_aks_keeps_its_published_part_of_a_nodes_processors(cpus, millicpus):
    assert aks_allocatable(cpus, 64).millicpus == millicpus


@given(
    cpus=st.integers(4, 192),
    gib=st.integers(16, 2000),
    gpus=st.sampled_from([1, 2, 4, 8]),
    nodes=st.integers(1, 4),
    apart=st.booleans(),
    data=st.data(),
)
def test_each_team_can_use_all_its_gpus_without_borrowing_and_a_full_node_fits(cpus, gib, gpus, nodes, apart, data):
    gpu_pool = pool(cpus=cpus, gib=gib, gpus=gpus, max_nodes=nodes)
    pools = [gpu_pool, head_pool()] if apart else [gpu_pool]
    first = data.draw(st.integers(0, gpu_pool.total_gpus))
    teams = {"a": {"a100": first}, "b": {"a100": gpu_pool.total_gpus - first}}
    assume(not queue_faults(pools, teams))
    sizes = pod_sizes(pools)
    worker, overhead = sizes.workers["a100"], sizes.head + sizes.submitter
    beside = NOTHING if apart else overhead

    assert gpu_pool.room.holds(worker * gpus + beside)
    for queue in derive_queues(pools, teams):
        quota = queue.quotas["a100"]
        assert quota.gpus == teams[queue.name]["a100"]
        assert (quota.resources - beside).holds(worker) >= quota.gpus
        assert queue.quotas[sizes.head_pool].resources.holds(overhead)


def test_heads_stay_off_spot_nodes_first_and_off_gpu_nodes_second():
    assert pod_sizes([pool(), head_pool()]).head_pool == "heads"
    assert pod_sizes([pool("cheap", spot=True), pool("steady")]).head_pool == "steady"
    assert pod_sizes([head_pool(spot=True), pool()]).head_pool == "a100"


def test_a_large_gpu_node_alone_keeps_a_head_for_each_of_its_gpus():
    assert most_jobs([pool()]) == 8
    assert most_jobs([pool(), head_pool(max_nodes=3)]) == 3


def test_every_fault_is_reported_at_once():
    faults = queue_faults([pool(), head_pool(cpus=2, gib=4)], {"a": {"a100": 5}, "b": {"a100": 4, "h100": 1}})
    assert len(faults) == 3
    assert "a Ray head needs 1.2 CPUs and 6.5 GiB" in faults[0]
    assert '"h100", which is no GPU pool' in faults[1]
    assert 'the teams have 9 GPUs in pool "a100", which holds 8' in faults[2]


def test_names_are_the_aks_samples_and_objects_come_before_those_that_name_them():
    def names(teams):
        return [(each["kind"], each["metadata"]["name"]) for each in queue_manifests([pool()], teams, "ray")][3:]

    assert names({}) == [("ResourceFlavor", "a100"), ("ClusterQueue", "cluster-queue"), ("LocalQueue", "default")]
    assert [name for _, name in names(TWO_TEAMS)] == ["a100", "team-a-cq", "team-b-cq", "team-a", "team-b"]


def test_a_pod_that_names_no_pool_is_offered_the_one_without_gpus_first():
    queue = queue_manifests([pool("spot", spot=True), pool(), head_pool()], {}, "ray")[-2]
    assert [flavor["name"] for flavor in queue["spec"]["resourceGroups"][0]["flavors"]] == ["heads", "a100", "spot"]
