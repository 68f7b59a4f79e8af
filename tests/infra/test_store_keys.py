"""The built-in store's keys: what the real server lets each do, and when one is replaced."""

import base64
import contextlib
import threading
from pathlib import Path
from types import SimpleNamespace

import botocore.session
import pytest
from botocore.exceptions import ClientError

from infra import store_keys, team_stores
from infra.plan import seaweed, stores
from infra.store_keys import KEY_ID, SECRET_KEY, State, Wanted, apply_keys, is_current
from tests.infra.built_in import Cluster, Server, weed_release
from tests.infra.platforms import existing, k3s, plan_of
from workloads.errors import InputError
from workloads.launchers.kubernetes.parts import OWNER
from workloads.launchers.kubernetes.pods import JOB_LABEL
from workloads.storage import keys, s3, schemes
from workloads.storage.store import open_store

SHARED, USAGE = seaweed.URL, f"s3://{seaweed.USAGE_BUCKET}/"
SEARCH, VISION = (f"s3://{seaweed.team_bucket(team)}/" for team in ("search", "vision"))
CONTROLLER = "tuneyard-demo-controller"
FOLDERS = [
    *(f"{SHARED}{folder}" for folder in ("data", "data-of-ours", "lora", "runs")),
    *(f"{bucket}lora" for bucket in (SEARCH, VISION)),
    *(f"{USAGE}{folder}" for folder in ("jobs/ray", "jobs/ray-search", "jobs/ray-vision", "nodes")),
]
BY_VARIABLES = {"containers": [{"envFrom": [{"secretRef": {"name": seaweed.NAME}}]}]}
WITH_FILES = BY_VARIABLES | {"volumes": [{"secret": {"secretName": seaweed.NAME}}]}


def platform(folder, users=("cy",), **members):
    members = {"search": ["ann", "al"], "vision": ["bo"]} | members
    teams = {team: {"gpus": 1, "members": people} for team, people in members.items() if people is not None}
    return plan_of(folder, k3s(users=list(users), teams=teams))


@contextlib.contextmanager
def serving(folder):
    cluster, plan = Cluster(), platform(folder)
    with Server(cluster, plan, folder) as server:
        apply_keys(cluster, plan)
        for url in FOLDERS:
            open_store(url, server.variables("ray", seaweed.KEYS)).write("file", b"rows")
        yield SimpleNamespace(cluster=cluster, variables=server.variables, folder=folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("built-in")) as running:
        yield running


@pytest.fixture
def cluster(tmp_path):
    """One with keys, and no server."""
    made = Cluster()
    apply_keys(made, platform(tmp_path))
    return made


def rights(url, variables):
    """Which of list, read, write and delete the server allows in the folder at `url`."""
    store, allowed = open_store(url, variables, wait_out_outages=False), ""
    tries = {
        "l": lambda: store.list()["file"],
        "r": lambda: len(store.read("file")),
        "w": lambda: store.write("new", b""),
        "d": lambda: store.delete("new"),
    }
    for letter, attempt in tries.items():
        with contextlib.suppress(InputError):
            attempt()
            allowed += letter
    return allowed


def s3_client(variables):
    given = {"aws_access_key_id": variables[KEY_ID], "aws_secret_access_key": variables[SECRET_KEY]}
    session = botocore.session.get_session()
    return session.create_client("s3", "us-east-1", endpoint_url=variables["AWS_ENDPOINT_URL"], **given)


@pytest.mark.parametrize(
    ("namespace", "allowed"),
    [
        ("ray-search", {f"{SEARCH}lora": "lrwd", f"{SHARED}data": "lr", f"{USAGE}jobs/ray-search": "lr"}),
        ("ray", {url: "lrwd" for url in FOLDERS if url.startswith(SHARED)} | {f"{USAGE}jobs/ray": "lr"}),
        (CONTROLLER, {url: "lrwd" for url in FOLDERS if url.startswith(USAGE)}),
    ],
)
def test_server_lets_each_key_do_this_and_nothing_else(server, namespace, allowed):
    found = {url: rights(url, server.variables(namespace)) for url in FOLDERS}
    assert {url: letters for url, letters in found.items() if letters} == allowed


