"""One platform's life on the bed, by the README's commands and the real Pulumi and Helm."""

import json
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from infra import helm
from infra.doctor import before_creating
from infra.kube import Access, Kube, reference
from infra.plan import Chart
from infra.plan.parts import OWNER_LABEL
from infra.plan.stores import USAGE_FOLDER
from infra.program.providers import ObjectProvider
from infra.teardown import KUEUE, Deployment, Options, Outline, teardown
from tests import readme, servers
from tests.bed.fixtures import IMAGE
from tests.commands import until
from tests.infra.platforms import EIGHT_GPUS, existing, plan_of
from tests.infra.project import CHARTS, GPU_TAINT, Project, bed_platform, programs
from tests.infra.web import served
from tests.workloads.data.rows import numbered, save
from workloads.config import record
from workloads.errors import InputError, TuneyardError
from workloads.storage.store import open_store

pytestmark = [pytest.mark.operators("kueue", "kuberay"), pytest.mark.usefixtures("earlier_steps")]

KINDS = "namespaces,clusterqueues,resourceflavors,workloadpriorityclasses,clusterroles,clusterrolebindings"


@pytest.fixture(scope="module")
def life(bed, shared, tiny_model, tmp_path_factory):
    document = bed_platform(
        bed,
        "lifecycle",
        teams={"team-a": {"gpus": 4}, "team-b": {"gpus": 4}},
        users=["alice"],
        datasets={"data": f"viggo@{shared / 'data/viggo'}"},
    )
    on_the_bed = {"model": str(bed.share(tiny_model)), "install": False, "device": "cpu", "cpu": 1, "workers": 0}
    short = {"max_samples": 16, "max_eval_samples": 8, "batch_size": 8, "epochs": 2, "examples": 0}
    document["defaults"] |= on_the_bed | short | {"queue": "team-a", "learning_rate": 0.01}
    project = Project.on(bed, tmp_path_factory.mktemp("lifecycle"))
    project.write(document)
    store = open_store(document["store"], {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite_outside})
    before = bed.kubectl("get", KINDS, "-o", "name")
    first = project.run(*readme.typed(readme.UP), environ={"PULUMI_SKIP_CONFIRMATIONS": "true"})
    return SimpleNamespace(project=project, document=document, store=store, before=before, first=first)


def gpu_quota(bed, queue):
    flavors = bed.get("clusterqueue", queue)["spec"]["resourceGroups"][0]["flavors"]
    return next(flavor for flavor in flavors if flavor["name"] == "a100")["resources"][-1]["nominalQuota"]


def updated(printed):
    return set(re.findall(r"tuneyard:\w+ (\S+) updated", printed))


def test_first_up_makes_a_state_and_builds_the_platform(life, bed):
    assert "export PULUMI_BACKEND_URL=" in life.first
    assert (life.project.home / "passphrase").stat().st_mode & 0o077 == 0
    assert gpu_quota(bed, "team-a-cq") == "4"
    assert set(life.store.list("data")) == {"train.jsonl", "val.jsonl", "test.jsonl", "dataset_info.json"}
    values = json.loads(bed.get("-n", "gpu-operator", "configmap", "values")["data"]["values"])
    assert "nvidia.com/gpu" in {toleration["key"] for toleration in values["daemonsets"]["tolerations"]}
    assert bed.kubectl("auth", "can-i", "create", "rayjobs", "-n", "ray", "--as", "alice").strip() == "yes"


def test_no_secret_is_in_the_state_or_the_output(life):
    files = [path for path in life.project.home.rglob("*") if path.is_file()]
    assert any("team-a-cq" in path.read_text() for path in files)
    for text in [life.first, *(path.read_text() for path in files)]:
        assert servers.AZURITE_KEY not in text


def test_second_up_changes_nothing(life):
    life.project.pulumi("up", "--yes", "--skip-preview", "--expect-no-changes")


@pytest.mark.step
def test_quota_change_updates_only_the_queues(life, bed):
    life.project.write(life.document | {"teams": {"team-a": {"gpus": 6}, "team-b": {"gpus": 2}}})
    printed = life.project.pulumi("up", "--yes", "--skip-preview")
    assert updated(printed) == {"gate", "ClusterQueue/team-a-cq", "ClusterQueue/team-b-cq"}
    assert (gpu_quota(bed, "team-a-cq"), gpu_quota(bed, "team-b-cq")) == ("6", "2")


