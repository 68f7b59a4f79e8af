import base64
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.bed.platform import POOLS
from tests.workloads.launchers.kubernetes.endpoint.drafts import KEY, SPEC, container_of, draft, pod_of
from workloads.client import requirements
from workloads.errors import InputError, Reason
from workloads.launchers.kubernetes.endpoint.names import DRAIN_SECONDS, ENDPOINT_LABEL
from workloads.launchers.kubernetes.endpoint.summary import Summary, one_way
from workloads.launchers.kubernetes.lifecycle import REMOVAL_SECONDS
from workloads.launchers.kubernetes.parts import PRIORITY_LABEL, TIME_LIMIT_LABEL
from workloads.launchers.kubernetes.pods import JOB_LABEL, QUEUE_LABEL
from workloads.serving import vllm
from workloads.serving.cluster_report import Report
from workloads.serving.settings import KEY_VARIABLE

STORED = Path(__file__).parents[4] / "formats/2"
TOKEN = "the-token-of-the-hub"


@pytest.fixture(scope="module")
def made():
    return draft(env={"HF_TOKEN": TOKEN, "VLLM_NO_USAGE_STATS": "0"}, priority="high", max_hours=2)


@pytest.fixture(scope="module")
def code(made):
    return zipfile.ZipFile(io.BytesIO(base64.b64decode(made.objects[-1]["binaryData"]["job.zip"])))


def of_kind(made, kind):
    (found,) = [each for each in made.objects if each["kind"] == kind]
    return found


def secrets_of(workload):
    return [source["secretRef"]["name"] for source in container_of(workload)["envFrom"]]


def test_no_secret_is_in_a_manifest_an_argument_or_the_code(made, code):
    values = [value for secret in made.endpoint.secrets.values() for value in secret.values()]
    assert {KEY, TOKEN} < set(values)
    text = json.dumps([*made.objects, made.engine]).encode() + b"".join(map(code.read, code.namelist()))
    assert [value for value in values if value.encode() in text] == []
    assert KEY not in repr(made)


def test_the_engine_gets_neither_the_callers_key_nor_the_stores(made):
    (own,) = secrets_of(made.engine)
    assert made.endpoint.secrets[own].keys() == {vllm.KEY_VARIABLE, "HF_TOKEN"}
    assert not pod_of(made.engine)["automountServiceAccountToken"]
    assert all("emptyDir" in volume for volume in pod_of(made.engine)["volumes"])
    assert "azure.workload.identity/use" not in made.engine["spec"]["template"]["metadata"]["labels"]
    assert secrets_of(made.objects[0]) == ["store", *made.endpoint.secrets]
    assert made.endpoint.secrets[made.endpoint.gateway_secret] == {KEY_VARIABLE: KEY}


def test_the_engine_is_the_pinned_vllm_with_the_results_revision_and_no_telemetry(made):
    engine = container_of(made.engine)
    assert engine["image"] == f"vllm/vllm-openai:v{vllm.VERSION}"
    command = engine["args"][engine["args"].index("vllm") :]
    assert command[:3] == ["vllm", "serve", "owner/base"] and command[command.index("--revision") + 1] == "c0ffee"
    assert command[command.index("--middleware") + 1].endswith(".RequireKey")
    assert vllm.ENVIRON.items() <= {each["name"]: each["value"] for each in engine["env"]}.items()


def test_the_engine_waits_for_kueue_and_has_no_time_limit(made):
    labels = made.engine["metadata"]["labels"]
    assert (labels[QUEUE_LABEL], labels[PRIORITY_LABEL], made.engine["spec"]["suspend"]) == ("search", "high", True)
    assert TIME_LIMIT_LABEL not in labels
    assert container_of(made.engine)["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_without_kueue_the_engine_is_not_suspended():
    engine = draft(queue="none").engine
    assert QUEUE_LABEL not in engine["metadata"]["labels"] and not engine["spec"]["suspend"]


def test_the_gateway_has_no_gpu_and_no_address_outside_the_cluster(made):
    gateway, service = made.objects[0], of_kind(made, "Service")
    assert pod_of(gateway)["nodeSelector"] == POOLS[0].labels
    assert container_of(gateway)["resources"]["limits"].keys() == {"cpu", "memory"}
    assert service["spec"].keys() == {"selector", "ports"}
    assert service["spec"]["selector"].items() <= gateway["spec"]["template"]["metadata"]["labels"].items()
    assert not service["spec"]["selector"].items() <= made.engine["spec"]["template"]["metadata"]["labels"].items()


def test_only_the_endpoints_own_pods_may_reach_the_engine(made):
    own, policy = {"podSelector": {"matchLabels": {JOB_LABEL: "bot"}}}, of_kind(made, "NetworkPolicy")["spec"]
    assert policy == own | {"policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
    assert made.engine["spec"]["template"]["metadata"]["labels"][JOB_LABEL] == "bot"


def test_the_same_settings_are_no_change_and_another_key_keeps_the_engine():
    first, again, rekeyed = draft(), draft(), draft(key="ty-another-key-entirely")
    assert first.summary.digest == again.summary.digest != rekeyed.summary.digest
    assert first.engine == again.engine == rekeyed.engine


def test_engines_that_differ_have_different_names():
    sent = [SPEC.model_copy(update={"model": f"s3://results/models/{name}"}) for name in "ab"]
    engines = [draft().engine, draft(gpus=2).engine, *(draft(spec=spec).engine for spec in sent)]
    assert len({engine["metadata"]["name"] for engine in engines}) == 4


def test_the_gateway_starts_from_its_zip_with_only_its_own_requirements(code, tmp_path):
    code.extractall(tmp_path)
    others = {pin.partition("==")[0] for pin in set(requirements.pinned()) - set(requirements.of_a_gateway())}
    absent = [name.replace("-", "_") for name in others]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent!r}))\n"
    script += "from workloads.serving import cluster; print(cluster.__file__)"
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "code", capture_output=True, text=True)
    assert "torch" in absent and ran.stdout.startswith(str(tmp_path)), ran.stderr


def deployment_with(summary):
    return {"metadata": {"labels": {ENDPOINT_LABEL: "bot"}, "annotations": {ENDPOINT_LABEL: summary}}}


def test_the_stored_summary_and_report_open():
    summary = Summary.of(deployment_with((STORED / "endpoint-summary.json").read_text()))
    assert (summary.settings["results"], summary.queue) == (["@prod"], "search")
    assert summary.key_check == one_way(KEY, "0123456789abcdef")
    report = Report.parse((STORED / "endpoint-report.json").read_bytes(), "report")
    assert list(report.references()) == ["@prod", "sql-v2", "s3://results/lora/sql-v2"]


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"version":1', '"version":2', 1)])
def test_a_damaged_or_later_summary_is_refused(made, damage):
    with pytest.raises(InputError) as raised:
        Summary.of(deployment_with(damage(made.summary.model_dump_json())))
    assert raised.value.reason is Reason.UNREADABLE


def test_a_replaced_gateway_has_the_time_to_finish_its_requests_and_less_than_cancel_waits(made):
    assert DRAIN_SECONDS < pod_of(made.objects[0])["terminationGracePeriodSeconds"] < REMOVAL_SECONDS
