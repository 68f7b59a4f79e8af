"""What the command line prints. Text from users, data and servers is never read as markup."""

import contextlib
import json
import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console

if TYPE_CHECKING:
    from workloads.client import Status

# In a pipe or a CI log, a line this often stands in for the bar.
PLAIN_PROGRESS_SECONDS = 10


def console(*, as_json: bool = False) -> Console:
    """For people. With --json it is standard error, which leaves standard output to the one document."""
    return Console(stderr=as_json, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


class Notices(logging.Handler):
    """Shows what the library logs, such as why it is waiting."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console(as_json=True).print(
            f"{'warning: ' * warning}{record.getMessage()}", style="yellow" if warning else None
        )


@contextlib.contextmanager
def following(out: Console) -> Iterator[Callable[["Status"], None]]:
    """Gives a function that shows each status: new notes and verdicts as lines, and training as a bar."""
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(BarColumn(20), TextColumn("{task.description}", markup=False), console=out, transient=True)
    task = bar.add_task("", visible=False)
    notes: list[str] = []
    verdict, printed_at = "", float("-inf")

    def show(status: "Status") -> None:
        nonlocal notes, verdict, printed_at
        for note in status.notes[len(notes) :] if status.notes[: len(notes)] == notes else status.notes:
            out.print(note)
        notes = status.notes
        if steps := status.progress:
            bar.update(task, description=status.verdict, completed=steps["step"], total=steps["steps"], visible=True)
            if not out.is_terminal and time.monotonic() - printed_at > PLAIN_PROGRESS_SECONDS:
                out.print(status.verdict)
                printed_at = time.monotonic()
        else:
            bar.update(task, visible=False)
            if status.verdict != verdict and not status.state.final:
                out.print(
                    status.verdict if status.state == "running" else f"{status.state}: {status.verdict}", style="dim"
                )
        verdict = status.verdict

    with bar if out.is_terminal else contextlib.nullcontext():
        yield show


def show_status(status: "Status", out: Console) -> None:
    colour = {"succeeded": "green", "failed": "red"}.get(status.state)
    out.print(f"{status.name} {status.state}: {status.verdict}", style=colour)
    if status.eval_loss:
        out.print("Held-out loss: {before:.3f} before, {after:.3f} after".format(**status.eval_loss))
    if status.adapter:
        out.print(f"Adapter: {status.adapter}")


def show_answers(status: "Status", out: Console) -> None:
    for answer in status.answers:
        out.print()
        for label, style in {"prompt": "bold", "before": "red", "after": "green", "expected": "dim"}.items():
            text = " ".join(answer[label].split())
            # A prompt's end is what differs from row to row.
            short = (
                f"…{text[-200:]}"
                if label == "prompt" and len(text) > 200
                else textwrap.shorten(text, 400, placeholder="…")
            )
            out.print(f"  {label:>8}  {''.join(filter(str.isprintable, short))}", style=style)
    if status.answers:
        out.print()


def show_jobs(statuses: list["Status"], latest: str | None, out: Console) -> None:
    from rich.table import Column, Table

    if not statuses:
        out.print("There are no jobs yet.")
        return
    fixed = [Column(title, no_wrap=True) for title in ("NAME", "STATE", "SUBMITTED")]
    table = Table(*fixed, "DETAIL", box=None, pad_edge=False)
    for status in statuses:
        loss = "loss {before:.3f} to {after:.3f}".format(**status.eval_loss) if status.eval_loss else None
        detail = (loss or status.verdict.partition("\n")[0]) + (", latest" if status.name == latest else "")
        table.add_row(status.name, status.state, f"{status.created.astimezone():%m-%d %H:%M}", detail)
    out.print(table, soft_wrap=False, width=None if out.is_terminal else 1000, crop=False)
