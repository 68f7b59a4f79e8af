"""What Azure says of a platform before it is built: the login, resource providers, rights, sizes and quota."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from typing import Any

from azure.core.exceptions import AzureError
from azure.core.rest import HttpRequest
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.compute.models import ResourceSku
from azure.mgmt.resource.resources import ResourceManagementClient

from infra.doctor import quota
from infra.doctor.finding import Finding
from infra.login import Login, current_login
from infra.plan import Plan
from infra.plan.azure import STORAGE_ACCOUNT, Azure, Storage
from infra.plan.later import fill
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
            yield from _version(resources, login, azure)
            if azure.storage and not resources.resource_groups.check_existence(azure.storage.group):
                yield from _account_name(resources, login, azure.storage)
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
    if not (page := _ask(resources, login, "Microsoft.Authorization/permissions", "2022-04-01")):
        return

    def covers(patterns: list[str]) -> bool:
        return any(fnmatch(ASSIGN_ROLES, pattern.lower()) for pattern in patterns)

    if any(covers(role["actions"]) and not covers(role.get("notActions", [])) for role in page["value"]):
        yield Finding("Azure rights", "may assign roles")
    elif not page.get("nextLink"):
        fix = "Ask for Owner on the subscription, or for Role Based Access Control Administrator beside Contributor."
        yield Finding("Azure rights", "may not assign roles, which the jobs' identity needs", fix)


def _version(resources: ResourceManagementClient, login: Login, azure: Azure) -> Iterator[Finding]:
    path = f"Microsoft.ContainerService/locations/{azure.location}/kubernetesVersions"
    if listed := _ask(resources, login, path, "2025-09-01"):
        # A version that is only in long-term support needs a paid tier.
        usual = [v for v in listed["values"] if "KubernetesOfficial" in v["capabilities"]["supportPlan"]]
        offered = any(azure.kubernetes in [version["version"], *version["patchVersions"]] for version in usual)
        fix = f"Set cluster.kubernetes to one of {', '.join(sorted(version['version'] for version in usual))}."
        yield Finding(f"Kubernetes {azure.kubernetes}", *(["is offered"] if offered else ["is not offered", fix]))


def _account_name(resources: ResourceManagementClient, login: Login, storage: Storage) -> Iterator[Finding]:
    name = fill(storage.account, {STORAGE_ACCOUNT: storage.account_name(login.subscription)})
    body = {"name": name, "type": "Microsoft.Storage/storageAccounts"}
    if answer := _ask(resources, login, "Microsoft.Storage/checkNameAvailability", "2024-01-01", body):
        fix = "These names are global: choose another with cluster.storage_account."
        yield Finding(f"storage account {name}", *(["is free"] if answer["nameAvailable"] else ["is taken", fix]))


def _ask(resources: ResourceManagementClient, login: Login, path: str, api_version: str, body: Any = None) -> Any:
    """For a single call that is not worth another SDK. None if it is refused, which answers nothing."""
    url = f"/subscriptions/{login.subscription}/providers/{path}"
    request = HttpRequest("POST" if body else "GET", url, params={"api-version": api_version}, json=body)
    response = resources.send_request(request)
    return response.json() if response.status_code == 200 else None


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
