"""What the keys of a team become in the plan. What the API server makes of that is in test_teams_on_the_bed.py."""

from ipaddress import ip_address, ip_network

import pytest

from infra.kube import identity
from infra.overview import overview
from infra.terraform.objects import releases
from tests.infra.platforms import ALICE, BOB, EIGHT_GPUS, RTX_3090, aks, existing, k3s, plan_of
from workloads.config.record import Record, TeamLimits
from workloads.errors import InputError

SEARCH = {"gpus": 1, "members": [ALICE], "max_hours": 12, "max_priority": "normal", "borrow": 2}
TEAMS = {"search": SEARCH, "open": {"gpus": 1}}
NAMED_STORES = {
    "store": "s3://shared/",
    "usage_store": "s3://usage/",
    "store_env": ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
    "teams": TEAMS | {"search": SEARCH | {"store": "s3://search/"}},
}
EVERY_KIND = [aks(teams=TEAMS, users=[BOB]), k3s(teams=TEAMS, users=[BOB]), existing(users=[BOB], **NAMED_STORES)]


def objects(plan):
    return {identity(manifest): manifest for stage in plan.stages for manifest in stage}


@pytest.fixture(params=EVERY_KIND, ids=lambda document: document["cluster"]["kind"])
def plan(request, tmp_path):
    return plan_of(tmp_path, request.param)


