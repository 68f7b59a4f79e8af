"""Changes to a platform under running and queued jobs, against the real API server and Kueue."""

import json
from dataclasses import asdict

import pytest

from infra import disruption, leavers
from infra.doctor import before_creating
from infra.doctor.conflicts import check_names
from infra.kube import Access, Kube
from infra.ownership import StateId
from infra.plan.parts import POOL_LABEL
from infra.program.providers import GateProvider
from infra.queued import has_stopped
from infra.teardown import KUEUE, Deployment, Options, Outline, teardown
from tests.bed.fixtures import IMAGE
from tests.commands import until
from tests.infra.platforms import EIGHT_GPUS, aks, existing, plan_of
from workloads.errors import InputError, TuneyardError
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL
from workloads.launchers.kubernetes.endpoint.summary import Summary
from workloads.launchers.kubernetes.parts import OWNER
from workloads.launchers.kubernetes.pods import JOB_LABEL

pytestmark = pytest.mark.operators("kueue")

A100 = {"name": "a100", "shape": EIGHT_GPUS, "labels": {"pool": "a100"}}
ADDONS = {"kueue": "installed", "kuberay": "installed"}
STATE = StateId("one", "alice on laptop")


def platform(a=4, b=4, **keys):
    teams = {"a": {"gpus": a}, "b": {"gpus": b}}
    return existing(pools=[A100], teams=teams, addons=ADDONS, store="s3://bucket/", store_secret="keys") | keys


def sleeper(gpus):
    container = {"name": "idle", "image": IMAGE, "command": ["sleep", "infinity"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    return {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]}


@pytest.fixture(scope="module")
def kube(bed, tmp_path_factory):
    """A platform whose team a runs a job on 4 GPUs and has one of 8 queued. A stranger's pod has a GPU too."""
    bed.kubectl("label", "--overwrite", "node", "node2", "pool=a100", f"{POOL_LABEL}=a100")
    plan, kube = plan_of(tmp_path_factory.mktemp("built"), platform()), Kube(Access(bed.kubeconfig.read_text(), None))
    for manifest in [*(manifest for stage in plan.stages for manifest in stage), STATE.configmap(plan)]:
        if manifest["apiVersion"] == KUEUE or manifest["kind"] in ("Namespace", "ConfigMap"):
            kube.apply(manifest)
    stranger = {"name": "notebook", "namespace": "default"}
    bed.apply({"apiVersion": "v1", "kind": "Pod", "metadata": stranger, "spec": sleeper(1) | {"nodeName": "node2"}})
    for name, gpus, counter in ("running", 4, "admittedWorkloads"), ("waiting", 8, "pendingWorkloads"):
        metadata = {"name": name, "namespace": "ray", "labels": {"kueue.x-k8s.io/queue-name": "a"}}
        spec = {"template": {"spec": sleeper(gpus)}}
        bed.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
        until(lambda counter=counter: bed.get("clusterqueue", "a-cq")["status"].get(counter))
    return kube


@pytest.fixture
def idle_endpoint(kube):
    """amy's, in team b, with an engine of 2 GPUs."""
    unused = dict.fromkeys(["revision", "digest", "key_check", "model"], "")
    summary, labels = Summary(**unused, settings={}, queue="b", gpus=2, pool="a100"), {ENDPOINT_LABEL: "bot"}
    annotations = {ENDPOINT_LABEL: summary.model_dump_json(), OWNER: "amy"}
    pod = {"metadata": {"labels": labels}, "spec": sleeper(0) | {"restartPolicy": "Always"}}
    gateway = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "bot-gateway", "namespace": "ray", "labels": labels, "annotations": annotations},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": pod},
    }
    kube.apply(gateway)
    yield "the endpoint bot in namespace ray"
    kube.remove(gateway)


def harms(kube, plan, shapes=None):
    return {each.name: each.harm for each in disruption.disruptions(kube, plan, shapes or {})}


