import json

import pytest

from tests.servers import free_port
from workloads.cluster.api import Api
from workloads.errors import InputError, UnavailableError


@pytest.fixture
def kubeconfig(tmp_path):
    """Of a cluster that is down."""
    config = {
        "clusters": [{"name": "down", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}],
        "users": [{"name": "me", "user": {"token": "s3cret"}}],
        "contexts": [{"name": "research", "context": {"cluster": "down", "user": "me"}}],
        "current-context": "research",
    }
    (path := tmp_path / "config").write_text(json.dumps(config))
    return path


def test_a_cluster_that_is_down_is_named_with_its_address(kubeconfig):
    api = Api("ray", kubeconfig=kubeconfig)
    api.patience = 0
    with pytest.raises(UnavailableError, match=r"context research at https://127\.0\.0\.1:.*refused"):
        api.get("RayJob", "job")


def test_a_mistyped_context_gets_a_suggestion(kubeconfig):
    with pytest.raises(InputError, match='no context "reserch"; did you mean "research"'):
        Api("ray", "reserch", kubeconfig).get("RayJob", "job")


@pytest.mark.parametrize("content", ["", "token: s3cret: [", "- s3cret", "s3cret", "kind: Config", "contexts: []"])
def test_a_broken_kubeconfig_is_named_and_never_quoted(kubeconfig, content):
    kubeconfig.write_text(content)
    with pytest.raises(InputError, match="kubeconfig") as raised:
        Api("ray", kubeconfig=kubeconfig).get("RayJob", "job")
    assert str(kubeconfig) in str(raised.value)
    assert "s3cret" not in str(raised.value)


def test_a_missing_sign_in_program_is_named(kubeconfig):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "absent-login"}
    kubeconfig.write_text(kubeconfig.read_text().replace('"token": "s3cret"', f'"exec": {json.dumps(plugin)}'))
    with pytest.raises(InputError, match="signs in with absent-login, which is missing or failed"):
        Api("ray", kubeconfig=kubeconfig).get("RayJob", "job")
