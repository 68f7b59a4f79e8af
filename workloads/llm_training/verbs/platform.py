"""Joining a platform, and testing it."""

import logging
from typing import Annotated

from cyclopts import Parameter

from workloads.errors import InputError
from workloads.llm_training import display
from workloads.llm_training.app import JobFile, Json, app, client_at
from workloads.llm_training.flags import PlacementFlags

log = logging.getLogger(__name__)


@app.command(sort_key=20)
def connect(
    *,
    context: Annotated[str | None, Parameter(help="The kube context. Default: the current one.")] = None,
    namespace: Annotated[str | None, Parameter(help="The platform's namespace. [default: ray]")] = None,
    queue: Annotated[str | None, Parameter(help="If you are in several teams: the one that this folder uses.")] = None,
    json: Json = False,
) -> None:
    """Fetch a platform's record into .tuneyard/, so that commands in this folder go to that platform."""
    from workloads import client

    found = client.connect(context, namespace, queue=queue)
    display.show_platform(found, display.console(as_json=json))
    try:
        found.select()
    except InputError as undecided:
        log.warning("%s", undecided)
    if json:
        display.print_json(found.model_dump(mode="json"))


@app.command(sort_key=21)
def smoke(file: JobFile = None, /, *, flags: PlacementFlags = None, json: Json = False) -> None:
    """Test a platform: each worker reports its device, multiplies, all-reduces and writes to the store."""
    client, out = client_at(flags, file, attached=True), display.console(as_json=json)
    out.print(f"Running on {client.where}", style="bold")
    with display.following(out) as show:
        reports = client.smoke(show)
    display.show_smoke(reports, out)
    if json:
        display.print_json({"state": "succeeded", "workers": reports})