def gate_refusals(kube, plan, state):
    news = {"access": kube.access.to_json(), "file": str(plan.file)}
    checked = GateProvider().check({"state": state and json.dumps(asdict(state))}, news)
    return [failure.reason for failure in checked.failures]


def deployment_of(kube, plan, state=STATE):
    parts = {"running": True, "destroy": pytest.fail, "destroy_storage": pytest.fail}
    return Deployment(outline=Outline.of(plan), access=kube.access, state=state, **parts)


@pytest.mark.parametrize("quotas", [(4, 4), (6, 2), (8, 0)])
def test_change_that_leaves_room_for_every_job_goes_through(kube, tmp_path, quotas):
    assert gate_refusals(kube, plan_of(tmp_path, platform(*quotas)), STATE) == []


def test_quota_cut_names_the_running_job_and_the_queued_one_that_it_strands(kube, tmp_path):
    found = harms(kube, plan_of(tmp_path, platform(2, 4)))
    assert found.keys() == {"running in a", "waiting in a"}
    assert "whose quota would fall below what is in use" in found["running in a"]
    assert "needs 8 GPUs, the cohort has 6" in found["waiting in a"]
    assert harms(kube, plan_of(tmp_path, platform(4, 0))).keys() == {"waiting in a"}


def test_renamed_pool_or_team_is_refused_with_the_names_of_its_jobs(kube, tmp_path):
    [refusal] = gate_refusals(kube, plan_of(tmp_path, platform(pools=[A100 | {"name": "big"}])), STATE)
    assert "running in a runs on pool a100, which would be removed" in refusal
    assert "--force" in refusal
    found = harms(kube, plan_of(tmp_path, platform(teams={"b": {"gpus": 8}})))
    assert found == dict.fromkeys(["running in a", "waiting in a"], "would lose its queue")


def test_idle_endpoint_is_named_if_it_could_never_wake_again(kube, idle_endpoint, tmp_path):
    def harm(document):
        return harms(kube, plan_of(tmp_path, document)).get(idle_endpoint)

    assert harm(platform(pools=[A100 | {"name": "big"}])) == "uses pool a100, which would be removed"
    assert harm(platform(7, 1)) == "needs more GPUs than its team would have in pool a100"
    assert harm(platform(teams={"a": {"gpus": 8}})) == "would lose its queue"
    assert harm(platform(6, 2)) is None


def test_teardown_lists_an_endpoint_by_its_own_name_and_every_queue(kube, idle_endpoint, tmp_path):
    said, deployment = [], deployment_of(kube, plan_of(tmp_path, platform(teams={"a": {"gpus": 8}})))
    with pytest.raises(TuneyardError, match=f"running, {idle_endpoint}, waiting"):
        teardown(deployment, Options(), said.append, pytest.fail)
    assert "the queues (a, b)" in said[0] and idle_endpoint in said[0] and "gateway" not in said[0]


def test_removed_users_job_and_endpoint_are_named_and_a_forced_change_ends_only_those(
    kube, bed, idle_endpoint, tmp_path, monkeypatch, capsys
):
    kube.apply(*leavers.bindings(plan_of(tmp_path, platform(users=["amy", "ann"]))))
    metadata = {"name": "amys", "namespace": "ray", "labels": {"kueue.x-k8s.io/queue-name": "b"}}
    pod = {"metadata": {"labels": {JOB_LABEL: "amys"}, "annotations": {OWNER: "amy"}}, "spec": sleeper(1)}
    bed.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": pod}})
    until(lambda: list(kube.list("v1", "Pod", "ray", JOB_LABEL)), every=0.2)
    assert harms(kube, plan_of(tmp_path, platform(users=["amy"]))) == {}
    assert harms(kube, plan_of(tmp_path, platform(users=[{"name": "everyone", "group": True}]))) == {}

    plan = plan_of(tmp_path, platform(users=["ann"]))
    assert harms(kube, plan) == dict.fromkeys(["amys in b", idle_endpoint], "belongs to amy, who would be removed")
    monkeypatch.setenv(disruption.FORCE, "1")
    assert gate_refusals(kube, plan, STATE) == []
    assert "warning: amys in b belongs to amy, who would be removed. It is ended." in capsys.readouterr().err
    GateProvider().update("gate", {}, {"access": kube.access.to_json(), "file": str(plan.file)})
    assert bed.kubectl("get", "jobs,deployments", "-n", "ray", "-o", "name").split() == [
        "job.batch/running",
        "job.batch/waiting",
    ]
    assert all(map(has_stopped, kube.list("v1", "Pod", "ray", JOB_LABEL)))
    assert "warning: amy could read the keys to s3://bucket/, and those still work" in capsys.readouterr().err
    kube.remove(*leavers.bindings(plan))


