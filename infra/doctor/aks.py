"""What Azure says of a platform before it is built: the login, resource providers, rights, sizes and quota."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch

from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.rest import HttpRequest
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.compute.models import ResourceSku
from azure.mgmt.resource.resources import ResourceManagementClient

from infra.doctor import quota
from infra.doctor.finding import Finding
from infra.login import Login, current_login
from infra.plan import Plan
from infra.plan.azure import Azure
from workloads.errors import InputError

ENDPOINT = "https://management.azure.com"
PROVIDERS = [
    "Microsoft.Compute",
    "Microsoft.ContainerService",
    "Microsoft.ManagedIdentity",
    "Microsoft.Network",
    "Microsoft.Storage",
]
ASSIGN_ROLES = "microsoft.authorization/roleassignments/write"


def check_aks(plan: Plan, running: Mapping[str, int] | None) -> Iterator[Finding]:
    azure: Azure = plan.site.cluster
    try:
        login = current_login(azure.subscription)
    except InputError as error:
        yield Finding("Azure login", "cannot be used", str(error))
        return
    yield Finding("Azure login", str(login))
    try:
        with ResourceManagementClient(login.credential, login.subscription, ENDPOINT, retry_total=3) as resources:
            yield from _providers(resources)
            yield from _rights(resources, login)
        with ComputeManagementClient(login.credential, login.subscription, ENDPOINT, retry_total=3) as compute:
            yield from _quota(compute, azure, running or {})
    except AzureError as error:
        fix = f'Run az login, check that "{azure.location}" is in `az account list-locations`, and try again.'
        yield Finding("Azure", str(error).splitlines()[0].rstrip("."), fix)


def _providers(resources: ResourceManagementClient) -> Iterator[Finding]:
    for name in PROVIDERS:
        state = str(resources.providers.get(name).registration_state)
        fix = f"Run: az provider register --namespace {name} --wait"
        yield Finding(name, state, None if state.lower() == "registered" else fix)


def _rights(resources: ResourceManagementClient, login: Login) -> Iterator[Finding]:
    """A Contributor can build the whole cluster, and is then refused its first role assignment."""
    path = f"/subscriptions/{login.subscription}/providers/Microsoft.Authorization/permissions"
    try:
        response = resources.send_request(HttpRequest("GET", path, params={"api-version": "2022-04-01"}))
        response.raise_for_status()
    except HttpResponseError:
        return  # not being shown one's rights says nothing about them

    def covers(patterns: list[str]) -> bool:
        return any(fnmatch(ASSIGN_ROLES, pattern.lower()) for pattern in patterns)

    page = response.json()
    if any(covers(role["actions"]) and not covers(role.get("notActions", [])) for role in page["value"]):
        yield Finding("Azure rights", "may assign roles")
    elif not page.get("nextLink"):
        fix = "Ask for Owner on the subscription, or for Role Based Access Control Administrator beside Contributor."
        yield Finding("Azure rights", "may not assign roles, which the jobs' identity needs", fix)


def _quota(compute: ComputeManagementClient, azure: Azure, running: Mapping[str, int]) -> Iterator[Finding]:
    usages = {
        str(usage.name.value).lower(): quota.Usage(
            usage.name.localized_value or str(usage.name.value), int(usage.current_value), int(usage.limit)
        )
        for usage in compute.usage.list(azure.location)
    }
    if not usages:
        fix = "A new subscription shows none until you run: az provider register --namespace Microsoft.Compute --wait"
        yield Finding("quota", f"Azure lists no quota in {azure.location}", fix)
        return
    skus = compute.resource_skus.list(filter=f"location eq '{azure.location}'")
    sizes = [_size(sku) for sku in skus if sku.resource_type == "virtualMachines"]
    yield from quota.judge(azure, sizes, usages, running)


def _size(sku: ResourceSku) -> quota.Size:
    has = {capability.name: capability.value for capability in sku.capabilities or []}
    # A restriction by zone does not bind: the pools name no zone.
    allowed = not any(restriction.type == "Location" for restriction in sku.restrictions or [])
    return quota.Size(str(sku.name), str(sku.family), int(has.get("vCPUs") or 0), int(has.get("GPUs") or 0), allowed)
