"""What the command line prints. Text from users, data and servers is never read as markup."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.console import Console

from workloads.artifacts.cost import describe_cost, describe_phases, money
from workloads.data.faults import counted
from workloads.errors import Reason
from workloads.evaluation.formatting import format_score
from workloads.llm_training.terminal import PlainConsole

if TYPE_CHECKING:
    from rich.table import Table

    from workloads.client import AliasTarget, Comparison, Prunable, QueueUse, Status
    from workloads.config.record import Record

# In a pipe or a CI log, a line this often stands in for the bar.
PLAIN_PROGRESS_SECONDS = 10


def console(*, as_json: bool = False) -> Console:
    """Returns the console for people. With `as_json` that is standard error, which leaves standard output to JSON."""
    return PlainConsole(stderr=as_json)


def print_json(document: Any) -> None:
    """Prints `document` as JSON, in which infinity and NaN become null."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2))


def print_manifests(manifests: list[dict[str, Any]], as_json: bool) -> None:
    """Prints `manifests` in a form that kubectl reads: YAML, or JSON with `as_json`."""
    import yaml

    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    elif manifests:
        # PyYAML writes YAML 1.1, as Kubernetes reads it: there an unquoted `no` or `on` would be a boolean.
        yaml.dump_all(manifests, sys.stdout, getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False)
    else:
        console(as_json=True).print("A job on this machine has no manifests. `check` tests its settings.")


class Notices(logging.Handler):
    """Shows what the library logs, such as why it is waiting."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints `record` on standard error."""
        if record.levelno >= logging.WARNING:
            console(as_json=True).print(f"warning: {record.getMessage()}", style="yellow")
        else:
            console(as_json=True).print(record.getMessage())


@contextlib.contextmanager
def following(out: Console) -> Iterator[Callable[["Status"], None]]:
    """Yields a function that shows each status on `out`: new notes and verdicts as lines, and training as a bar."""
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
            due = status.verdict != verdict and time.monotonic() - printed_at > PLAIN_PROGRESS_SECONDS
            if due and not out.is_terminal:
                out.print(status.verdict)
                printed_at = time.monotonic()
        else:
            bar.update(task, visible=False)
            if status.verdict != verdict and not status.state.final:
                out.print(status.verdict, style="dim")
        verdict = status.verdict

    with bar if out.is_terminal else contextlib.nullcontext():
        yield show


def show_status(status: "Status", out: Console) -> None:
    """Prints a job's `status` on `out`: its state, its validation metrics, and where its result and report are."""
    colour = {"succeeded": "green", "failed": "red"}.get(status.state)
    verdict_has_state = status.reason is Reason.PREEMPTED or (status.reason is Reason.CANCELLED and status.ended_by)
    state = "" if verdict_has_state else f"{status.state}: "
    out.print(f"{status.name} {state}{status.verdict}", style=colour)
    if status.metrics.keys() - {"loss"} or (status.metrics and not status.adapter):
        rows = [(name, _figure(pair["before"]), _figure(pair["after"])) for name, pair in status.metrics.items()]
        show_table(("VALIDATION", "BEFORE", "AFTER") if status.adapter else ("METRIC", "BASE", "TUNED"), rows, out)
    elif status.eval_loss:
        out.print("Validation loss: {before:.3f} before, {after:.3f} after".format(**status.eval_loss))
    if status.trials:
        _show_trials(status.trials, out)
    _show_cost(status, out)
    if status.adapter:
        out.print(f"{'Model' if status.full_weights else 'Adapter'}: {status.adapter}")
    if status.report:
        out.print(f"Report: {status.report}")


def show_advice(status: "Status", out: Console) -> None:
    """Prints on `out` what makes the metrics in `status` less trustworthy, and what a server must be told."""
    from workloads.artifacts.results import AnswerCounts
    from workloads.artifacts.serving import Serving

    warnings = AnswerCounts(**status.answer_counts or {}).warnings()
    for line in filter(None, [*warnings, Serving(**status.serving or {}).advice()]):
        out.print(line)


def show_submission(status: "Status", out: Console) -> None:
    """Prints on `out` who submitted the job of `status`, when, and to which queue."""
    if status.owner:
        queue = f" to queue {status.queue}" if status.queue else ""
        out.print(f"Submitted by {status.owner}{queue} at {status.created.astimezone():%Y-%m-%d %H:%M}", style="dim")


def show_answers(status: "Status", out: Console) -> None:
    """Prints on `out` the validation prompts in `status`, with the model's answers before and after training."""
    for answer in status.answers:
        out.print()
        for label, style in {"prompt": "bold", "before": "red", "after": "green", "expected": "dim"}.items():
            text = " ".join(answer[label].split())
            if label == "prompt" and len(text) > 200:
                text = f"…{text[-200:]}"  # its end is what differs from row to row
            elif len(text) > 400:
                text = f"{text[:400]}…"
            out.print(f"  {label:>8}  {text}", style=style)
    if status.answers:
        out.print()


def show_jobs(statuses: list["Status"], latest: Collection[str | None], out: Console) -> None:
    """Prints a row on `out` for each of `statuses`. `latest` has the names that a latest.txt points at."""
    from rich.table import Column, Table

    fixed = [Column(title, no_wrap=True) for title in ("NAME", "STATE", "OWNER", "QUEUE", "GPUS", "AGE")]
    table = Table(*fixed, "DETAIL", box=None, pad_edge=False)
    for status in statuses:
        figures = [
            f"{name} {_figure(pair['before'])} to {_figure(pair['after'])}" for name, pair in status.metrics.items()
        ]
        details = figures or [status.verdict.partition("\n")[0]]
        if status.name in latest:
            details.append("latest")
        submission = (status.owner or "-", status.queue or "-", str(status.gpus or "-"), _age(status.created))
        table.add_row(status.name, status.state, *submission, ", ".join(details))
    _print_table(table, out)


