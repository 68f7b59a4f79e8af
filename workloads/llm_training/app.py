"""What all verbs share: the parser, common parameters, and starting and following a job."""

import shlex
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter
from pydantic import BaseModel

from workloads.config import files
from workloads.llm_training import display
from workloads.llm_training.flags import given
from workloads.storage.schemes import is_url

if TYPE_CHECKING:
    from workloads.client import Client, Run, Status

PROGRAM = "tuneyard"
INTERRUPTED = 128 + signal.SIGINT

JobFile = Annotated[Path | None, Parameter(help="A job file. Each of its keys is also a flag.")]
Name = Annotated[str | None, Parameter(help="The job, or an @alias. Default: JOB_NAME, or else your newest job.")]
Json = Annotated[bool, Parameter(help="Print one JSON document, and all else on standard error.", negative=())]
Detach = Annotated[bool, Parameter(help="Return once it is submitted.", negative=())]
Force = Annotated[bool, Parameter(help="Take the name over from a live job, or from another user.", negative=())]
DryRun = Annotated[bool, Parameter(help="Print what it would create, and change nothing.", negative=())]

app = App(
    name=PROGRAM,
    help="Fine-tune a language model on a cluster or on this machine, and verify the result.",
    default_parameter=Parameter(negative_iterable=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
    version_flags=[],
    suppress_keyboard_interrupt=False,
)


def client_of(flags: BaseModel | None, file: Path | None = None, *, attached: bool = False) -> "Client":
    """Returns the client for a verb's `flags` and job `file`."""
    from workloads.client import Client

    return Client(given(flags), file=file, attached=attached)


def client_at(flags: BaseModel | None, file: Path | None = None, *, attached: bool = False) -> "Client":
    """Returns `client_of` with the same arguments, but ignores JOB_NAME, which Jenkins also sets."""
    from workloads.client import Client

    return Client(given(flags) | {"name": None}, file=file, attached=attached)


def run_of(flags: BaseModel | None, name: str | None) -> "Run":
    """Returns the run that `name` means, at the place that `flags` name."""
    return (client_at if name else client_of)(flags).run(name)


def follow_or_detach(
    run: "Run",
    client: "Client",
    flags: BaseModel | None,
    file: Path | None = None,
    *,
    detach: bool,
    as_json: bool,
    resumes: bool = True,
    wait: Callable[[Callable[["Status"], None]], "Status"] | None = None,
) -> int:
    """Follows a job that a verb has started, or says how to follow it later.

    Args:
        run: The job.
        client: The client that started it.
        flags: The verb's flags, for the command that finds the job again.
        file: The verb's job file, likewise.
        detach: Whether to return at once.
        as_json: Whether to print the last status as JSON.
        resumes: Whether the job can resume after Ctrl-C.
        wait: Stands in for `run.wait`.

    Returns:
        The exit status.
    """
    out, wait_command = display.console(as_json=as_json), _wait_command(run, flags, file, client)
    if detach:
        out.print(f"Submitted. Follow it with: {wait_command}")
        if as_json:
            display.print_json(run.status().to_json())
        return 0
    try:
        return follow_to_end(wait or run.wait, as_json)
    except KeyboardInterrupt:
        if not client.job.launcher.on_cluster:
            run.cancel()
            again = f" To go on from what it has saved, run the same command with --name {run.name}"
            out.print(f"Stopped.{again if resumes else ''}")
        else:
            out.print(f"Detached; the job goes on. Follow it with: {wait_command}")
        return INTERRUPTED


def follow_to_end(wait: Callable[[Callable[["Status"], None]], "Status"], as_json: bool) -> int:
    """Shows each status that `wait` reports, then the outcome, and returns the exit status."""
    out = display.console(as_json=as_json)
    with display.following(out) as show:
        last = wait(show)
    display.show_answers(last, out)
    outcome = display.console(as_json=as_json or last.exit_status != 0)
    display.show_status(last, outcome)
    if last.report and is_url(last.report):
        outcome.print(f"`download {last.name}` copies the report to this machine.", style="dim")
    if as_json:
        display.print_json(last.to_json())
    return last.exit_status


def _wait_command(run: "Run", flags: BaseModel | None, file: Path | None, client: "Client") -> str:
    """Returns the `wait` command, with whichever flags it needs to find the job again."""
    chosen = given(flags).keys() | (files.read_yaml(file).keys() if file else set())
    if "runtime" in chosen:
        chosen.add("target")
    if "queue" in chosen and client.job.launcher.on_cluster:  # it may be that of another of the user's teams
        chosen.add("namespace")
    place = [
        f"--{key.replace('_', '-')}={getattr(client.job, key)}"
        for key in ("target", "context", "namespace", "store", "store_secret")
        if key in chosen
    ]
    return f"{PROGRAM} {shlex.join(['wait', run.name, *place])}"
