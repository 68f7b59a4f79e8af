"""A K3s platform whose team gains members and then loses one, through the real Pulumi, with the real store."""

import json
import os
import re
import sys
from types import SimpleNamespace

import pytest

from infra.kube import Access
from infra.plan import seaweed
from infra.store import reach_store
from tests.bed.fixtures import CACHE, IMAGE
from tests.infra.inside_a_job import rights_to
from tests.infra.k3s.lab import open_lab, platform, write
from tests.infra.k3s.store_image import store_image
from tests.infra.platforms import ROOT
from tests.infra.project import Project, programs
from tests.infra.test_earlier_runs import train
from workloads.launchers.kubernetes.api import Api
from workloads.launchers.kubernetes.launcher import ClusterLauncher

pytestmark = [pytest.mark.operators("kueue", "kuberay"), pytest.mark.usefixtures("earlier_steps"), pytest.mark.proof]

ANN, AMY, BO = "ann@example.com", "amy@example.com", "bo@example.com"
SEARCH = f"s3://{seaweed.team_bucket('search')}/"


@pytest.fixture(scope="module")
def life(bed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    for chart in ("kuberay-operator", "kueue"):  # all but empty, since the bed runs the real controllers itself
        write(folder / f"charts/{chart}/templates/a.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}")
        write(folder / f"charts/{chart}/Chart.yaml", f"apiVersion: v2\nname: {chart}\nversion: 1.0.0\n")
    write(folder / "rows.jsonl", '{"prompt": "Two and two?", "completion": "Four."}\n')
    keys = {
        "cluster": {"store_image": store_image(bed)},
        "charts": str(folder / "charts"),
        "addons": {"gpu_operator": "none", "kueue": {"namespace": "queues"}, "kuberay": {"namespace": "operators"}},
        "datasets": {"data": str(folder / "rows.jsonl")},
        "defaults": {"image": IMAGE, "install": False},
    }
    programs()  # nothing can be downloaded from the lab's network
    with open_lab(bed.name, folder, bed) as lab:
        (server, agent), project = lab.hosts_of_the_bed(), Project(folder)

        def up(users, **search):
            teams = {"search": {"gpus": 1, **search}, "vision": {"gpus": 1}}
            project.write(platform(server, agent, users=users, teams=teams, **keys))
            return project.infra("up", "--yes")

        up([ANN, AMY, BO])
        yield SimpleNamespace(up=up, project=project, people={name: Person(project, name) for name in (ANN, AMY, BO)})


class Person:
    """Someone with a folder of their own, and a login that was made as docs/k3s.md says."""

    def __init__(self, project, name):
        recipe = re.search(r"## Logins.*?```sh\n(.*?)```", (ROOT / "docs/k3s.md").read_text(), re.DOTALL)[1]
        (home := project.folder.parent / name).mkdir()
        tools = {"PATH": f"{CACHE / 'bin'}{os.pathsep}{os.environ['PATH']}", "KUBECACHEDIR": str(home / "cache")}
        project.run("sh", "-ec", recipe.replace(ANN, name), environ=tools)
        self._kubeconfig = project.folder / f"{name}.kubeconfig"
        self._laptop = Project(home, {"KUBECONFIG": str(self._kubeconfig)})

    def run(self, *arguments, **options):
        return self._laptop.run(sys.executable, "-m", "workloads.llm_training", *arguments, **options)

    def keys(self, namespace):
        return dict(ClusterLauncher(Api(namespace, kubeconfig=self._kubeconfig), None, seaweed.NAME).store_access())


def store_of(life, url):
    return reach_store(url, "ray", Access((life.project.folder / ".tuneyard/kubeconfig").read_text(), None), 400)


@pytest.mark.step
def test_team_that_gains_members_finds_its_results_and_nobody_else_does(life):
    ann, bo, shared = life.people[ANN], life.people[BO], store_of(life, seaweed.URL)
    train(shared, "ours", "search", aliases=["bot"])
    train(shared, "theirs", "vision", aliases=["their-bot"])
    ann.run("connect")
    assert "their-bot" in ann.run("aliases")
    shared_keys = ann.keys("ray")

    assert "earlier runs of search were copied" in life.up([BO], members=[ANN, AMY])
    assert "run `connect` again" in ann.run("aliases", status=None)
    assert rights_to(seaweed.URL, "lora/theirs/weights", shared_keys) == []
    assert "ray-search" in ann.run("connect")
    found = ann.run("aliases")
    assert "bot" in found and "ours" in found and "their" not in found
    assert re.findall(r"\b(?:ours|theirs)\b", ann.run("list")) == ["ours"]
    assert rights_to(SEARCH, "lora/ours/weights", ann.keys("ray-search")) == ["list", "read", "write"]
    assert rights_to(SEARCH, "lora/ours/weights", bo.keys("ray")) == []
    assert [row["team"] for row in json.loads(ann.run("usage", "--json"))["rows"]] == ["search"]


def test_second_up_changes_nothing(life):
    life.project.pulumi("up", "--yes", "--skip-preview", "--expect-no-changes")


@pytest.mark.step
def test_removed_member_loses_their_rights_and_their_keys(life):
    ann, amy = life.people[ANN], life.people[AMY]
    saved = amy.keys("ray-search")
    assert rights_to(SEARCH, "lora/ours/weights", saved) == ["list", "read", "write"]

    life.up([BO], members=[ANN])
    # The tunnel is ann's, so that it is the store which refuses.
    tunnel = {name: value for name, value in ann.keys("ray-search").items() if "ENDPOINT" in name}
    assert rights_to(SEARCH, "lora/ours/weights", saved | tunnel) == []
    assert "members" in amy.run("connect", status=None)
    assert "bot" in ann.run("aliases")


def test_teardown_names_the_teams_results_before_it_deletes_them(life):
    assert f"{SEARCH}lora/ours" in life.project.infra("teardown", "--yes", "--delete-data")