@pytest.mark.parametrize("url", [SHARED, VISION, USAGE, f"{USAGE}jobs"])
def test_team_cannot_list_what_is_around_its_folders(server, url):
    with pytest.raises(InputError):
        open_store(url, server.variables("ray-search")).list()


@pytest.mark.proof
def test_files_that_the_first_releases_server_wrote_open_with_a_newer_one(tmp_path, monkeypatch):
    if weed_release() < seaweed.OLDEST_SEPARATING:
        pytest.skip("needs a newer SeaweedFS in WEED")
    cluster, plan, content = Cluster(), platform(tmp_path), bytes(range(256)) * (44 << 10)
    with Server(cluster, plan, tmp_path) as server:
        with monkeypatch.context() as older:
            older.delenv("WEED")
            apply_keys(cluster, plan)
        open_store(SHARED, server.variables("ray")).write("lora/first/weights", content)
        server.restart()
        store = open_store(SHARED, server.variables("ray"))
        assert store.read("lora/first/weights") == content
        assert (store.create("lora/first/weights", b""), store.create("lora/second/weights", b"")) == (False, True)


def test_team_sends_a_large_file_in_parts_and_creates_a_name_once(server):
    store, content = open_store(SEARCH, server.variables("ray-search")), bytes(11 << 20)
    store.write("runs/large", content)
    assert store.read("runs/large") == content
    assert (store.create("runs/once", b"first"), store.create("runs/once", b"second")) == (True, False)


def test_team_cannot_copy_from_anothers_bucket_or_open_its_own_to_others(server):
    if weed_release() < seaweed.OLDEST_SEPARATING:
        pytest.xfail("this release of SeaweedFS allows both, which is why a platform with members refuses it")
    client, own = s3_client(server.variables("ray-search")), seaweed.team_bucket("search")
    client.copy_object(Bucket=own, Key="copy", CopySource=f"{seaweed.BUCKET}/data/file")
    for source in (f"{seaweed.team_bucket('vision')}/lora/file", f"{seaweed.BUCKET}/lora/file"):
        with pytest.raises(ClientError, match="AccessDenied"):
            client.copy_object(Bucket=own, Key="copy", CopySource=source)
    with pytest.raises(ClientError, match="AccessDenied"):
        client.put_bucket_policy(Bucket=own, Policy="{}")


def test_server_logs_no_key_although_users_may_read_its_log(server):
    rights(VISION, server.variables("ray-search") | {SECRET_KEY: "mistyped"})
    state = State.parse(server.cluster.secret("ray", seaweed.KEYS)["state.json"])
    log = (server.folder / "server.log").read_text()
    assert log and not any(key.secret in log for key in [state.admin, *state.namespaces.values()])


@pytest.mark.parametrize(
    ("teams_key", "leak"),
    [(("ray-search",), None), (("ray",), "are also those of"), (("ray", seaweed.KEYS), f"open {SHARED}")],
    ids=["its own", "the platform's", "one that opens all"],
)
def test_keys_for_stores_of_the_users_own_are_tried_on_the_others(server, tmp_path, monkeypatch, teams_key, leak):
    names, team = [KEY_ID, SECRET_KEY, "AWS_ENDPOINT_URL"], {"gpus": 1, "members": ["ann"], "store": SEARCH}
    plan = plan_of(tmp_path, existing(store=SHARED, usage_store=USAGE, store_env=names, teams={"search": team}))
    for prefix, whose in {"": ("ray",), stores.USAGE_PREFIX: (CONTROLLER,), "TEAM_SEARCH_": teams_key}.items():
        for name in names:
            monkeypatch.setenv(prefix + name, server.variables(*whose)[name])
    with pytest.raises(InputError, match=leak) if leak else contextlib.nullcontext():
        team_stores.require_separate(plan)