def test_drift_is_seen_by_doctor_and_refresh_and_repaired_by_up(life, bed):
    quota = [{"op": "replace", "path": "/spec/resourceGroups/0/flavors/1/resources/2/nominalQuota", "value": "1"}]
    bed.kubectl("patch", "clusterqueue", "team-a-cq", "--type=json", "-p", json.dumps(quota))
    bed.kubectl("-n", "ray", "delete", "localqueue", "team-b")
    bed.kubectl("-n", "gpu-operator", "scale", "deployment", "gpu-operator", "--replicas=0")
    life.store.delete("data/val.jsonl")
    until(lambda: not bed.get("-n", "gpu-operator", "deployment", "gpu-operator")["status"].get("availableReplicas"))

    ill = life.project.infra("doctor", status=1)
    assert "FAIL  gpu-operator: is not running" in ill
    assert "missing: LocalQueue/ray/team-b. Run: tuneyard up" in ill
    drifted = {"ClusterQueue/team-a-cq", "LocalQueue/ray/team-b", "gpu-operator", "data"}
    assert updated(life.project.pulumi("refresh", "--yes", "--skip-preview")) == drifted
    assert updated(life.project.pulumi("up", "--yes", "--skip-preview")) >= drifted

    assert gpu_quota(bed, "team-a-cq") == "6"
    assert "val.jsonl" in life.store.list("data")
    well = life.project.infra("doctor", "--json")
    findings = json.loads(well[well.index("{") :])["findings"]
    assert {"subject": "queue team-b-cq", "text": "admits jobs", "fix": None} in findings


def test_change_that_would_move_the_platform_is_refused_in_the_preview(life, bed):
    life.project.write(life.document | {"namespace": "other"})
    printed = life.project.pulumi("up", "--yes", status=None)
    life.project.write(life.document)
    assert 'namespace was "ray, made by the platform"' in printed
    assert "tuneyard teardown" in printed
    assert "namespace/other" not in bed.kubectl("get", "namespaces", "-o", "name")


def test_second_administrator_without_the_state_is_refused_and_told_whose_it_is(life, bed, tmp_path):
    second = Project.on(bed, tmp_path)
    second.write(life.document | {"users": ["removed-since"]})
    printed = second.infra("up", "--yes", status=1)
    assert re.search(r"belongs to the state that \S+ on \S+ made", printed)
    assert "removed-since" not in bed.kubectl("get", "rolebindings", "-n", "ray", "-o", "json")


@pytest.mark.step
def test_bare_submit_goes_to_the_platform(life):
    printed = life.project.run(*readme.typed(readme.ACTIVATE, readme.SUBMIT))
    assert life.store.read("lora/latest.txt").decode() in printed


