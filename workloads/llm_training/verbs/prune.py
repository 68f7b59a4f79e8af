"""prune."""

import sys
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich import filesize

from workloads.data.faults import counted
from workloads.errors import InputError
from workloads.llm_training import display
from workloads.llm_training.app import Json, app, client_at
from workloads.llm_training.flags import PlaceFlags

if TYPE_CHECKING:
    from workloads.client import Prunable


@app.command(sort_key=8)
def prune(
    *,
    older_than: Annotated[float, Parameter(help="How many days ago a run must have ended. Default: 30.")] = 30,
    owner: Annotated[str, Parameter(help='Whose runs: a user, or "all". Default: your own.')] = "me",
    results: Annotated[
        bool, Parameter(help="Also runs with an adapter, a model, predictions or output, and those too.", negative=())
    ] = False,
    yes: Annotated[bool, Parameter(help="Remove them without asking.", negative=())] = False,
    flags: PlaceFlags = None,
    json: Json = False,
) -> None:
    """Remove old runs, with their data copies and checkpoints. It lists them, and asks first."""
    client, out = client_at(flags), display.console(as_json=json)
    runs = client.prunable(older_than_days=older_than, owner=owner, results=results)
    removed = []
    if not runs:
        out.print(f"There is nothing to prune. {_scope(older_than, owner, results)}")
    else:
        display.show_prunable(runs, out)
        out.print(_scope(older_than, owner, results), style="dim")
        if yes or _is_confirmed(runs):
            removed = client.prune(runs)
        out.print(f"Removed {_total(removed)}." if removed else "Nothing was removed.")
    if json:
        display.print_json({"removed": [run.name for run in removed], "bytes": sum(run.size for run in removed)})


def _scope(older_than: float, owner: str, results: bool) -> str:
    """Returns the sentence that says which runs are left alone."""
    kept = ["that an alias, its next rollback, an endpoint or another run needs"]
    if older_than:
        kept.append(f"that ended in the last {older_than:g} days (--older-than)")
    if not results:
        kept.append("that left a result (--results)")
    if owner != "all":
        kept.append("of other users (--owner)")
    return f"It keeps runs {'; '.join(kept)}."


def _is_confirmed(runs: list["Prunable"]) -> bool:
    if not sys.stdin.isatty():
        raise InputError(f"nothing was removed. To remove {_total(runs)} for good, pass --yes.")
    display.console(as_json=True).print(f"Remove {_total(runs)} for good? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _total(runs: list["Prunable"]) -> str:
    return f"{counted(len(runs), 'run')} ({filesize.decimal(sum(run.size for run in runs))})"
