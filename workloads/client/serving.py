"""Checks what `serve` and `chat` are given, and runs an endpoint on this machine or reaches one on the cluster."""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workloads.artifacts import hub
from workloads.artifacts.followups import default_result
from workloads.artifacts.results import result_names
from workloads.client.connection import Connection
from workloads.client.destination import Destination
from workloads.client.endpoint import Endpoint
from workloads.client.endpoint import named as endpoint_named
from workloads.config import files
from workloads.config.job import Job
from workloads.errors import InputError, require_extra
from workloads.serving import gateway
from workloads.serving.catalog import Catalog, ServedResult, require_one_base, spec_for
from workloads.serving.engine import EngineSpec
from workloads.serving.local.engine import LocalEngine
from workloads.serving.local.thread import in_a_thread
from workloads.serving.settings import DEFAULT_IDLE_MINUTES, GatewaySettings, key_in, new_key
from workloads.storage.store import open_store

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """An endpoint that has passed the checks."""

    settings: GatewaySettings
    spec: EngineSpec
    results: list[ServedResult]
    """What its names stand for now."""


@dataclass(frozen=True)
class Options:
    """How an endpoint runs, besides what the job's keys say."""

    port: int = 0
    """Its port on this machine. 0 takes a free one."""
    idle_minutes: float = DEFAULT_IDLE_MINUTES
    gpus: int = 1
    """On a cluster: how many GPUs share the model."""
    image: str | None = None
    """On a cluster: vLLM's image, if not its makers'."""
    force: bool = False
    """On a cluster: whether to take the name over from another user."""


def plan(references: Sequence[str], job: Job, destination: Destination, options: Options) -> Plan:
    """Checks that results can share an endpoint, and computes any fingerprint that they lack.

    Args:
        references: Names, aliases, folders or URLs. By default the result that is the latest now.
        job: Says where the endpoint runs.
        destination: That place.
        options: How it runs.

    Raises:
        InputError: There is no such result, or the engine could not serve them all.
    """
    if "" in references:
        raise InputError("a result's name is empty. Is a variable not set?")
    if options.gpus < 1:
        raise InputError("--gpus must be at least 1.")
    key_in(destination.environ)
    if not destination.on_cluster:
        require_extra("train", "torch", "peft")
    store = destination.store
    # By its name: `latest` moves with every job in the store, a colleague's too.
    names = list(dict.fromkeys(references)) or [default_result(store, job, destination.user).name]
    keys = {"results": names, "port": options.port, "idle_minutes": options.idle_minutes}
    keys["store"] = str(job.store) if destination.on_cluster else store.url
    settings = files.validate(GatewaySettings, keys, "serve")
    for name in names if destination.on_cluster else ():
        if Path(name).exists() and name not in result_names(store):
            raise InputError(f"{name} is on this machine, where pods cannot read it. Pass --target local.")
    catalog = Catalog(store, computes=True)
    results = [catalog.read(catalog.locate(name)) for name in names]
    require_one_base(results)
    if destination.on_cluster:
        _require_vllm_support(results[0], destination)
    return Plan(settings, spec_for(results), results)


@contextlib.contextmanager
def serve(references: Sequence[str], job: Job, destination: Destination, options: Options) -> Iterator[Connection]:
    """Yields the connection to an endpoint for some results, once each has been checked.

    On this machine the endpoint ends with the block. On a cluster only the tunnel does. There, a job's name and no
    reference stand for the endpoint that has that name. The arguments are those of `plan`.

    Raises:
        InputError: As for `plan`, or the port is taken.
        JobError: No result passes its check, or the engine cannot start.
    """
    if not destination.on_cluster:
        opened = _on_this_machine(plan(references, job, destination, options), job, destination)
    else:
        from workloads.client import endpoints

        if job.name and not references:
            endpoint = endpoints.reach(job, destination, options.idle_minutes, force=options.force, **_engine(options))
        else:
            settings, spec, _ = plan(references, job, destination, options)
            endpoint = endpoints.start(job, destination, settings, spec, force=options.force, **_engine(options))
        log.info("The endpoint is %s. It runs until: cancel %s", endpoint.name, endpoint.name)
        log.info("Inside the cluster its address is %s", endpoint.url)
        if key_file := endpoint.key_file:
            log.info("Its key is in %s", key_file)
        opened = _through_a_tunnel(endpoint, options.port)
    with opened as connection:
        connection.wait()
        yield connection


