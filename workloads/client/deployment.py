"""Takes a result out of the store: exports it, and checks a server that claims to serve it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from workloads.artifacts.followups import default_result
from workloads.artifacts.reference import ResultReference
from workloads.client import download
from workloads.client.destination import Destination
from workloads.config.placement import Placement
from workloads.errors import InputError
from workloads.serving import endpoint_check, fingerprint
from workloads.serving import export as exports
from workloads.serving.endpoint_check import RefusedError, Server
from workloads.serving.export import Exported, Format, Options
from workloads.serving.fingerprint_gaps import Cause, Comparison, Precision
from workloads.serving.settings import KEY_VARIABLE

log = logging.getLogger(__name__)

MOST_NAMES_SHOWN = 10
_NEXT_STEPS = {
    Cause.BASE_MODEL: "Check that the server has loaded the result under this name, and ignores none of its tensors.",
    Cause.OTHER_WEIGHTS: "Check which adapter and which base model it has loaded, and how they were converted. "
    "If it is meant to run quantized weights, pass --precision quantized.",
    Cause.OTHER_PROMPT: "Check the server's chat template, its default system prompt and its tokenizer.",
}


@dataclass(frozen=True)
class EndpointCheck:
    """Whether a server serves a result."""

    result: str
    """The result's URL."""
    endpoint: str
    served_as: str
    comparison: Comparison
    advice: str | None = None
    """What to do about a server that has not passed."""

    @property
    def passed(self) -> bool:
        """Whether the server serves the result."""
        return self.comparison.passed

    def to_json(self) -> dict[str, Any]:
        """Returns what `verify --endpoint --json` prints."""
        where = {"result": self.result, "endpoint": self.endpoint, "served_as": self.served_as}
        return where | self.comparison.to_json()

    def __str__(self) -> str:
        if self.comparison.is_conclusive:
            return f'Verified: {self.endpoint} serves {self.result} as "{self.served_as}". {self.comparison}'
        if self.passed:
            return f'Not conclusive: {self.endpoint} may serve {self.result} as "{self.served_as}". {self.comparison}'
        return f'{self.endpoint} does not serve {self.result} as "{self.served_as}". {self.comparison} {self.advice}'


def verify_endpoint(
    result: str, url: str, served_as: str | None, precision: Precision, job: Placement, destination: Destination
) -> EndpointCheck:
    """Holds the server at `url` to the fingerprint of `result`. `Client.verify_endpoint` describes the rest."""
    if precision not in get_args(Precision):
        raise InputError(f'there is no precision "{precision}". Use {", ".join(get_args(Precision))}.')
    server = Server(url, destination.environ.get(KEY_VARIABLE))
    reference = _find(result, job, destination)
    own_name = reference.manifest.name if reference.manifest else Path(reference.url).name
    expected = fingerprint.obtain(reference, destination.store)
    rows = "validation rows" if expected.has_users_rows else "prompts of Tuneyard's own"
    log.info("Sending %d %s to %s", len(expected.probes), rows, server.url)
    name = served_as or _name_on(server, [result, result.removeprefix("@"), own_name])
    comparison = endpoint_check.check(expected, server, name, precision=precision)
    advice = _NEXT_STEPS[comparison.cause] if comparison.cause else None
    if comparison.cause is Cause.OTHER_PROMPT and reference.manifest:
        advice = reference.manifest.serving.advice() or advice
    return EndpointCheck(reference.url, server.url, name, comparison, advice)


def export(
    result: str, format: Format, out: Path, options: Options, job: Placement, destination: Destination
) -> Exported:
    """Exports `result` into the folder `out`, which stays empty after any error. `Client.export` describes the rest."""
    reference = _find(result, job, destination)
    with download.filling(out, "--out") as scratch:
        return exports.export(reference, destination.store, format, scratch, options)


def _find(result: str, job: Placement, destination: Destination) -> ResultReference:
    store = destination.store
    return ResultReference.find(store, result or default_result(store, job, destination.user).url)


def _name_on(server: Server, wanted: list[str]) -> str:
    """Returns the name under which the server should have the result: one of `wanted`, or else its only model's."""
    listed = server.models()
    # Ollama adds a tag.
    names = [name for each in filter(None, wanted) for name in (each, f"{each}:latest") if name in listed]
    if not names and len(listed) > 1:
        shown = ", ".join(listed[:MOST_NAMES_SHOWN]) + (" and more" if len(listed) > MOST_NAMES_SHOWN else "")
        raise RefusedError(f'{server.url} has no model "{wanted[-1]}". Name one with --served-as: {shown}.')
    return [*names, *listed, wanted[-1]][0]
