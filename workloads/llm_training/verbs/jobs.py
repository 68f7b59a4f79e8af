"""Watching and ending jobs and endpoints."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel

from workloads.errors import InputError
from workloads.llm_training import display, endpoint_display
from workloads.llm_training.app import Json, Name, app, client_at, client_of, follow_to_end
from workloads.llm_training.flags import PlaceFlags, given
from workloads.llm_training.terminal import printable

if TYPE_CHECKING:
    from workloads.client import Run
    from workloads.client.endpoint import Endpoint

Names = Annotated[str, Parameter(help="The jobs or endpoints. Default: JOB_NAME, or else your newest job.")]
ForceEnd = Annotated[bool, Parameter(help="End it even if it is another user's.", negative=())]


@app.command(sort_key=3)
def status(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> None:
    """Say what a job or an endpoint is doing or waiting for, or why a job ended."""
    from workloads.client.endpoint import EndpointStatus

    found = _named(flags, name).status()
    if json:
        display.print_json(found.to_json())
    elif isinstance(found, EndpointStatus):
        endpoint_display.show_endpoint(found, display.console())
    else:
        display.show_status(found, display.console())
        display.show_advice(found, display.console())
        display.show_submission(found, display.console())


@app.command(name="list", sort_key=4)
def list_(
    *,
    owner: Annotated[str | None, Parameter(help='Only this user\'s jobs. "me" is you.')] = None,
    queue: Annotated[str | None, Parameter(help="Only the jobs of this queue.")] = None,
    state: Annotated[str | None, Parameter(help="Only the jobs in this state, such as running or failed.")] = None,
    all: Annotated[bool, Parameter(help="Every job. Default: the live ones and the 20 newest.", negative=())] = False,
    flags: PlaceFlags = None,
    json: Json = False,
) -> None:
    """List the recent jobs, newest first, the endpoints, and each queue's GPUs."""
    from workloads.client import Client
    from workloads.client.listing import RECENT

    # The queue also chooses among the caller's teams.
    client = Client(given(flags) | {"name": None} | ({"queue": queue} if queue else {}))
    statuses = client.statuses(owner=owner, queue=queue, state=state, limit=None if all else RECENT)
    queues, latest = client.queues(), {"latest": client.latest(), "latest_model": client.latest(full_weights=True)}
    endpoints = [] if state else client.endpoints(owner=owner, queue=queue)
    if json:
        live = {"jobs": [each.to_json() for each in statuses], "endpoints": [each.to_json() for each in endpoints]}
        display.print_json({**live, **latest, "queues": [dataclasses.asdict(each) for each in queues]})
        return
    out = display.console()
    if statuses:
        display.show_jobs(statuses, latest.values(), out)
    else:
        out.print("No job matches." if owner or queue or state else "There are no jobs yet.")
    if len(statuses) >= RECENT and not all:
        out.print("--all also lists any older jobs.", style="dim")
    endpoint_display.show_endpoints(endpoints, out)
    display.show_queues(queues, out)


@app.command(sort_key=5)
def logs(
    name: Name = None,
    /,
    *,
    flags: PlaceFlags = None,
    follow: Annotated[bool, Parameter(alias="-f", help="Go on until the job ends.", negative=())] = False,
) -> None:
    """Print a job's log, also after its pods are gone, or that of an endpoint's pods."""
    for line in _named(flags, name).logs(follow=follow):
        print(printable(line), flush=follow)


@app.command(sort_key=6)
def wait(name: Name = None, /, *, flags: PlaceFlags = None, json: Json = False) -> int:
    """Follow a job to its end, and exit as submit would."""
    return follow_to_end(functools.partial((client_at if name else client_of)(flags).wait, name), json)


@app.command(sort_key=7)
def cancel(*names: Names, force: ForceEnd = False, flags: PlaceFlags = None, json: Json = False) -> None:
    """Stop jobs or endpoints. A job's checkpoints stay, so submitting the same name resumes."""
    runs, endpoints = _to_end(names, flags, force)
    documents = [_cancel(endpoint, force, json) for endpoint in endpoints]
    for run in runs:
        run.cancel(force=force)
        ended = run.status()
        display.show_status(ended, display.console(as_json=json))
        documents.append(ended.to_json())
    _print_documents(documents, json)


@app.command(sort_key=8)
def delete(*names: Names, force: ForceEnd = False, flags: PlaceFlags = None, json: Json = False) -> None:
    """Stop jobs or endpoints, and remove their objects from the cluster. Their files in the store are kept."""
    runs, endpoints = _to_end(names, flags, force)
    documents = [_cancel(endpoint, force, json) for endpoint in endpoints]
    for run in runs:
        run.delete(force=force)
        display.console(as_json=json).print(f"Deleted {run.name}. Its files in the store are kept.")
        documents.append({"name": run.name})
    _print_documents(documents, json)


def _named(flags: BaseModel | None, name: str | None) -> "Run | Endpoint":
    """A job is looked for first, since the store can tell of one while the cluster is out of reach."""
    client = (client_at if name else client_of)(flags)
    try:
        return client.run(name)
    except InputError:
        if name and (endpoint := client.endpoint(name)):
            return endpoint
        raise


def _to_end(names: tuple[str, ...], flags: BaseModel | None, force: bool) -> tuple[list["Run"], list["Endpoint"]]:
    """All names are checked first, so that a mistake in the last one ends none."""
    client = (client_at if names else client_of)(flags)
    found = {name: client.endpoint(name) for name in names}
    endpoints = list(filter(None, found.values()))
    runs = [client.run(name) for name in found if not found[name]] if names else [client.run(to_end=True)]
    both: list[Run | Endpoint] = [*runs, *endpoints]
    for each in [] if force else both:
        each.require_own()
    return runs, endpoints


def _cancel(endpoint: "Endpoint", force: bool, as_json: bool) -> dict[str, Any]:
    endpoint.cancel(force=force)
    display.console(as_json=as_json).print(f"Cancelled the endpoint {endpoint.name}. Its results are kept.")
    return {"name": endpoint.name, "kind": "endpoint", "state": "cancelled"}


def _print_documents(documents: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        display.print_json({"jobs": documents} if len(documents) > 1 else documents[0])