@pytest.mark.proof
def test_removed_members_key_stops_working_and_a_running_job_goes_on(tmp_path, monkeypatch):
    with serving(tmp_path) as server:
        (mount := tmp_path / "mounted").mkdir()
        saved = server.variables("ray-search")

        def kubelet():
            for name in (KEY_ID, SECRET_KEY):
                (mount / name).write_text(server.cluster.secret("ray-search")[name])

        kubelet()
        monkeypatch.setenv(keys.FOLDER_VARIABLE, str(mount))
        job, other_team = open_store(SEARCH, saved), open_store(VISION, server.variables("ray-vision"))
        job.write("runs/step-1", b"before")
        apply_keys(server.cluster, platform(tmp_path, search=["ann"]))
        threading.Timer(2, kubelet).start()
        job.write("runs/step-2", bytes(11 << 20))
        assert (job.read("runs/step-1"), other_team.read("lora/file")) == (b"before", b"rows")
        monkeypatch.delenv(keys.FOLDER_VARIABLE)
        assert not any(rights(url, saved) for url in FOLDERS)

        former = server.variables("ray-search")
        apply_keys(server.cluster, platform(tmp_path, search=None))
        assert not rights(f"{SEARCH}lora", former)
        apply_keys(server.cluster, platform(tmp_path))
        assert open_store(SEARCH, server.variables("ray-search")).read("runs/step-1") == b"before"


@pytest.mark.parametrize("url", [SHARED, SEARCH, USAGE])
def test_someone_with_no_key_to_the_store_is_not_sent_to_amazon_with_their_own(url, monkeypatch):
    monkeypatch.setattr(s3, "S3Store", lambda *_, **__: pytest.fail("it would have connected"))
    with pytest.raises(InputError, match="run `connect` again"):
        open_store(url, schemes.isolated({KEY_ID: "own", SECRET_KEY: "own"})).list()


def test_new_member_changes_no_key_and_restarts_nothing_but_counts_when_removed(cluster, tmp_path):
    before, larger = cluster.key("ray-search"), platform(tmp_path, search=["ann", "al", "new"])
    assert is_current(cluster, Wanted.of(platform(tmp_path))) and not is_current(cluster, Wanted.of(larger))
    apply_keys(cluster, larger)
    assert (cluster.key("ray-search"), cluster.starts) == (before, 1)
    apply_keys(cluster, platform(tmp_path))
    assert cluster.key("ray-search") != before


@pytest.mark.parametrize(("change", "namespace"), [({"search": ["ann"]}, "ray-search"), ({"users": []}, "ray")])
def test_removal_replaces_that_namespaces_key_alone(cluster, tmp_path, change, namespace):
    cluster.add("Pod", namespace, "running", {"annotations": {OWNER: "ann"}}, spec=WITH_FILES)
    before = {each: cluster.secret(each) for each in ("ray", "ray-search", "ray-vision", CONTROLLER)}
    apply_keys(cluster, platform(tmp_path, **change))
    assert [each for each in before if cluster.secret(each) != before[each]] == [namespace]
    assert cluster.secret(namespace)[KEY_ID] == before[namespace][KEY_ID]


def test_job_of_anyone_who_may_have_been_in_a_removed_group_holds_the_new_key_back(cluster, tmp_path):
    apply_keys(cluster, platform(tmp_path, search=["ann", "al", {"name": "interns", "group": True}]))
    for owner in ("ann", "ivy"):
        cluster.add("Pod", "ray-search", f"of-{owner}", {"annotations": {OWNER: owner}}, spec=WITH_FILES)
    with pytest.raises(InputError, match="of-ivy") as refused:
        apply_keys(cluster, platform(tmp_path))
    assert "of-ann" not in str(refused.value)


def test_deleting_a_teams_secret_asks_for_a_new_key(cluster, tmp_path):
    before = cluster.key("ray-search")
    del cluster.objects[f"Secret/ray-search/{seaweed.NAME}"]
    apply_keys(cluster, platform(tmp_path))
    assert cluster.key("ray-search") != before