def test_team_with_members_gets_a_namespace_with_its_own_queue_account_and_record(plan):
    planned = objects(plan)
    assert planned["Namespace/ray-search"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "baseline"
    assert {"LocalQueue/ray-search/search", "LocalQueue/ray/open", "ServiceAccount/ray-search/ray-workload"} <= {
        *planned
    }
    assert "LocalQueue/ray/search" not in planned
    selector = planned["ClusterQueue/search-cq"]["spec"]["namespaceSelector"]
    assert selector == {"matchLabels": {"kubernetes.io/metadata.name": "ray-search"}}

    shared, own = (
        Record.from_configmap(planned[f"ConfigMap/{each}/tuneyard-platform"]) for each in ("ray", "ray-search")
    )
    assert (shared.queues, own.queues) == (["open"], ["search"])
    assert own.teams == {"search": TeamLimits(max_hours=12, max_priority="normal")}
    assert own.store != shared.store
    assert own.usage != shared.usage
    assert shared.others == own.others == []


def test_members_and_users_are_bound_only_in_their_own_namespace(plan):
    def bound(namespace):
        return [each["name"] for each in objects(plan)[f"RoleBinding/{namespace}/tuneyard-submitter"]["subjects"]]

    assert (bound("ray-search"), bound("ray")) == ([ALICE], [BOB])


def test_limits_come_before_rights_and_each_stage_is_a_release_of_its_own(plan):
    kinds = [{manifest["kind"] for manifest in stage} for stage in plan.stages]
    last_policy = max(index for index, held in enumerate(kinds) if "ValidatingAdmissionPolicyBinding" in held)
    assert not any("RoleBinding" in held for held in kinds[: last_policy + 1])
    names = [name for stage in plan.stages for name in releases(stage)]
    assert len(names) == len(set(names))
    assert {"tuneyard-serviceaccount", "tuneyard-localqueue", "tuneyard-configmap"} <= set(names)


@pytest.mark.parametrize("document", [aks, k3s])
def test_giving_a_team_members_removes_only_its_queue_from_the_shared_namespace(tmp_path, document):
    before = plan_of(tmp_path, document(teams=TEAMS | {"search": {"gpus": 1}}, users=[BOB]))
    after = plan_of(tmp_path, document(teams=TEAMS, users=[BOB]))
    assert objects(before).keys() - objects(after).keys() == {"LocalQueue/ray/search"}
    assert before.fixed.items() <= after.fixed.items()


def test_team_whose_last_member_has_left_keeps_its_namespace_and_lets_nobody_in(tmp_path):
    planned = objects(plan_of(tmp_path, k3s(teams={"search": {"gpus": 1, "members": []}})))
    assert planned["RoleBinding/ray-search/tuneyard-submitter"]["subjects"] == []


def test_borrow_limits_only_the_gpus_of_that_team(plan):
    def limits(team):
        (group,) = objects(plan)[f"ClusterQueue/{team}-cq"]["spec"]["resourceGroups"]
        resources = (resource for flavor in group["flavors"] for resource in flavor["resources"])
        return [(each["name"], each["borrowingLimit"]) for each in resources if "borrowingLimit" in each]

    assert (limits("search"), limits("open")) == ([("nvidia.com/gpu", "2")], [])


def test_nothing_reaches_a_teams_pods_unless_a_job_opens_its_own(plan):
    policy = objects(plan)["NetworkPolicy/ray-search/tuneyard-no-ingress"]
    assert policy["spec"] == {"podSelector": {}, "policyTypes": ["Ingress"]}


@pytest.mark.parametrize(
    ("document", "namespace"), [(aks(), "ray"), (k3s(), "ray"), (existing(**NAMED_STORES), "ray-search")]
)
def test_jobs_may_reach_everything_but_the_nodes_metadata_service(tmp_path, document, namespace):
    policies = [each for each in objects(plan_of(tmp_path, document)).values() if each["kind"] == "NetworkPolicy"]
    (spec,) = [p["spec"] for p in policies if p["metadata"]["namespace"] == namespace and "egress" in p["spec"]]
    anywhere, *by_port = spec["egress"]

    def is_open(address):
        blocks = (peer["ipBlock"] for peer in anywhere["to"] if "ipBlock" in peer)
        return any(
            ip_address(address) in ip_network(block["cidr"])
            and not any(ip_address(address) in ip_network(closed) for closed in block["except"])
            for block in blocks
        )

    assert not any(map(is_open, ["169.254.169.254", "168.63.129.16", "fd00:ec2::254"]))
    assert all(map(is_open, ["203.0.113.7", "10.0.0.2", "2001:db8::7"]))
    # Open at any address: DNS, and an API server on a node. The metadata services answer at 80 and 32526.
    assert not any("to" in rule for rule in by_port)
    assert {port["port"] for rule in by_port for port in rule["ports"]} == {53, 443, 6443}
    assert spec["policyTypes"] == ["Egress"]


def test_platform_defaults_that_belong_to_the_shared_namespace_stay_out_of_a_teams(tmp_path):
    defaults = {"queue": "open", "service_account": "special", "epochs": 2}
    shared, own = plan_of(tmp_path, k3s(teams=TEAMS, defaults=defaults)).record.each
    assert shared.defaults == defaults
    assert own.defaults.keys() & defaults.keys() == {"epochs"}


def test_plan_shows_the_limits_and_says_what_teams_without_members_share(plan):
    facts = overview(plan)
    assert [(team["namespace"], team["members"], team["borrow"]) for team in facts["teams"]] == [
        ("ray-search", 1, 2),
        ("ray", None, None),
    ]
    assert any(note.startswith("Teams without members (open) share namespace ray") for note in facts["notes"])


def test_command_goes_to_the_namespace_of_the_queue_that_it_names(tmp_path):
    record = plan_of(tmp_path, k3s(teams=TEAMS)).record
    assert [record.select(queue).namespace for queue in (None, "open", "search")] == ["ray", "ray", "ray-search"]
    assert record.select(namespace="ray-search").queues == ["search"]
    assert plan_of(tmp_path, k3s(teams={"search": SEARCH})).record.select().namespace == "ray-search"


PRICED = {"name": "priced", "shape": EIGHT_GPUS, "price": 30, "labels": {"pool": "priced"}}
UNPRICED = {"name": "unpriced", "shape": EIGHT_GPUS, "labels": {"pool": "unpriced"}}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (k3s(teams={"a": {"gpus": 1, "budget": 100}}), 'pool "rtx" has no price'),
        (existing(pools=[PRICED, UNPRICED], teams={"a": {"gpus": {"priced": 1}, "budget": 0}}), '"unpriced" has no'),
        (k3s(namespace="n" * 40, teams={"t" * 40: SEARCH}), "over 63 characters"),
        (k3s(namespace="kueue", teams={"system": SEARCH}), "is for addons.kueue"),
        (k3s(teams={"a": {"gpus": 1, "max_priority": "urgent"}}), "teams.a.max_priority"),
        (k3s(teams={"a": {"gpus": 1, "members": [{"group": True}]}}), "give a name or an id"),
    ],
)
def test_team_that_could_not_work_is_refused(tmp_path, document, words):
    with pytest.raises(InputError, match=words):
        plan_of(tmp_path, document)


def test_budget_needs_a_price_only_where_the_team_can_run(tmp_path):
    team = {"gpus": {"priced": 1}, "budget": 100, "borrow": 0}
    document = existing(pools=[PRICED, UNPRICED], teams={"a": team}, store="s3://shared/", store_secret="keys")
    assert plan_of(tmp_path, document).record.teams["a"].budget == 100
    assert plan_of(tmp_path, k3s(pools=[RTX_3090 | {"price": 1}], teams={"a": {"gpus": 1, "budget": 5}})).record.teams


def test_webhooks_url_in_place_of_a_variable_is_refused_and_not_repeated(tmp_path):
    with pytest.raises(InputError, match=r"teams\.a\.notify") as refused:
        plan_of(tmp_path, k3s(teams={"a": {"gpus": 1, "notify": "https://hooks.example.com/T0/secret"}}))
    assert "T0/secret" not in str(refused.value)
