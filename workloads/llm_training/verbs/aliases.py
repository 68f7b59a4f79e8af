"""promote, rollback and aliases."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from workloads.config.placement import LATEST
from workloads.llm_training import display
from workloads.llm_training.app import Json, app, client_at
from workloads.llm_training.flags import PlaceFlags

if TYPE_CHECKING:
    from workloads.client import AliasTarget

AliasName = Annotated[str, Parameter(help="The alias to move. Default: latest.")]


@app.command(sort_key=10)
def promote(
    name: Annotated[str, Parameter(help="The job, or an @alias.")],
    /,
    *,
    alias: AliasName = LATEST,
    flags: PlaceFlags = None,
    json: Json = False,
) -> None:
    """Verify a result, then point an alias at it, whatever the figures say."""
    verified = client_at(flags).promote(name, alias)
    display.console(as_json=json).print(str(verified))
    if json:
        display.print_json(dataclasses.asdict(verified))


@app.command(sort_key=10)
def rollback(alias: AliasName = LATEST, *, flags: PlaceFlags = None, json: Json = False) -> None:
    """Verify the result that an alias had before, and point the alias at it again."""
    target = client_at(flags).rollback(alias)
    display.console(as_json=json).print(f"{target.alias} now points at {target.name}: {target.why}")
    if json:
        display.print_json(_document(target))


@app.command(sort_key=10)
def aliases(*, flags: PlaceFlags = None, json: Json = False) -> None:
    """List the aliases, with who moved each, when and why."""
    targets = client_at(flags).aliases()
    if json:
        display.print_json({"aliases": list(map(_document, targets))})
    elif targets:
        display.show_aliases(targets, display.console())
    else:
        display.console().print("There are no aliases yet.")


def _document(target: "AliasTarget") -> dict[str, Any]:
    return dataclasses.asdict(target) | {"at": target.at and target.at.isoformat(timespec="seconds")}
