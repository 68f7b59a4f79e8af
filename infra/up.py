"""`pulumi up` for someone who has never used Pulumi: the programs, a state and a stack are seen to first."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from infra import stack, tools
from infra.login import current_login
from infra.plan import Plan, azure
from infra.program.deployment import platform_name
from workloads.errors import InputError


def up(plan: Plan, say: Callable[[str], None], *, yes: bool) -> None:
    people = None
    if isinstance(resources := plan.site.cluster, azure.Azure):
        login = current_login(resources.subscription)
        say(f"Azure: {login}")
        people = {login.object_id(), *(role.principal for role in resources.roles)}
    for name in ["pulumi", "helm"] if plan.charts else ["pulumi"]:
        if not shutil.which(name, path=stack.search_path()):
            say(f"Installing {name} into this Python environment")
            tools.install(tools.release(name))
    stack.create_local_state()
    if not any(found["current"] for found in stack.stacks()):
        stack.ask("stack", "select", "--create", plan.platform.name)
    if variables := stack.local_state():
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        exports += f' PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))}'
        say(f"Pulumi's state is in {stack.home()}: back it up. To run pulumi yourself, first:\n  export {exports}")
    if (held := platform_name()) not in (None, plan.platform.name):
        raise InputError(
            f'the selected stack holds "{held}", and {plan.file.name} is "{plan.platform.name}". A platform cannot '
            f"be renamed. For a second one, first run: pulumi stack select --create {plan.platform.name}"
        )
    stack.ask("config", "set", "platform", os.path.relpath(plan.file))
    if people:
        _let_go_of_all_but(people)
    stack.run("up", *(["--yes"] if yes else []))
    say("The platform is up. Try it with: python -m workloads.llm_training smoke")


def _let_go_of_all_but(people: set[str]) -> None:
    """Access to the store is protected, so Pulumi would refuse to revoke that of a user who has left the file."""
    for resource in stack.resources():
        is_access = resource["type"] == "azure-native:authorization:RoleAssignment" and resource.get("protect")
        if is_access and resource["inputs"]["principalId"] not in people:
            stack.ask("state", "unprotect", "--yes", resource["urn"])
