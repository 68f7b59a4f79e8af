"""Applies the AKS stacks with `terraform test`, whose mocks answer as those of the Pulumi program do."""

import json
from dataclasses import dataclass

from tests.infra.program.mocks import DEPLOYER, ISSUER, JOB_CLIENT, JOB_PRINCIPAL, KUBELET, SUBSCRIPTION

_ID = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/mock/providers"

AZURE = f"""
mock_provider "azurerm" {{
  mock_data "azurerm_client_config" {{
    defaults = {{ subscription_id = "{SUBSCRIPTION}", tenant_id = "{SUBSCRIPTION}", object_id = "{DEPLOYER.upper()}" }}
  }}
  mock_resource "azurerm_storage_account" {{
    defaults = {{ id = "{_ID}/Microsoft.Storage/storageAccounts/mock" }}
  }}
  mock_resource "azurerm_user_assigned_identity" {{
    defaults = {{
      id           = "{_ID}/Microsoft.ManagedIdentity/userAssignedIdentities/mock"
      client_id    = "{JOB_CLIENT}"
      principal_id = "{JOB_PRINCIPAL}"
    }}
  }}
  mock_resource "azurerm_kubernetes_cluster" {{
    defaults = {{
      id                    = "{_ID}/Microsoft.ContainerService/managedClusters/mock"
      oidc_issuer_url       = "{ISSUER}"
      kubelet_identity      = {{ object_id = "{KUBELET}" }}
      kube_config_raw       = "asks for a device code"
      kube_admin_config_raw = "has a certificate"
    }}
  }}
}}
"""
CLUSTER = 'mock_provider "helm" {}\nmock_provider "kubernetes" {}\n'


@dataclass
class Applied:
    resources: list
    outputs: dict

    def of(self, kind):
        return [resource["values"] for resource in self.resources if resource["type"] == kind]

    def needs(self, address):
        """All that it waits for, however indirectly."""
        return next(set(resource["depends_on"]) for resource in self.resources if resource["address"] == address)


def terraform_test(project, stack, text, **options):
    (project.out / stack / "mocked.tftest.hcl").write_text(text)
    return project.terraform("test", "-json", "-verbose", stack=stack, **options)


def apply_mocked(project, stack):
    if stack == "platform":  # a mock fills in a block only where the configuration has one
        empty = {"resource": {"azurerm_kubernetes_cluster": {"cluster": {"kubelet_identity": {}}}}}
        (project.out / stack / "mock_override.tf.json").write_text(json.dumps(empty))
    printed = terraform_test(project, stack, AZURE + (CLUSTER if stack == "platform" else "") + 'run "apply" {}')
    (state,) = [event["test_state"] for event in map(json.loads, printed.splitlines()) if "test_state" in event]
    return Applied(state["root_module"]["resources"], {name: o["value"] for name, o in state["outputs"].items()})
