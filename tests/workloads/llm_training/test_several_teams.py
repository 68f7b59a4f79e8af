"""The commands of someone who is in two teams."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from workloads import client
from workloads.client import Client
from workloads.config import record
from workloads.config.record import Record
from workloads.llm_training import app, cli


def of_team(name):
    place = {"namespace": f"ray-{name}", "shared_namespace": "ray", "store": f"s3://{name}/"}
    return Record(name="lab", context="lab", queues=[name], **place)


@pytest.fixture(autouse=True)
def both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both = of_team("search").model_copy(update={"others": [of_team("vision")]})
    record.save(both, Path(record.FOLDER), kubeconfig=None)
    return both


def test_connect_says_that_a_team_is_yet_to_be_chosen(both, monkeypatch, capsys):
    monkeypatch.setattr(client, "connect", lambda *place, queue: both)
    assert cli.main(["connect"]) == 0
    assert "connect --queue NAME" in " ".join(capsys.readouterr().err.split())


def test_list_looks_in_the_namespace_of_the_queue_that_it_is_given(monkeypatch):
    asked = set()
    for method in ("statuses", "queues", "latest", "endpoints"):
        monkeypatch.setattr(Client, method, lambda own, **_: asked.add(own.job.namespace) or [])
    assert cli.main(["list", "--queue", "vision"]) == 0 and asked == {"ray-vision"}


def test_the_wait_command_that_is_printed_leads_to_the_jobs_team(capsys):
    flags = cli.app.parse_args(["submit", "--queue", "vision"])[1].arguments["flags"]
    app.follow_or_detach(SimpleNamespace(name="job"), app.client_of(flags), flags, detach=True, as_json=False)
    assert "wait job --namespace=ray-vision" in capsys.readouterr().out
    assert Client({"namespace": "ray-vision"}).job.store == "s3://vision/"