def show_aliases(targets: list["AliasTarget"], out: Console) -> None:
    """Prints a row on `out` for each of the aliases' `targets`."""
    rows = [
        (
            each.alias + (" (whole model)" if each.full_weights else ""),
            each.name,
            each.by or "-",
            f"{each.at.astimezone():%Y-%m-%d %H:%M}" if each.at else "-",
            each.why or "-",
        )
        for each in targets
    ]
    show_table(("ALIAS", "RESULT", "MOVED BY", "WHEN", "WHY"), rows, out)


def show_prunable(runs: list["Prunable"], out: Console) -> None:
    """Prints one row for each run that would be removed."""
    rows = [
        (run.name, run.state, run.owner or "-", _age(run.ended), filesize.decimal(run.size), ", ".join(run.holds))
        for run in runs
    ]
    show_table(("NAME", "STATE", "OWNER", "AGE", "SIZE", "HOLDS"), rows, out)


def show_comparison(comparison: "Comparison", out: Console) -> None:
    """Prints `comparison` on `out`: a column for each run, with its scores and differing settings, then warnings."""
    scores, settings = comparison.score_table(), comparison.settings_table()
    show_table(["", *comparison.names], [[label, *cells] for label, cells in (scores | settings).items()], out)
    if not settings:
        out.print("Their settings are the same.")
    for warning in comparison.warnings:
        out.print(f"warning: {warning}", style="yellow")


def show_queues(queues: list["QueueUse"], out: Console) -> None:
    """Prints each queue's GPUs, if there are queues."""
    if queues:
        out.print()
        rows = [(q.name, q.quota, q.used, q.borrowed, q.free, q.waiting) for q in queues]
        show_table(("QUEUE", "GPUS", "USED", "BORROWED", "FREE", "JOBS WAITING"), rows, out)


def show_platform(record: "Record", out: Console) -> None:
    """Prints on `out` the platform's `record` that `connect` found."""
    out.print(f"Connected to platform {record.name}: context {record.context}, namespace {record.namespace}")
    if record.shared_namespace and record.queues:
        out.print(f"Team: {record.queues[0]}")
    queues = [queue for each in record.each for queue in each.queues]
    out.print(f"Store: {record.store}\nQueues: {', '.join(queues) or 'none'}")
    for pool in record.pools:
        gpus = f"{pool.gpus} x {pool.card.name if pool.card else 'GPU'}" if pool.gpus else "no GPU"
        nodes = counted(pool.max_nodes, "spot node" if pool.spot else "node")
        price = "" if pool.price is None else f", at {money(pool.price)} an hour each"
        out.print(f"Pool {pool.name}: up to {nodes} with {gpus}{price}")


def show_smoke(reports: list[dict[str, Any]], out: Console) -> None:
    """Prints one row for each worker's smoke test report."""
    rows = [
        (
            *(report[key] or "-" for key in ("host", "device", "driver", "torch")),
            "{matmul_tflops:.3g} TFLOPS {precision}".format(**report),
            f"{speed:.3g} GB/s" if (speed := report["all_reduce_gb_per_second"]) else "-",
            "{store_write_ms:.0f} ms".format(**report),
        )
        for report in reports
    ]
    titles = ("WORKER", "HOST", "DEVICE", "DRIVER", "TORCH", "MATMUL", "ALL-REDUCE", "STORE WRITE")
    show_table(titles, [(number, *row) for number, row in enumerate(rows)], out)
    out.print("Every worker passed.", style="green")


def show_table(titles: Sequence[str], rows: Sequence[Sequence[object]], out: Console) -> None:
    """Prints `rows` on `out`, under the columns' `titles`."""
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    _print_table(table, out)


def _show_cost(status: "Status", out: Console) -> None:
    if status.cost:
        label = "Time" if status.cost["dollars"] is None else "Cost"
        out.print(f"{label}{'' if status.state.final else ' so far'}: {describe_cost(status.cost)}")
        if phases := describe_phases(status.phases):
            out.print("Phases: " + ", ".join(f"{name} {taken}" for name, taken in phases.items()), style="dim")


def _show_trials(trials: list[dict[str, Any]], out: Console) -> None:
    rows = [
        (*trial["settings"].values(), trial["steps"], "diverged" if trial["loss"] is None else f"{trial['loss']:.3f}")
        for trial in trials
    ]
    out.print("Candidates, the winner first:")
    show_table((*map(str.upper, trials[0]["settings"]), "STEPS", "LOSS"), rows, out)


def _print_table(table: "Table", out: Console) -> None:
    """In a pipe each row stays on one line."""
    if not out.is_terminal:
        out = PlainConsole(stderr=out.stderr)
        out.width = 1000
    out.print(table, soft_wrap=False)


def _figure(value: float | None) -> str:
    return format_score(value, decimals=3)


def _age(created: datetime) -> str:
    if not created.timestamp():
        return "-"
    seconds = max(0, (datetime.now(UTC) - created).total_seconds())
    unit, size = next((pair for pair in [("d", 86_400), ("h", 3600), ("m", 60)] if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds // size:.0f}{unit}"
