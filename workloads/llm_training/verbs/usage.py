"""usage."""

import csv as csv_format
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from rich.console import Console

from workloads.errors import InputError
from workloads.llm_training import display
from workloads.llm_training.app import Json, app
from workloads.llm_training.terminal import printable

if TYPE_CHECKING:
    from workloads.client.usage import Usage, UsageRow

COLUMNS = (
    *("type", "team", "user", "job", "kind", "pool"),
    *("gpu_hours", "dollars", "unpriced_gpu_hours", "budget", "estimated"),
)


@app.command(sort_key=8)
def usage(
    store: Annotated[str | None, Parameter(help="The URL of a usage store. Default: the platform's.")] = None,
    /,
    *,
    since: Annotated[str | None, Parameter(help="The first day, as in 2026-03-01. Default: the month's.")] = None,
    until: Annotated[str | None, Parameter(help="The last day, as in 2026-03-31. Default: today.")] = None,
    by: Annotated[Literal["team", "user", "job"], Parameter(help="What each row sums up. Default: team.")] = "team",
    csv: Annotated[bool, Parameter(help="Print CSV, and all else on standard error.", negative=())] = False,
    json: Json = False,
) -> None:
    """Report GPU hours and dollars by team, user or job, with idle node time apart."""
    from workloads.client import Client
    from workloads.config import record

    if csv and json:
        raise InputError("--csv and --json both print to standard output. Choose one.")
    # The report covers all of the caller's teams, so they need not choose one.
    anywhere = {"namespace": platform.namespace} if (platform := record.load()) else {}
    found = Client({"name": None, **anywhere}).usage(since=since, until=until, by=by, store=store)
    out = display.console(as_json=csv or json)
    if json:
        display.print_json(found.to_json())
    elif csv:
        _print_csv(found)
    else:
        _show(found, out)
    for note in found.notes:
        out.print(note, style="yellow")


def _show(found: "Usage", out: Console) -> None:
    from workloads.client.usage import GROUPINGS

    keys, has_budgets = GROUPINGS[found.by], any(row.budget is not None for row in found.rows)
    period = f"{found.since} to {found.until}, UTC"
    out.print(f"{period}:" if found.rows else f"No job was admitted from {period}.")
    if found.rows:
        titles = [*map(str.upper, keys), "GPU HOURS", "COST", "BUDGET"]
        rows = [[*(getattr(row, key) or "-" for key in keys), *_figures([row]), _budget(row)] for row in found.rows]
        if len(rows) > 1:
            rows.append(["TOTAL", *([""] * len(keys[1:])), *_figures(found.rows), ""])
        shown = slice(None if has_budgets else -1)
        display.show_table(titles[shown], [row[shown] for row in rows], out)
    if any(row.estimated for row in found.rows):
        out.print("~ The controller was down for part of this, and the cluster had kept no exact time.", style="dim")
    if found.idle:
        out.print()
        idle = [(each.pool, f"{each.gpu_hours:,.2f}", _dollars(each.dollars)) for each in found.idle]
        display.show_table(("IDLE IN POOL", "GPU HOURS", "COST"), idle, out)


def _figures(rows: Sequence["UsageRow"]) -> tuple[str, str]:
    """Returns the GPU hours and the cost of `rows` together."""
    priced = [row.dollars for row in rows if row.dollars is not None]
    about = "~" if any(row.estimated for row in rows) else ""
    at_least = "at least " if priced and any(row.unpriced_gpu_hours for row in rows) else ""
    return f"{about}{sum(row.gpu_hours for row in rows):,.2f}", at_least + _dollars(sum(priced) if priced else None)


def _dollars(dollars: float | None) -> str:
    from workloads.artifacts.cost import money

    return "-" if dollars is None else money(dollars)


def _budget(row: "UsageRow") -> str:
    if not row.budget:
        return _dollars(row.budget)
    # Rounded down, so that 100% means that the queue is held.
    return f"{int(100 * (row.dollars or 0) / row.budget)}% of {_dollars(row.budget)}"


def _print_csv(found: "Usage") -> None:
    rows = [{"type": "admitted", **vars(row)} for row in found.rows]
    rows += [{"type": "idle", **vars(idle)} for idle in found.idle or []]
    # All text is quoted, since some spreadsheets also split a line at semicolons.
    writer = csv_format.DictWriter(sys.stdout, COLUMNS, quoting=csv_format.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, even in quotes. An apostrophe in front keeps it text."""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return round(value, 4) if isinstance(value, float) else value
