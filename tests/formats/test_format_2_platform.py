"""What a platform of release 0.2 keeps in its files, its state and its cluster.

2/pulumi.json has, for each platform file, the resources that are new or changed since 1/pulumi/. The real program
declared them and the real providers gave their outputs, with stand-ins for Azure, the cluster and the stores.
Terraform's state holds the same outline as a guard does.

The other fixtures are opened beside their code: controller.json, usage/, cost/, store-keys.json, earlier-runs.json
and endpoint-*.json.
"""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import dill
import pytest

from infra import stack, store_keys
from infra.ownership import refuse_other_state
from infra.plan import load_plan
from infra.program import deployment
from infra.program.providers import GuardProvider, refusals
from queues.budgets import BudgetNotice
from tests.formats.test_format_2 import part_of
from tests.formats.test_platform_state import _under_mocks
from tests.workloads.launchers.kubernetes.test_jobs import cluster
from workloads.config import record
from workloads.errors import InputError, Reason

STORED = Path(__file__).with_name("2")
STATES = json.loads((STORED / "pulumi.json").read_text())
OBJECTS = json.loads((STORED / "cluster.json").read_text())


def outputs_of(platform, kind):
    return next(each["outputs"] for each in STATES[platform] if each["type"].endswith(f":{kind}"))


@pytest.mark.parametrize("platform", STATES)
def test_next_up_of_a_stored_platform_removes_replaces_and_refuses_nothing(platform):
    plan = load_plan(STORED / f"{platform}.yaml")
    now = {(asked.request.type, asked.name): asked.inputs for asked in _under_mocks(plan)}
    for old in STATES[platform]:
        olds, provider = old["outputs"], dill.loads(base64.b64decode(old["outputs"]["__provider"]))
        news = olds | now[old["type"], old["name"]]
        assert not provider.diff(old["id"], olds, news).replaces, old["name"]
        if isinstance(provider, GuardProvider):
            assert not refusals(olds["guards"], json.loads(olds["fixed"]), json.loads(news["fixed"]))


@pytest.mark.parametrize("platform", STATES)
def test_teardown_reads_the_teams_and_knows_the_platform_for_its_own(platform, monkeypatch):
    monkeypatch.setattr(deployment, "_select", lambda name: name)
    monkeypatch.setattr(stack, "resources", lambda name: [each | {"inputs": each["outputs"]} for each in STATES[name]])
    found = deployment.find_deployment(False, platform)
    outline, stored = found.outline, json.loads(outputs_of(platform, "Guard")["outline"])
    assert part_of(json.loads(outline.to_json()), stored) == stored
    assert "ray-search" in outline.other_namespaces and len(outline.team_stores) == 1

    kube = SimpleNamespace(get=lambda _: json.loads(outputs_of(platform, "StateMark")["spec"]))
    refuse_other_state(kube, outline.name, outline.namespace, found.state)
    with pytest.raises(InputError, match="ann on laptop"):
        refuse_other_state(kube, outline.name, outline.namespace, None)


def test_the_keys_that_a_state_wants_open_whole():
    stored = json.loads(outputs_of("k3s", "Keys")["spec"])["wanted"]
    assert part_of(store_keys.Wanted(**stored).model_dump(mode="json"), stored) == stored


def test_the_record_opens_whole_from_a_users_folder_and_from_the_cluster():
    stored, read = json.loads((STORED / "connected/platform.json").read_text()), record.load(STORED / "connected")
    assert part_of(read.model_dump(mode="json"), stored) == stored
    team = read.select(queue="search")
    assert (team.namespace, team.teams["search"].budget) == ("ray-search", 2000)
    assert record.Record.from_configmap(OBJECTS["configmaps"][1]) == team.model_copy(update={"context": None})


def test_a_job_an_ended_jobs_note_and_a_budgets_notice_open():
    with cluster(**OBJECTS) as (launcher, _):
        live, ended, log = launcher.status("waiting"), launcher.status("gone"), [*launcher.logs("gone", follow=False)]
    assert (live.submission, live.owner, live.queue, live.gpus) == ("0123456789abcdef", "ann@example.com", "search", 1)
    assert (ended.reason, ended.ended_by, ended.admission.seconds) == (Reason.CANCELLED, "bo@example.com", 3000)
    assert log == ["step 1 of 2", "stopped"]
    notice = BudgetNotice.on(OBJECTS["localqueues"][0])
    assert notice.key == "search/2026-03/2000.00/spent"
