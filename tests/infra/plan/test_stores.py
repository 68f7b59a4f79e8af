"""Which store each team gets in the plan, and who may open what."""

import pytest

from infra.plan import azure, seaweed, stores
from infra.plan.placeholders import variables
from tests.infra.platforms import ALICE, BOB, aks, existing, k3s, plan_of
from workloads.errors import InputError

CAROL = "ca201000-0000-0000-0000-000000000000"
TEAMS = {"search": {"gpus": 1, "members": [ALICE]}, "vision": {"gpus": 1, "members": [ALICE, BOB]}}
KEYS = {"store": "s3://shared/", "store_env": ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"]}
ACCOUNT = "mine.blob.core.windows.net"


def named(team_store="s3://search/", **keys):
    team = {"gpus": 1, "members": [ALICE]} | ({"store": team_store} if team_store else {})
    return KEYS | {"usage_store": "s3://usage/", "teams": {"search": team}} | keys


def on_azure(team_store=f"azure://search@{ACCOUNT}/"):
    urls = {"store": f"azure://shared@{ACCOUNT}/a/", "usage_store": f"azure://usage@{ACCOUNT}/"}
    return named(team_store, store_env=[], **urls)


def access_of(plan, principal):
    """The blob roles of one principal, as {container: (Reader or Contributor, folders)}."""
    roles = [role for role in plan.site.cluster.roles if role.principal == principal and "Blob" in role.role]
    found = {role.scope.rpartition("/")[2]: (role.role.split()[-1], role.folders) for role in roles}
    assert len(found) == len(roles)
    return found


@pytest.mark.parametrize("kind", [aks, k3s])
def test_team_gets_its_own_store_and_its_default_job_reads_the_shared_datasets(tmp_path, kind):
    shared, search, vision = plan_of(tmp_path, kind(teams=TEAMS)).record.each
    assert len({shared.store, search.store, vision.store}) == 3
    assert search.defaults["data"] == vision.defaults["data"] == f"{shared.store}data"


def test_on_aks_each_principal_reaches_its_own_container_the_datasets_and_its_own_usage(tmp_path):
    plan = plan_of(tmp_path, aks(teams=TEAMS, users=[CAROL], datasets={"faq": "viggo"}))
    datasets, writer = {"llm-pipeline": ("Reader", ("data", "faq"))}, ("Contributor", ())
    assert access_of(plan, BOB) == datasets | {"team-vision": writer, "usage": ("Reader", ("jobs/ray-vision",))}
    assert access_of(plan, ALICE)["usage"] == ("Reader", ("jobs/ray-search", "jobs/ray-vision"))
    assert access_of(plan, CAROL) == {"llm-pipeline": writer, "usage": ("Reader", ("jobs/ray",))}
    assert access_of(plan, azure.principal_of("team-search")) == datasets | {"team-search": writer}
    assert access_of(plan, azure.principal_of("jobs")) == {"llm-pipeline": writer}
    writers = [role.holder for role in plan.site.cluster.roles if role.on == "usage" and "Contributor" in role.role]
    assert writers == ["controller"]


def test_only_a_teams_own_namespace_signs_in_as_its_identity(tmp_path):
    site = plan_of(tmp_path, aks(teams=TEAMS)).site
    (identity,) = [each for each in site.cluster.identities if each.key == "team-search"]
    assert {subject.split(":")[2] for _, _, subject in identity.credentials()} == {"ray-search"}
    assert site.team_stores["search"].account_annotations == azure.annotations_for("team-search")
    assert site.cluster.entra


def test_condition_limits_both_reading_and_listing_to_whole_folder_names():
    blobs = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"
    role = azure.Role(holder="a", principal="a", role="a", on="a", scope="a", folders=("data",))
    assert role.condition == (
        f"((!(ActionMatches{{'{blobs}/read'}} AND NOT SubOperationMatches{{'Blob.List'}})) OR "
        f"(@Resource[{blobs}:path] StringStartsWith 'data/' OR @Resource[{blobs}:path] StringEquals 'data')) AND "
        f"((!(ActionMatches{{'{blobs}/read'}} AND SubOperationMatches{{'Blob.List'}})) OR "
        f"(@Request[{blobs}:prefix] StringStartsWith 'data/'))"
    )


def test_default_data_opens_its_folder_to_teams_unless_that_holds_others_runs(tmp_path):
    defaults = {"data": "s3://tuneyard-built-in/tickets/train.jsonl", "eval_data": "s3://tuneyard-built-in/runs/x/data"}
    platform = plan_of(tmp_path, k3s(teams=TEAMS, defaults=defaults)).platform
    assert stores.dataset_folders(platform, seaweed.URL) == ["data", "tickets"]


@pytest.mark.parametrize("kind", [aks, existing, k3s])
def test_each_named_store_has_keys_of_its_own_and_shares_only_the_address(tmp_path, kind):
    plan = plan_of(tmp_path, kind(**named(defaults={"data": "s3://shared/faq"})))
    secrets = {each["metadata"]["namespace"]: variables(each) for each in plan.site.manifests}
    assert secrets == {
        "ray-search": ["AWS_REGION", "TEAM_SEARCH_AWS_ACCESS_KEY_ID", "TEAM_SEARCH_AWS_SECRET_ACCESS_KEY"],
        "tuneyard-demo-controller": ["AWS_REGION", "USAGE_AWS_ACCESS_KEY_ID", "USAGE_AWS_SECRET_ACCESS_KEY"],
    }
    assert plan.record.select("search").defaults["data"] == "s3://search/faq"


def test_on_aks_named_containers_get_one_identity_each(tmp_path):
    plan = plan_of(tmp_path, aks({"store_group": "mine"}, **on_azure()))
    for key, container in [("jobs", "shared"), ("team-search", "search"), ("controller", "usage")]:
        assert access_of(plan, azure.principal_of(key)) == {container: ("Contributor", ())}


def test_plan_says_when_jobs_could_change_the_usage_records(tmp_path):
    assert any("usage_store" in note for note in plan_of(tmp_path, existing(**KEYS)).site.notes)
    assert not any("usage_store" in note for note in plan_of(tmp_path, existing(**named())).site.notes)


def test_offline_hosts_keep_the_image_that_they_have(tmp_path):
    (server,) = [
        each for each in plan_of(tmp_path, k3s({"offline": "files"})).site.manifests if seaweed.is_among([each])
    ]
    assert server["spec"]["template"]["spec"]["containers"][0]["image"] == seaweed.FIRST_IMAGE


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        (existing(**named(None)), "needs a store of its own"),
        (existing(**named(usage_store=None)), "add usage_store"),
        (existing(**named("s3://shared/search/")), "teams.search.store overlaps store"),
        (existing(**named("s3://usage")), "usage_store overlaps teams.search.store"),
        (existing(**named("pvc://search/")), "same kind as store"),
        (existing(teams=TEAMS), "cannot be mounted from another namespace"),
        (existing({"client_id": BOB}, **on_azure()), "need keys of their own"),
        (aks({"store_group": "mine"}, **on_azure(f"azure://shared@{ACCOUNT}/b/")), "covers a whole container"),
        (existing(**KEYS, teams={"open": {"gpus": 1, "store": "s3://open/"}}), "is for a team with members"),
        (k3s(usage_store="s3://usage/"), "usage_store goes with store"),
        (k3s(teams=TEAMS, defaults={"store": "s3://one/"}), "defaults.store would send"),
        (k3s({"store_image": "mirror/seaweedfs:4.18"}, teams=TEAMS), "reach another's bucket"),
        (k3s({"offline": "files"}, teams=TEAMS), "reach another's bucket"),
        (aks(teams={"search": {"gpus": 1, "members": ["ann@example.com"]}}), "needs its Entra id"),
        (aks(teams={"a--b": {"gpus": 1, "members": []}}), "no double hyphen"),
        (aks(teams=TEAMS, datasets={f"set{number}": "viggo" for number in range(40)}), "too many datasets"),
    ],
)
def test_file_that_would_share_a_store_is_refused(tmp_path, document, fault):
    with pytest.raises(InputError, match=fault):
        plan_of(tmp_path, document)


def test_existing_clusters_identity_is_told_of_every_account_that_signs_in_as_it(tmp_path):
    plan = plan_of(tmp_path, existing({"client_id": BOB}, store=f"azure://shared@{ACCOUNT}/"))
    accounts = [each["metadata"] for stage in plan.stages for each in stage if each["kind"] == "ServiceAccount"]
    subjects = [f"system:serviceaccount:{each['namespace']}:{each['name']}" for each in accounts]
    (note,) = [note for note in plan.site.notes if "federated credential" in note]
    assert len(subjects) == 3 and all(subject in note for subject in subjects)
