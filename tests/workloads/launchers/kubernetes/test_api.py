import base64
import json
import os

import pytest

from tests.proxy import serving
from tests.servers import free_port
from workloads.client.destination import Destination
from workloads.config.placement import Placement
from workloads.errors import InputError, UnavailableError
from workloads.launchers.kubernetes.api import Api, RefusedError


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
    api.retry_timeout = 0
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


def config_of(name, server, **user):
    return json.dumps(
        {
            "clusters": [{"name": name, "cluster": {"server": server}}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
    )


def only_for(token):
    return lambda method, path, headers, body: (
        200 if headers["Authorization"] == f"Bearer {token}" else 401,
        {},
        b"{}",
    )


def test_of_several_kubeconfigs_the_first_chooses_the_context_as_for_kubectl(tmp_path):
    for name in ("first", "last"):
        (tmp_path / name).write_text(config_of(name, "https://127.0.0.1:1", token="t"))
    (tmp_path / "empty").touch()
    files = os.pathsep.join(str(tmp_path / name) for name in ("empty", "first", "last"))
    assert Api("ray", environ={"KUBECONFIG": files}).context == "first"


def test_a_token_file_that_is_rotated_during_a_wait_is_read_again(tmp_path):
    (token := tmp_path / "token").write_text("old\n")
    with serving(only_for("new")) as server:
        (tmp_path / "config").write_text(config_of("ours", server, tokenFile=str(token)))
        api = Api("ray", kubeconfig=tmp_path / "config")
        with pytest.raises(InputError, match="does not accept the login of context ours"):
            api.get("Pod", "a")
        token.write_text("new\n")
        assert api.get("Pod", "a") == {}


def test_signing_in_again_never_leads_to_another_cluster(tmp_path):
    with serving(only_for("new")) as ours, serving(only_for("new")) as another:
        (tmp_path / "config").write_text(config_of("ours", ours, token="old"))
        api = Api("ray", kubeconfig=tmp_path / "config")
        assert api.context == "ours"
        (tmp_path / "config").write_text(config_of("ours", another, token="new"))
        with pytest.raises(InputError, match="does not accept the login"):
            api.get("Pod", "a")


def test_the_log_beside_a_sidecar_is_the_jobs():
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "istio-proxy"}, {"name": "node"}]}}
    with serving(lambda _, path, *__: (200 if "container=node" in path else 400, {}, b"step 1\n")) as server:
        assert Api("ray", kubeconfig=json.loads(config_of("ours", server, token="t"))).log(pod) == "step 1\n"


@pytest.mark.parametrize("holder", ["mine", "theirs"])
def test_a_create_whose_answer_was_lost_counts_only_if_the_object_is_its_own(holder):
    def configmap(submission):
        return {"kind": "ConfigMap", "metadata": {"name": "code", "labels": {"submission": submission}}}

    answers = iter([None, (409, {}, b"{}"), (200, {}, json.dumps(configmap(holder)).encode())])
    with serving(lambda *_: next(answers)) as server:
        api = Api("ray", kubeconfig=json.loads(config_of("ours", server, token="t")))
        if holder == "mine":
            assert api.create(configmap("mine")) == configmap("mine")
        else:
            with pytest.raises(RefusedError):
                api.create(configmap("mine"))


def test_clusters_of_one_name_are_told_apart_and_one_cluster_at_two_addresses_is_not(tmp_path):
    def cluster(server, authority):
        config = json.loads(config_of("default", server, token="t"))
        config["clusters"][0]["cluster"]["certificate-authority-data"] = base64.b64encode(authority).decode()
        (tmp_path / "config").write_text(json.dumps(config))
        placement = Placement(target="rayjob", store="s3://shared/")
        return Destination(placement, tmp_path, None, {"KUBECONFIG": str(tmp_path / "config")}).cluster

    ours = cluster("https://127.0.0.1:1", b"ours")
    assert ours == cluster("https://localhost:2", b"ours\n") != cluster("https://127.0.0.1:1", b"theirs")