def test_pool_with_a_new_disk_names_also_the_pods_that_no_queue_admitted(kube, tmp_path):
    pool = {"name": "a100", "size": "Standard_ND96amsr_A100_v4"}
    document = aks(pools=[pool], teams=platform()["teams"])
    before = disruption.node_shapes(plan_of(tmp_path, document))
    assert "running in a" not in harms(kube, plan_of(tmp_path, document), before)
    found = harms(kube, plan_of(tmp_path, document | {"pools": [pool | {"disk": 1024}]}), before)
    assert {"running in a", "Pod/default/notebook"} <= found.keys()


def test_teardown_does_not_take_the_gpu_operator_from_under_a_strangers_pod(kube, tmp_path):
    plan = plan_of(tmp_path, platform())
    with pytest.raises(TuneyardError, match=r"would lose their GPUs: Pod/default/notebook\. Nothing was removed"):
        teardown(deployment_of(kube, plan), Options(), print, pytest.fail)


def test_another_state_can_neither_build_nor_change_nor_remove_the_platform(kube, bed, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(bed.kubeconfig))
    plan, refusal = plan_of(tmp_path, platform()), "belongs to the state that alice on laptop made"
    with pytest.raises(InputError, match=refusal):
        next(before_creating(plan))
    for other in None, StateId("two", "bob on desktop"):
        assert refusal in gate_refusals(kube, plan, other)[0]
        with pytest.raises(InputError, match=refusal):
            teardown(deployment_of(kube, plan, other), Options(force=True), print, pytest.fail)

    bed.kubectl("delete", "configmap", "tuneyard-state", "-n", "ray")  # as under Terraform, and before there were marks
    with pytest.raises(InputError, match="belongs to another state"):
        next(before_creating(plan))
    assert gate_refusals(kube, plan, None) == []
    kube.apply(STATE.configmap(plan))


def test_names_of_another_platform_or_of_the_clusters_own_are_found_before_anything_is_made(kube, bed, tmp_path):
    bed.kubectl("label", "workloadpriorityclass", "high", "tuneyard/platform-")
    second = plan_of(tmp_path, platform(name="second", namespace="other"))
    found = {finding.subject: finding for finding in check_names(second, kube)}
    assert found["names"].text.endswith(": WorkloadPriorityClass/high")
    assert "WorkloadPriorityClass/low" in found["platform demo"].text
    assert not any("elete" in finding.fix for finding in found.values())


def test_forced_change_ends_only_the_jobs_that_lose_their_pool(kube, bed, tmp_path, monkeypatch):
    monkeypatch.setenv(disruption.FORCE, "1")
    bed.kubectl("patch", "localqueue", "a", "-n", "ray", "--type=merge", "-p", '{"spec": {"stopPolicy": "Hold"}}')
    plan = plan_of(tmp_path, platform(pools=[A100 | {"name": "big"}]))
    assert gate_refusals(kube, plan, STATE) == []
    assert len(bed.get("jobs", "-n", "ray")["items"]) == 2
    GateProvider().update("gate", {}, {"access": kube.access.to_json(), "file": str(plan.file)})
    assert [job["metadata"]["name"] for job in bed.get("jobs", "-n", "ray")["items"]] == ["waiting"]
