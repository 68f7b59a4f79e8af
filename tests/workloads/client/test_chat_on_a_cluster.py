"""Which endpoint `chat` talks to."""

from types import SimpleNamespace

import pytest

from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.results import ResultFolder
from workloads.client import endpoints
from workloads.errors import InputError
from workloads.storage.store import open_store


@pytest.fixture
def find(tmp_path, monkeypatch):
    """@bot points at v2. Gives the endpoint and the model that a reference leads to, among those `running`."""
    store = open_store(str(tmp_path))
    Alias(store, "bot").offer(ResultFolder(store, "v2"), "ann", lambda present: Verdict(True, ""))

    def among(reference, result, **running):
        live = [SimpleNamespace(name=name, settings=SimpleNamespace(results=each)) for name, each in running.items()]
        monkeypatch.setattr(endpoints, "_readable", lambda destination: live)
        endpoint, model = endpoints.find(SimpleNamespace(store=store), reference, result)
        return endpoint.name, model

    return among


def test_an_alias_is_asked_for_by_its_own_name_or_else_by_that_of_its_result(find):
    assert find("@bot", "v2", pinned=["v2"], own=["@bot"], theirs=["@bot"]) == ("own", "@bot")
    assert find("@bot", "v2", old=["v1"], pinned=["v2"]) == ("pinned", "v2")


def test_a_result_that_answers_under_an_alias_needs_no_second_endpoint(find):
    with pytest.raises(InputError, match=r"the endpoint support follows @bot, .* Run: chat @bot"):
        find("v2", "v2", support=["@bot"])
    with pytest.raises(InputError, match="no endpoint serves v1"):
        find("v1", "v1", support=["@bot"])
