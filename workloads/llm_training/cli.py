"""`python -m workloads.llm_training VERB`: parse, call the client, print."""

import dataclasses
import functools
import logging
import os
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import BaseModel

from workloads import files
from workloads.errors import InputError, TuneyardError
from workloads.llm_training import display
from workloads.llm_training.flags import JobFlags, PlaceFlags, PlacementFlags, SourceFlags, given

if TYPE_CHECKING:
    from workloads.client import Client, Run, Status

PROGRAM = "python -m workloads.llm_training"
INTERRUPTED = 128 + signal.SIGINT

JobFile = Annotated[Path | None, Parameter(help="A job file. Each of its keys is also a flag.")]
Name = Annotated[str | None, Parameter(help="The job. By default the newest.")]
Json = Annotated[bool, Parameter(help="Print one JSON document, and all else on standard error.", negative=())]

app = App(
    name=PROGRAM,
    help="Fine-tune a language model on a cluster or on this machine, and verify the result.",
    default_parameter=Parameter(negative_iterable=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
    version_flags=[],
    suppress_keyboard_interrupt=False,
)


def main(arguments: list[str]) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("workloads").addHandler(display.Notices())
    logging.getLogger("workloads").setLevel(logging.INFO)
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        failure: TuneyardError = InputError(str(error))
    except TuneyardError as error:
        failure = error
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `convert | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    display.console(as_json=True).print(f"error: {failure}", style="red")
    if "--json" in arguments:
        display.print_json({"error": str(failure)})
    return failure.exit_status


@app.command(sort_key=0)
def submit(
    file: JobFile = None,
    /,
    *,
    flags: JobFlags = None,
    detach: Annotated[bool, Parameter(help="Return once it is submitted.", negative=())] = False,
    dry_run: Annotated[bool, Parameter(help="Print what it would create, and change nothing.", negative=())] = False,
    json: Json = False,
) -> int:
    """Check a job, run it, follow it and verify its result. The same name again resumes."""
    client, out = _client(flags, file, attached=not detach), display.console(as_json=json or dry_run)
    out.print(f"Running on {client.where}", style="bold")
    if dry_run:
        _print_manifests(client.manifests(), json)
        return 0
    from workloads.llm_training import findings

    checked = client.prepare()
    out.print(checked.summary)
    if checked.findings:
        findings.show(checked.findings, out, brief=True)
    run = client.start(checked)
    if detach:
        out.print(f"Submitted. Follow it with: {_way_back(run, flags, file, client)}")
        if json:
            display.print_json(run.status().to_json())
        return 0
    try:
        return _follow(run.wait, json)
    except KeyboardInterrupt:
        if client.job.target == "local":
            run.cancel()
            out.print(f"Stopped. To resume from the last checkpoint, run the same command with --name {run.name}")
        else:
            out.print(f"Detached; the job goes on. Follow it with: {_way_back(run, flags, file, client)}")
        return INTERRUPTED


@app.command(sort_key=1)
def check(file: JobFile = None, /, *, flags: JobFlags = None, json: Json = False) -> None:
    """Run submit's checks alone: data, tokens, model access, memory and queue."""
    from workloads.llm_training import findings

    found = _client(flags, file).check()
    if found:
        findings.show(found, display.console(as_json=json), brief=False)
    else:
        display.console(as_json=json).print("The cluster would take the job.")
    if json:
        display.print_json(found.to_json() if found else {})


@app.command(sort_key=2)
def convert(
    data: Annotated[str, Parameter(help="A file, a folder or a URL.")], /, *, flags: SourceFlags = None
) -> None:
    """Print the rows as the trainer reads them, as JSON Lines in OpenAI's form."""
    import json
    import shutil
    import tempfile

    from workloads.data import reading, sources
    from workloads.job.source import Source

    source = files.validate(Source, given(flags), "the flags")
    # The rows wait in a file, so that a fault in the last one leaves no output that looks complete.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as rows:
        path = sources.fetch(data, Path(scratch), source=source)
        warn = logging.getLogger("workloads").warning
        for conversation in reading.conversations(path, source, name=sources.shown(data), warn=warn):
            rows.write(json.dumps(conversation.to_json(), ensure_ascii=False).encode() + b"\n")
        rows.seek(0)
        shutil.copyfileobj(rows, sys.stdout.buffer)
        sys.stdout.flush()


@app.command(sort_key=3)
def status(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> None:
    """Say what a job is doing or waiting for, or why it ended."""
    found = _client(flags).run(name).status()
    if json:
        display.print_json(found.to_json())
    else:
        display.show_status(found, display.console())


@app.command(name="list", sort_key=4)
def list_(*, flags: PlaceFlags = None, json: Json = False) -> None:
    """List the jobs, newest first, and each queue's GPUs."""
    client = _client(flags)
    statuses, latest, queues = client.statuses(), client.latest(), client.queues()
    if json:
        jobs = [found.to_json() for found in statuses]
        display.print_json({"jobs": jobs, "latest": latest, "queues": [dataclasses.asdict(queue) for queue in queues]})
    else:
        display.show_jobs(statuses, latest, display.console())
        display.show_queues(queues, display.console())


@app.command(sort_key=5)
def logs(
    name: Name = None,
    /,
    *,
    flags: PlaceFlags = None,
    follow: Annotated[bool, Parameter(alias="-f", help="Go on until the job ends.", negative=())] = False,
) -> None:
    """Print a job's log, also after its pods are gone."""
    for line in _client(flags).run(name).logs(follow=follow):
        print(line, flush=follow)


@app.command(sort_key=6)
def wait(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> int:
    """Follow a job to its end, and exit as submit would."""
    return _follow(functools.partial(_client(flags).wait, name), json)


@app.command(sort_key=7)
def cancel(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> None:
    """Stop a job. Its checkpoints stay, so the same name resumes."""
    run = _client(flags).run(name)
    run.cancel()
    status(run.name, flags=flags, json=json)


@app.command(sort_key=8)
def delete(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> None:
    """Stop a job and remove its cluster objects. Nothing in the store is removed."""
    run = _client(flags).run(name)
    run.delete()
    display.console(as_json=json).print(f"Deleted {run.name}. Its files in the store are kept.")
    if json:
        display.print_json({"name": run.name})


@app.command(sort_key=9)
def verify(
    adapter: Annotated[str | None, Parameter(help="A job's name, or a folder or URL. By default the latest.")] = None,
    /,
    *,
    model: Annotated[str | None, Parameter(help="The base model, if not the one that the adapter names.")] = None,
    deep: Annotated[bool, Parameter(help="Also load it with plain PEFT. Needs torch.", negative=())] = False,
    flags: PlaceFlags = None,
    json: Json = False,
) -> None:
    """Verify a stored result, or any PEFT adapter."""
    verified = _client(flags).verify(adapter, model=model, deep=deep)
    display.console(as_json=json).print(str(verified))
    if json:
        display.print_json(dataclasses.asdict(verified))


@app.command(sort_key=10)
def promote(
    name: Annotated[str, Parameter(help="The job.")], /, *, flags: PlaceFlags = None, json: Json = False
) -> None:
    """Verify a result, then point latest.txt at it. This is also the rollback."""
    verified = _client(flags).promote(name)
    display.console(as_json=json).print(f"{verified}\nlatest.txt now points at it")
    if json:
        display.print_json(dataclasses.asdict(verified))


@app.command(sort_key=11)
def connect(
    *,
    context: Annotated[str | None, Parameter(help="The kube context. By default the current one.")] = None,
    namespace: Annotated[str | None, Parameter(help="The platform's namespace. By default ray.")] = None,
    json: Json = False,
) -> None:
    """Fetch a platform's record into .tuneyard/, so that commands in this folder go to that platform."""
    from workloads import client

    found = client.connect(context, namespace)
    display.show_platform(found, display.console(as_json=json))
    if json:
        display.print_json(found.model_dump(mode="json"))


@app.command(sort_key=12)
def smoke(file: JobFile = None, /, *, flags: PlacementFlags = None, json: Json = False) -> None:
    """Prove a platform: each worker reports its device, multiplies, all-reduces and writes to the store."""
    client, out = _client(flags, file, attached=True), display.console(as_json=json)
    out.print(f"Running on {client.where}", style="bold")
    with display.following(out) as show:
        reports = client.smoke(show)
    display.show_smoke(reports, out)
    if json:
        display.print_json({"state": "succeeded", "workers": reports})


def _client(flags: BaseModel | None, file: Path | None = None, *, attached: bool = False) -> "Client":
    from workloads.client import Client

    return Client(given(flags), file=file, attached=attached)


def _follow(wait: Callable[[Callable[["Status"], None]], "Status"], as_json: bool) -> int:
    out = display.console(as_json=as_json)
    with display.following(out) as show:
        last = wait(show)
    display.show_answers(last, out)
    display.show_status(last, display.console(as_json=as_json or last.exit_status != 0))
    if as_json:
        display.print_json(last.to_json())
    return last.exit_status


def _way_back(run: "Run", flags: BaseModel | None, file: Path | None, client: "Client") -> str:
    """The `wait` command, with whichever flags it needs to find the job again."""
    chosen = given(flags).keys() | (files.read_yaml(file).keys() if file else set())
    place = [
        f"--{key.replace('_', '-')}={getattr(client.job, key)}"
        for key in ("target", "context", "namespace", "store", "store_secret")
        if key in chosen
    ]
    return f"{PROGRAM} {shlex.join(['wait', run.name, *place])}"


def _print_manifests(manifests: list[dict[str, Any]], as_json: bool) -> None:
    import yaml

    if as_json:
        display.print_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    elif manifests:
        # PyYAML writes YAML 1.1, as Kubernetes reads it: there an unquoted `no` or `on` would be a boolean.
        yaml.dump_all(manifests, sys.stdout, getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False)
    else:
        display.console(as_json=True).print("A job on this machine has no manifests. `check` tests its settings.")
