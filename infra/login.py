"""Who Azure takes the user for: a service principal in Pulumi's ARM_ variables, or else the Azure CLI's login."""

import base64
import json
import logging
import os
import shutil
import subprocess
from dataclasses import dataclass

from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError
from azure.identity import AzureCliCredential, ClientSecretCredential

from workloads.errors import InputError

INSTALL_CLI = "https://learn.microsoft.com/cli/azure/install-azure-cli"


@dataclass(frozen=True)
class Login:
    user: str
    subscription: str
    subscription_name: str
    credential: TokenCredential

    def object_id(self) -> str:
        """Read from a token, as Pulumi reads it, since looking it up would need rights in the directory."""
        try:
            return _claims(self.credential.get_token("https://management.azure.com/.default").token)["oid"]
        except AzureError as error:
            raise InputError(f"cannot sign in to Azure: {str(error).splitlines()[0]} Run: az login") from None

    def __str__(self) -> str:
        return f"{self.user}, in the subscription {self.subscription_name} ({self.subscription})"


def current_login(wanted_subscription: str | None = None) -> Login:
    """Never through Azure's default chain, which probes the cloud's metadata address."""
    logging.getLogger("azure.identity").setLevel(logging.ERROR)  # it would log what it also raises
    names = ["ARM_TENANT_ID", "ARM_CLIENT_ID", "ARM_CLIENT_SECRET", "ARM_SUBSCRIPTION_ID"]
    tenant, client, secret, subscription = (os.environ.get(name, "") for name in names)
    if tenant and client and secret and subscription:
        login = Login(client, subscription, "of ARM_SUBSCRIPTION_ID", ClientSecretCredential(tenant, client, secret))
    else:
        login = _of_the_cli(subscription)
    require_subscription(wanted_subscription, login.subscription)
    return login


def require_subscription(wanted: str | None, current: str) -> None:
    if wanted and wanted != current.lower():
        raise InputError(
            f"cluster.subscription is {wanted}, and the login is in {current}. "
            f"Run: az account set --subscription {wanted}"
        )


def principal_type(token: str | None) -> str:
    """Only a token that was issued to a person has scopes."""
    claims = _claims(token or "")
    return "ServicePrincipal" if claims and "scp" not in claims else "User"


def _claims(token: str) -> dict[str, str]:
    parts = token.split(".")
    return json.loads(base64.urlsafe_b64decode(f"{parts[1]}==")) if len(parts) == 3 else {}


def _of_the_cli(subscription: str) -> Login:
    if not (az := shutil.which("az")):
        raise InputError(f"The Azure CLI is not installed. Get it from {INSTALL_CLI}, and run: az login")
    chosen = ["--subscription", subscription] if subscription else []
    shown = subprocess.run([az, "account", "show", "--output", "json", *chosen], capture_output=True, text=True)
    if shown.returncode:
        raise InputError(f"The Azure CLI has no subscription ({shown.stderr.strip()}). Run: az login")
    account = json.loads(shown.stdout)
    credential = AzureCliCredential(tenant_id=account["tenantId"], process_timeout=60)
    return Login(account["user"]["name"], account["id"], account["name"], credential)