def manifests(references: Sequence[str], job: Job, destination: Destination, options: Options) -> list[dict[str, Any]]:
    """Returns the Kubernetes objects that `serve` would create with the same arguments: none on this machine."""
    settings, spec, _ = plan(references, job, destination, options)
    if not destination.on_cluster:
        return []
    from workloads.client import endpoints

    return endpoints.manifests(job, destination, settings, spec, **_engine(options))


class Conversation:
    """A conversation with a result, which starts as its training rows did.

    Args:
        connection: Leads to the endpoint.
        name: The result's name there.
        result: The result.
        system: The system message. By default the one that all of its fingerprint's rows have, if any.

    Attributes:
        system: The system message that is sent, or an empty string.
        continues_text: Whether the result was trained on raw text, and so continues each prompt by itself.
    """

    def __init__(self, connection: Connection, name: str, result: ServedResult, system: str | None = None) -> None:
        stored = result.fingerprint
        self.system = (stored.system if stored else "") if system is None else system
        self.continues_text = not (stored and any(probe.prompt.messages for probe in stored.probes))
        self._connection, self._name = connection, name
        self._turns: list[dict[str, str]] = []

    def ask(self, text: str, **fields: Any) -> Iterator[str]:
        """Yields the answer to `text` as it is written. `fields` are OpenAI's, and decoding is greedy by default."""
        turns = [*self._turns, {"role": "user", "content": text}]
        system = [{"role": "system", "content": self.system}] if self.system else []
        prompt = {"prompt": text} if self.continues_text else {"messages": [*system, *turns]}
        answer = ""
        for piece in self._connection.stream({"model": self._name, "temperature": 0, **prompt, **fields}):
            answer += piece
            yield piece
        self._turns = [*turns, {"role": "assistant", "content": answer}]

    def clear(self) -> None:
        """Forgets the turns so far."""
        self._turns = []


@contextlib.contextmanager
def chat(
    reference: str | None, job: Job, destination: Destination, system: str | None = None
) -> Iterator[Conversation]:
    """Yields a conversation with a result: through the cluster's endpoint for it, or one on this machine.

    Args:
        reference: A name, an alias, a folder or a URL. By default the latest result.
        job: Says where it runs.
        destination: That place.
        system: The system message, if not that of training.

    Raises:
        InputError: As for `plan`, or no endpoint on the cluster serves the result.
        JobError: The result fails its check.
    """
    if reference and (named := endpoint_named(destination, reference)):
        names = ", ".join(named.settings.results)
        raise InputError(f"{reference} is an endpoint. Give `chat` one of the names that it serves: {names}")
    planned = plan([] if reference is None else [reference], job, destination, Options())
    (name,), (result,) = planned.settings.results, planned.results
    if destination.on_cluster:
        from workloads.client import endpoints

        endpoint, name = endpoints.find(destination, name, result.name)
        opened = _through_a_tunnel(endpoint, 0)
    else:
        opened = _on_this_machine(planned, job, destination)
    with opened as connection:
        connection.wait()
        yield Conversation(connection, name, result, system)


@contextlib.contextmanager
def _on_this_machine(planned: Plan, job: Job, destination: Destination) -> Iterator[Connection]:
    environ, key = destination.store_environ, key_in(destination.environ) or new_key()
    catalog = Catalog(open_store(planned.settings.store, environ, wait_out_outages=False), computes=True)
    engines = functools.partial(LocalEngine, device=job.device, environ=environ)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(in_a_thread(gateway.listening(planned.settings, catalog, engines, key=key)))
        connection = Connection(f"{url}/v1", key)
        if not key_in(destination.environ):
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="tuneyard-key-"))
            print(key, file=file, flush=True)
            connection.key_file = Path(file.name)
        yield connection


@contextlib.contextmanager
def _through_a_tunnel(endpoint: Endpoint, port: int) -> Iterator[Connection]:
    with endpoint.tunnel(port) as url:
        yield Connection(f"{url}/v1", endpoint.key(), endpoint.key_file, endpoint.name)


def _engine(options: Options) -> dict[str, Any]:
    return {"gpus": options.gpus} | ({"image": options.image} if options.image else {})


def _require_vllm_support(result: ServedResult, destination: Destination) -> None:
    """A folder of that name may exist only in the pods."""
    from workloads.client.checks import serving as support

    if hub.is_folder(result.model) and not Path(result.model).is_dir():
        return
    folder = hub.fetch(result.model, result.revision, weights=False, environ=destination.store_environ).folder
    job = Job.thaw({"method": "sft" if result.full_weights else "lora"})
    described = support.describe(job, json.loads((folder / "config.json").read_bytes()), kinds=())
    if not described.supported:
        raise InputError(f"{result.name} cannot be served on the cluster. {described.summary}")