def test_predict_is_a_queued_job_that_answers_with_the_latest_adapter(life, bed):
    save(life.project.folder / "new.jsonl", numbered(3))
    printed = life.project.run(*readme.typed(readme.ACTIVATE, readme.PREDICT))
    name = re.search(r"(predict-\d+) succeeded", printed)[1]
    assert bed.get("rayjob", "-n", "ray", name)["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
    answers = life.store.read(f"predictions/{name}.jsonl").splitlines()
    assert [json.loads(line)["input"] for line in answers] == numbered(3)


@pytest.mark.step
def test_teardown_names_an_admitted_job_and_stops(life, bed):
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    pod["containers"] = [{"name": "idle", "image": IMAGE, "command": ["sleep", "infinity"]}]
    pod["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    metadata = {"name": "all-night", "namespace": "ray", "labels": {"kueue.x-k8s.io/queue-name": "team-b"}}
    bed.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": pod}}})
    until(lambda: bed.get("clusterqueue", "team-b-cq")["status"].get("admittedWorkloads"))

    printed = life.project.run(*readme.typed(readme.ACTIVATE, readme.TEARDOWN), stdin="yes\n", status=1)
    assert "still running or queued: all-night. Nothing was removed" in printed
    assert re.search(r"What stays:\n  azure://lifecycle@", printed)


def test_team_that_has_a_job_is_not_removed(life, bed, access):
    life.project.write(life.document | {"teams": {"team-a": {"gpus": 4}, "renamed": {"gpus": 4}}})
    printed = life.project.pulumi("up", "--yes", status=None)
    life.project.write(life.document)
    assert "all-night in team-b would lose its queue" in printed
    assert "renamed" not in bed.kubectl("get", "clusterqueues", "-o", "name")

    queue = bed.get("-n", "ray", "localqueue", "team-b")
    with pytest.raises(InputError, match="all-night in team-b"):
        ObjectProvider().remove(queue, {"access": access.to_json()})


@pytest.mark.step
def test_teammate_is_told_that_their_record_is_out_of_date(life, bed, tmp_path):
    saved = record.load(life.project.folder / record.FOLDER)

    def dry_run(copy):
        record.save(copy, tmp_path / record.FOLDER)
        return bed.cli("submit", "--dry-run", cwd=tmp_path, env={"KUBECONFIG": str(bed.kubeconfig)}).stderr

    assert "connect" not in dry_run(saved)
    said = dry_run(saved.model_copy(update={"defaults": {"image": IMAGE}}))
    assert "has changed. To use its new settings, run `connect` again" in said
    assert "choose a queue, with --queue or QUEUE_NAME: namespace ray has team-a, team-b" in said
    life.record = saved


@pytest.mark.step
def test_forced_teardown_leaves_the_cluster_clean_and_the_adapter_whole(life, bed):
    printed = life.project.run("./teardown.sh", "--force", stdin="yes\n")
    removed = re.findall(r"tuneyard:\w+ (\S+) deleted", printed)
    order = ["LocalQueue/ray/team-b", "ClusterQueue/team-b-cq", "ResourceFlavor/a100", "Namespace/ray", "gpu-operator"]
    assert sorted(order, key=removed.index) == order
    assert bed.kubectl("get", KINDS, "-o", "name") == life.before
    assert not (life.project.folder / ".tuneyard/platform.json").exists()
    life.project.run(sys.executable, "-m", "workloads.llm_training", "verify", "--store", life.document["store"])
    assert "nothing to remove" in life.project.infra("teardown")


def test_teammate_is_told_that_the_platform_is_gone(life, bed, tmp_path):
    record.save(life.record, tmp_path / record.FOLDER)
    # With keys of their own, so that no sign-in is tried.
    environ = {"KUBECONFIG": str(bed.kubeconfig), "AZURE_STORAGE_CONNECTION_STRING": bed.azurite}
    assert "has been removed, or you are no longer among" in bed.cli("list", cwd=tmp_path, env=environ).stderr


def test_up_with_nobody_to_ask_says_so(life):
    assert "nobody to ask, so nothing was changed. Pass --yes" in life.project.infra("up", status=2)


@pytest.mark.step
def test_up_works_again(life, bed):
    life.project.write(life.document)
    life.project.pulumi("up", "--yes", "--skip-preview")
    assert gpu_quota(bed, "team-a-cq") == "4"
    assert life.store.read("lora/latest.txt")


def test_destroy_after_the_cluster_is_gone_gives_the_way_out_and_leaves_the_store(life, bed):
    gone = life.project.folder / "gone.kubeconfig"
    gone.write_text(bed.kubeconfig.read_text().replace(f":{bed.api.port}", ":1"))
    life.project.environ["KUBECONFIG"] = str(gone)
    # The cluster only seems gone, so its controller goes on recording usage.
    files = {name: size for name, size in life.store.list().items() if not name.startswith(USAGE_FOLDER)}

    printed = life.project.pulumi("destroy", "--yes", "--skip-preview", status=None)
    assert "tuneyard teardown --cluster-gone" in printed
    assert "Traceback" not in printed
    life.project.infra("teardown", "--cluster-gone", "--yes")
    assert life.project.resources() == []
    assert files
    assert life.store.list().items() >= files.items()


# What follows uses the same cluster without Pulumi, since starting another takes longer than these tests do.


@pytest.fixture
def access(bed, monkeypatch, tmp_path):
    monkeypatch.setenv("HELM_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", programs(), prepend=os.pathsep)
    return Access(bed.kubeconfig.read_text(), None)


def flavor(name):
    metadata = {"name": name, "labels": {OWNER_LABEL: "demo", "name": name}}
    return {"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": metadata}


def props(spec, access):
    return {"spec": json.dumps(spec), "access": access.to_json()}


def test_creating_a_queue_waits_for_a_webhook_that_comes_up_late(bed, access):
    rule = {"apiGroups": ["kueue.x-k8s.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["*"]}
    hook = {"name": "late.example.com", "clientConfig": {"url": "https://127.0.0.1:1/"}, "rules": [rule]}
    hook |= {
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "objectSelector": {"matchLabels": {"name": "late"}},
    }
    kind = "ValidatingWebhookConfiguration"
    bed.apply(
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "late"},
            "webhooks": [hook],
        }
    )

    def refused():
        try:
            bed.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(flavor("late")))
        except AssertionError as error:
            return "failed calling webhook" in str(error)

    until(refused)
    threading.Timer(2, bed.kubectl, ["delete", kind, "late"]).start()
    assert Kube(access).apply(flavor("late"))["metadata"]["uid"]


def test_object_that_someone_else_made_is_neither_taken_over_nor_removed(bed, access):
    bed.apply(flavor("theirs") | {"metadata": {"name": "theirs"}})
    with pytest.raises(InputError, match="ResourceFlavor/theirs exists and is not this platform's"):
        ObjectProvider().apply(flavor("theirs"), props({}, access), first=True)
    ObjectProvider().delete("", props(flavor("theirs"), access))
    assert bed.get("resourceflavor", "theirs")


def test_key_that_leaves_store_env_leaves_the_secret(bed, access):
    secret = reference("v1", "Secret", "keys", "kube-public")
    Kube(access).apply(secret | {"stringData": {"KEY": "a", "TOKEN": "b"}})
    assert Kube(access).apply(secret | {"stringData": {"KEY": "a"}})["data"] == {"KEY": "YQ=="}


def test_namespace_with_a_volume_claim_outlives_the_platform(bed, access):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "work", "labels": {OWNER_LABEL: "demo"}}}
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "notebooks", "namespace": "work"},
    }
    bed.apply(
        namespace, claim | {"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}
    )
    ObjectProvider().delete("", props(namespace, access))
    assert bed.get("namespace", "work")["status"]["phase"] == "Active"


def test_failed_install_from_a_repository_says_why_and_leaves_no_release(bed, access, tmp_path):
    subprocess.run(["helm", "package", CHARTS / "gpu-operator"], cwd=tmp_path, check=True, capture_output=True)
    subprocess.run(["helm", "repo", "index", "."], cwd=tmp_path, check=True)
    with served(tmp_path) as address, pytest.raises(TuneyardError, match=r"spec\.replicas"):
        helm.install(Chart("broken", "default", "gpu-operator", address, "0.1.0", {"replicas": -1}), access, first=True)
    assert bed.get("-n", "default", "secrets")["items"] == []


def test_cluster_that_differs_from_the_file_is_reported_whole_before_anything_is_made(
    life, bed, access, tmp_path, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(bed.kubeconfig))
    pools = [{"name": "a100", "shape": EIGHT_GPUS, "labels": {"pool": "a100"}}]
    document = existing(name="second", pools=pools, store="s3://bucket/", store_env=["AWS_SECRET_ACCESS_KEY"])
    plan = plan_of(tmp_path, document | {"addons": {"kueue": "installed", "kuberay": "installed"}})
    found = {finding.subject: finding.text for finding in before_creating(plan) if finding.fix}
    assert "WorkloadPriorityClass/high" in found.pop("platform demo")
    assert found == {
        "store_env": "AWS_SECRET_ACCESS_KEY is not set",
        "namespace ray": "exists, and is not the platform's",
        "gpu-operator": "already runs as Deployment/gpu-operator/gpu-operator",
        "pool a100": f"node2 has the taint {GPU_TAINT}, which the pool does not list",
    }


def test_teardown_does_not_take_kueue_from_under_other_peoples_queues(bed, access, tmp_path):
    bed.apply({"apiVersion": KUEUE, "kind": "ClusterQueue", "metadata": {"name": "theirs"}, "spec": {}})
    outline = Outline.of(plan_of(tmp_path, existing(name="second")))
    deployment = Deployment(outline=outline, running=True, access=access, destroy=None, destroy_storage=None)
    with pytest.raises(InputError, match=r"would also remove .*ClusterQueue/theirs"):
        teardown(deployment, Options(force=True), print, lambda: True)