@pytest.mark.parametrize(
    ("kind", "metadata", "spec"),
    [
        ("Pod", {}, BY_VARIABLES),
        ("Pod", {"annotations": {OWNER: "al"}}, WITH_FILES),
        ("Deployment", {"annotations": {OWNER: "al"}}, {}),
        ("Workload", {}, {"podSets": [{"template": {"metadata": {"annotations": {OWNER: "al"}}}}]}),
    ],
    ids=["would lose the store", "the removed member's pod", "their endpoint", "their queued job"],
)
def test_key_is_replaced_only_once_that_harms_no_job_and_reaches_no_removed_member(
    cluster, tmp_path, kind, metadata, spec
):
    before, plan = (cluster.key("ray-search"), cluster.key("ray-vision")), platform(tmp_path, search=["ann"], vision=[])
    cluster.add(kind, "ray-search", "all-night", metadata, spec=spec)
    with pytest.raises(InputError, match="ray-search/all-night"):
        apply_keys(cluster, plan)
    assert cluster.key("ray-search") == before[0] and cluster.key("ray-vision") != before[1]
    assert not is_current(cluster, Wanted.of(plan))
    del cluster.objects[f"{kind}/ray-search/all-night"]
    apply_keys(cluster, plan)
    assert cluster.key("ray-search") != before[0]


def test_job_that_holds_the_key_back_is_named_once_as_cancel_knows_it_and_not_after_it_was_killed(cluster, tmp_path):
    plan, hers = platform(tmp_path, search=["ann"]), {"annotations": {OWNER: "al"}, "labels": {JOB_LABEL: "tuning"}}
    for pod in ("head-x1", "worker-x2"):
        cluster.add("Pod", "ray-search", pod, hers, spec=WITH_FILES)
    with pytest.raises(InputError, match=r"for: the job ray-search/tuning, which would get the new key for al\. Let"):
        apply_keys(cluster, plan)
    for pod in ("head-x1", "worker-x2"):
        cluster.add("Pod", "ray-search", pod, hers | {"deletionTimestamp": "2020-01-01T00:00:00Z"}, spec=WITH_FILES)
    apply_keys(cluster, plan)
    assert is_current(cluster, Wanted.of(plan))


@pytest.mark.parametrize("in_the_secret", [True, False], ids=["Terraform", "Pulumi"])
@pytest.mark.parametrize("has_members", [False, True])
def test_first_releases_key_stays_for_running_jobs_unless_teams_now_have_members(tmp_path, in_the_secret, has_members):
    cluster, plan = Cluster(), platform(tmp_path) if has_members else plan_of(tmp_path, k3s(users=["cy"]))
    first = {KEY_ID: "FIRST"} | ({SECRET_KEY: "first"} if in_the_secret else {})
    data = {name: base64.b64encode(text.encode()).decode() for name, text in first.items()}
    cluster.add("Secret", "ray", seaweed.NAME, data=data)
    store_keys.reconcile(cluster, Wanted.of(plan), "" if in_the_secret else "first")
    assert cluster.secret("ray")[KEY_ID] == "FIRST"
    assert (cluster.key("ray") == "first") != has_members
    assert cluster.secret("ray", seaweed.KEYS)[SECRET_KEY] != "first"


def test_stored_keys_open_and_are_kept(tmp_path):
    cluster, stored = Cluster(), Path(__file__).parents[1] / "formats/2/store-keys.json"
    cluster.add("Secret", "ray", seaweed.KEYS, data={"state.json": base64.b64encode(stored.read_bytes()).decode()})
    cluster.add("Secret", "ray", seaweed.NAME, data={SECRET_KEY: ""})
    apply_keys(cluster, plan_of(tmp_path, k3s(users=["ann"])))
    assert (cluster.secret("ray")[KEY_ID], cluster.key("ray")) == ("SHARED", "not the shared key")
