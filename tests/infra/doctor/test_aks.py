"""The real Azure SDK, against a server on loopback that answers as Azure Resource Manager's API reference says."""

import json
import ssl
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

from infra.doctor import aks as doctor
from infra.program.providers import GuardProvider
from tests.infra.azure_cli import TOKEN, install_az
from tests.infra.platforms import A100, aks, plan_of
from tests.infra.program.mocks import SUBSCRIPTION
from tests.infra.project import programs
from tests.proxy import serving

A100_FAMILY = "standard NDAMSv4_A100Family"
SIZES = [
    ("Standard_D4s_v5", "standardDSv5Family", 4, 0),
    ("Standard_D8s_v5", "standardDSv5Family", 8, 0),
    ("Standard_D4s_v6", "StandardDsv6Family", 4, 0),
    ("Standard_ND96amsr_A100_v4", A100_FAMILY, 96, 8),
]


class Subscription:
    def __init__(self):
        self.unregistered, self.restricted, self.asked = set(), {}, []
        self.has_storage = False
        self.role = {"actions": ["*"], "notActions": []}
        names = ["cores", "lowPriorityCores", "standardDSv5Family", "StandardDsv6Family", A100_FAMILY.title()]
        self.usage = dict.fromkeys(names, (0, 200))

    def answer(self, path, query, body, address):
        below = path.removeprefix(f"/subscriptions/{SUBSCRIPTION}/providers/")
        if below == "Microsoft.Compute/skus":
            page = int(query.get("page", ["0"])[0])
            more = f"{address}{path}?page={page + 1}" if page + 1 < len(SIZES) else None
            return {
                "value": [{"resourceType": "disks", "name": "Premium_LRS"}, self._sku(*SIZES[page])],
                "nextLink": more,
            }
        if below == "Microsoft.Compute/locations/eastus2/usages":
            return {
                "value": [
                    {
                        "unit": "Count",
                        "currentValue": used,
                        "limit": limit,
                        "name": {"value": name, "localizedValue": name},
                    }
                    for name, (used, limit) in self.usage.items()
                ]
            }
        if below == "Microsoft.Authorization/permissions":
            return {"value": [self.role]}
        if below == "Microsoft.ContainerService/locations/eastus2/kubernetesVersions":
            plans = {"1.33": "AKSLongTermSupport", "1.35": "KubernetesOfficial"}
            return {
                "values": [
                    {"version": v, "capabilities": {"supportPlan": [plans[v]]}, "patchVersions": {}} for v in plans
                ]
            }
        if below == "Microsoft.Storage/checkNameAvailability":
            return {"nameAvailable": json.loads(body)["name"] != "taken"}
        if below in doctor.PROVIDERS:
            return {
                "namespace": below,
                "registrationState": "NotRegistered" if below in self.unregistered else "Registered",
            }
        return None

    def _sku(self, name, family, cpus, gpus):
        restriction = {
            "type": self.restricted.get(name),
            "values": ["eastus2"],
            "reasonCode": "NotAvailableForSubscription",
        }
        return {
            "resourceType": "virtualMachines",
            "name": name,
            "family": family,
            "capabilities": [
                {"name": "vCPUs", "value": str(cpus)},
                *([{"name": "GPUs", "value": str(gpus)}] if gpus else []),
            ],
            "restrictions": [restriction] if name in self.restricted else [],
        }


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The SDK sends a token over HTTPS only."""
    folder = tmp_path_factory.mktemp("tls")
    request = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=arm -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


@pytest.fixture
def azure(certificate, tmp_path, monkeypatch):
    subscription = Subscription()

    def answer(method, path, headers, body):
        if method == "HEAD":
            return 204 if subscription.has_storage else 404, {}, b""
        url = urlsplit(path)
        subscription.asked.append(parse_qs(url.query))
        known = headers["Authorization"] == f"Bearer {TOKEN}"
        found = known and subscription.answer(url.path, parse_qs(url.query), body, doctor.ENDPOINT)
        error = {"error": {"code": "NoRegisteredProviderFound", "message": "No provider found for this location."}}
        return 200 if found else 400, {"content-type": "application/json"}, json.dumps(found or error).encode()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    with serving(answer, tls) as address:
        monkeypatch.setattr(doctor, "ENDPOINT", address)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate[0]))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        install_az(tmp_path, monkeypatch)
        yield subscription


def failures(folder, document=None, running=None):
    return [str(finding) for finding in doctor.check_aks(plan_of(folder, document or aks()), running) if finding.fix]


def test_subscription_with_room_passes_and_is_named(azure, tmp_path):
    findings = list(doctor.check_aks(plan_of(tmp_path, aks()), None))
    assert not any(finding.fix for finding in findings)
    assert "alice@example.com, in the subscription Research" in findings[0].text
    assert {"pool system", "pool heads", "pool a100", "quota cores"} <= {finding.subject for finding in findings}
    assert any(query.get("$filter") == ["location eq 'eastus2'"] for query in azure.asked)


def test_family_without_quota_says_how_much_to_ask_for(azure, tmp_path):
    azure.usage[A100_FAMILY.title()] = (24, 100)
    (failure,) = failures(tmp_path)
    assert "76 of 100 vCPUs are free, and at full load a100 would take 96. Ask for 120 in eastus2" in failure


def test_regional_total_counts_every_pool(azure, tmp_path):
    azure.usage["cores"] = (0, 100)
    (failure,) = failures(tmp_path)
    assert "system, heads, a100 would take 120" in failure


def test_spot_pool_needs_spot_quota_and_none_of_its_family(azure, tmp_path):
    azure.usage |= {A100_FAMILY.title(): (0, 0), "lowPriorityCores": (0, 3)}
    (failure,) = failures(tmp_path, aks(pools=[A100 | {"spot": True}]))
    assert failure.startswith("quota lowPriorityCores: 3 of 3")


def test_platforms_own_running_nodes_are_not_counted_twice(azure, tmp_path):
    azure.usage[A100_FAMILY.title()] = (96, 96)
    assert failures(tmp_path, running={"a100": 1}) == []


def test_empty_usage_list_is_no_pass_and_gives_the_command_that_registers_the_provider(azure, tmp_path):
    azure.usage, azure.unregistered = {}, {"Microsoft.Compute"}
    found = failures(tmp_path)
    assert len(found) == 2
    assert all("az provider register --namespace Microsoft.Compute" in failure for failure in found)


def test_forbidden_system_size_gives_one_that_is_allowed(azure, tmp_path):
    azure.restricted = {"Standard_D4s_v5": "Location", "Standard_D8s_v5": "Zone"}
    (failure,) = failures(tmp_path)
    assert "Set cluster.system_size to one that is allowed, such as Standard_D4s_v6" in failure


def test_size_that_the_region_lacks_is_named(azure, tmp_path):
    (failure,) = failures(tmp_path, aks(pools=[{"name": "t4", "size": "Standard_NC8as_T4_v3"}]))
    assert "Standard_NC8as_T4_v3 is not offered in eastus2" in failure


def test_contributor_learns_before_the_cluster_is_built_that_they_cannot_assign_roles(azure, tmp_path):
    azure.role["notActions"] = ["Microsoft.Authorization/*/Write"]
    (failure,) = failures(tmp_path)
    assert "may not assign roles" in failure


def test_version_that_needs_a_paid_tier_is_named_with_those_on_offer(azure, tmp_path):
    assert failures(tmp_path, aks({"kubernetes": "1.33"})) == [
        "Kubernetes 1.33: is not offered. Set cluster.kubernetes to one of 1.35."
    ]


def test_storage_accounts_name_must_be_free_until_it_is_the_platforms(azure, tmp_path):
    (failure,) = failures(tmp_path, aks({"storage_account": "taken"}))
    assert "storage account taken: is taken" in failure
    azure.has_storage = True
    assert failures(tmp_path, aks({"storage_account": "taken"})) == []


def test_misspelt_region_is_a_finding_and_no_traceback(azure, tmp_path):
    (failure,) = failures(tmp_path, aks({"location": "eastus9"}))
    assert "az account list-locations" in failure


def test_without_a_login_azure_is_not_called(azure, tmp_path, monkeypatch):
    install_az(tmp_path, monkeypatch, logged_in=False)
    (failure,) = failures(tmp_path)
    assert failure.endswith("Run: az login")
    assert azure.asked == []


def test_up_runs_the_quota_check_before_it_creates_a_cluster_and_only_then(azure, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", programs(), prepend=":")
    azure.usage[A100_FAMILY.title()] = (0, 0)
    props = {"guards": "cluster", "fixed": "{}", "file": str(plan_of(tmp_path, aks()).file)}
    (failure,) = GuardProvider().check({}, props).failures
    assert "Ask for 96" in failure.reason
    assert GuardProvider().check(props, props).failures == []
    plan_of(tmp_path, aks({"check_quota": False}))
    assert GuardProvider().check({}, props).failures == []
