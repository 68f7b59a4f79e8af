"""`serve` on a cluster: chooses the endpoint, checks it, and creates or changes it. All checks come first."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from secrets import token_hex
from typing import Any, cast

from workloads.artifacts import aliases
from workloads.artifacts.runs import RunFolder, new_submission_id
from workloads.client import credentials, requirements
from workloads.client.checks import engine as engine_checks
from workloads.client.destination import Destination
from workloads.client.endpoint import Endpoint, key_path, live, named
from workloads.client.endpoint_flags import ENGINE_IMAGE, flags_of
from workloads.config.kinds import Spec
from workloads.config.placement import NO_QUEUE, Placement
from workloads.config.secrets import is_secret
from workloads.errors import InputError, Reason, did_you_mean
from workloads.launchers.kubernetes.api import Object
from workloads.launchers.kubernetes.endpoint import names, preflight
from workloads.launchers.kubernetes.endpoint.lifecycle import Endpoints
from workloads.launchers.kubernetes.endpoint.manifests import (
    EndpointTask,
    code_name,
    engine_template,
    gateway_objects,
    topology,
)
from workloads.launchers.kubernetes.endpoint.summary import Summary, one_way
from workloads.launchers.kubernetes.launcher import ClusterLauncher
from workloads.launchers.kubernetes.topology import Site
from workloads.launchers.task import Task
from workloads.serving import vllm
from workloads.serving.cluster_settings import SETTINGS_FILE, ClusterSettings
from workloads.serving.engine import EngineSpec
from workloads.serving.settings import KEY_VARIABLE, GatewaySettings, key_in, new_key
from workloads.storage.schemes import claim_of

log = logging.getLogger(__name__)

_GATEWAY_MODULE = "workloads.serving.cluster"


@dataclass(frozen=True)
class Draft:
    """An endpoint that has not been created."""

    endpoint: EndpointTask
    summary: Summary
    objects: list[Object]
    """What `serve` creates, with the Deployment first."""
    engine: Object
    """The Job that the gateway creates."""


class _Served(Spec):
    """What an endpoint reads, in the form from which a job's credentials are chosen."""

    references: list[str]

    @property
    def models(self) -> list[str]:
        """The base model and the results."""
        return self.references


def start(
    job: Placement,
    destination: Destination,
    settings: GatewaySettings,
    spec: EngineSpec,
    *,
    gpus: int = 1,
    image: str = ENGINE_IMAGE,
    force: bool = False,
) -> Endpoint:
    """Creates an endpoint, changes the one that is there, or only finds it. It does not wait for the gateway.

    Args:
        job: Where it runs. With no name, an endpoint that has these results is used again, and keeps all of its own
            results and flags.
        destination: That place.
        settings: What it serves.
        spec: The engine that those results need now.
        gpus: How many GPUs share the model.
        image: vLLM's image.
        force: Whether to restart an unchanged endpoint, to replace its key, or to take its name from another user.

    Raises:
        InputError: It could never answer, its name is in use, this machine lacks its key, or its flags would
            change although it was not named.
    """
    name, existing, settings = _chosen(job, destination, settings, force)
    displaced = None
    if existing and existing.owner not in ("", destination.user):
        if not force and set(settings.results) <= set(existing.settings.results):
            log.info("%s belongs to %s, so it stays as it is", name, existing.owner)
            return existing
        if not force:
            existing.require_own("Choose another --name, or take the name over with --force")
        displaced, existing = existing, None
    site = _site(destination)
    flags = flags_of(job, site.record, settings.idle_minutes, gpus, image)
    if not existing:
        _require_no_job(destination, name)
    elif not job.name and set(flags) != set(existing.summary.flags):
        changes = force or set(settings.results) != set(existing.settings.results)
        return _unchanged(existing, flags, changes, "has other flags, which only a command with its --name changes")
    given = key_in(destination.environ)
    key = existing.key() if existing and not (force and given) else given or new_key()
    endpoint_id = existing.id if existing else new_submission_id()
    placement, references = _placement(job, name, gpus), [spec.model, *settings.results]
    task = task_of(placement, destination.environ, references, key, image, endpoint_id, destination.user)
    made = draft(task, site, settings, spec, existing.summary if existing else None, flags)
    if existing and not force and made.summary.digest == existing.summary.digest and _is_whole(destination, existing):
        return existing
    _check(made, destination, site, spec)
    if not (existing or given):
        _keep_key(key_path(destination, name, endpoint_id), key)
    endpoints = Endpoints(destination.api)
    if existing:
        log.info("Changing %s. It was: %s", name, existing.command)
        in_use = [*made.summary.parts, *made.summary.earlier_parts]
        unneeded = [part for part in existing.summary.earlier_parts if part not in in_use]
        return Endpoint(destination, endpoints.change(existing.deployment, made.objects, task.secrets, unneeded))
    with contextlib.ExitStack() as undo:
        undo.callback(key_path(destination, name, endpoint_id).unlink, missing_ok=True)
        if displaced:
            displaced.cancel(force=True)
        deployment = endpoints.create(made.objects, task.secrets)
        undo.pop_all()
    return Endpoint(destination, deployment)


def reach(
    job: Placement,
    destination: Destination,
    idle_minutes: float,
    *,
    gpus: int = 1,
    image: str = ENGINE_IMAGE,
    force: bool = False,
) -> Endpoint:
    """Returns the endpoint that has the name of `job`, for a `serve` with no result. The arguments are as for `start`.

    Raises:
        InputError: There is no such endpoint, or the arguments ask for a change.
    """
    name = str(job.name)
    if not (found := named(destination, name)):
        hint = did_you_mean(name, [each.name for each in live(destination)]) or "."
        fix = f"To start one, name its results: serve RESULT --name {name}"
        raise InputError(f'there is no endpoint "{name}" in namespace {job.namespace}{hint} {fix}', Reason.NOT_FOUND)
    flags = flags_of(job, _site(destination).record, idle_minutes, gpus, image)
    return _unchanged(found, flags, force, "is changed only by a command that names its results")


def manifests(
    job: Placement,
    destination: Destination,
    settings: GatewaySettings,
    spec: EngineSpec,
    *,
    gpus: int = 1,
    image: str = ENGINE_IMAGE,
) -> list[dict[str, Any]]:
    """Returns the objects that `start` would create for a new endpoint, and last the Job that its gateway would.

    The arguments and checks are those of `start`. Without an answer from the cluster, the checks are left out.
    """
    out_of_reach = destination.launcher.probe()
    name = _valid(job.name) if job.name else next(_default_names(settings))
    placement, references, site = _placement(job, name, gpus), [spec.model, *settings.results], _site(destination)
    task = task_of(placement, destination.environ, references, new_key(), image, new_submission_id(), destination.user)
    made = draft(task, site, settings, spec, flags=flags_of(job, site.record, settings.idle_minutes, gpus, image))
    if out_of_reach:
        log.warning("not validated: %s", out_of_reach)
    else:
        _check(made, destination, site, spec)
    return [*made.objects, made.engine]


def find(destination: Destination, reference: str, result: str) -> tuple[Endpoint, str]:
    """Returns an endpoint that answers for a result, the caller's own first, and the name to ask it for.

    Args:
        destination: Where to look.
        reference: The result, as the user named it.
        result: The name of the result that `reference` stands for now.

    Raises:
        InputError: There is none. One that has the result only under another alias does not count, as that may move.
    """
    served = {name: each for each in reversed(_readable(destination)) for name in each.settings.results}
    for name in [reference, result] if aliases.is_alias(reference) else [reference]:
        if name in served:
            return served[name], name
    for name in filter(aliases.is_alias, served):
        if aliases.resolve(destination.store, name).name == result:
            message = f"the endpoint {served[name].name} follows {name}, which points at {result} now. Run: chat {name}"
            raise InputError(message, Reason.NOT_FOUND)
    here = f"`download {result}`, then `chat ./{result} --target local`"
    fix = f"Start one with `serve {reference} --detach`, or load it on this machine: {here}."
    raise InputError(f"no endpoint serves {reference}. {fix}", Reason.NOT_FOUND)


def draft(
    endpoint: EndpointTask,
    site: Site,
    settings: GatewaySettings,
    spec: EngineSpec,
    before: Summary | None = None,
    flags: Sequence[str] = (),
) -> Draft:
    """Returns an endpoint's objects. It makes no request.

    Args:
        endpoint: The endpoint, whose task has no files yet.
        site: What is known of the cluster.
        settings: What it serves.
        spec: The engine that it starts with.
        before: The summary of the revision that this one replaces.
        flags: The flags of its `serve`.
    """
    task, placement = endpoint.task, endpoint.task.placement
    told = ClusterSettings(
        name=task.name,
        id=task.submission,
        namespace=placement.namespace,
        gateway=settings.model_copy(update={"host": "0.0.0.0", "port": names.GATEWAY_PORT}),
        engine_template=engine_template(endpoint, site),
        gpus=placement.workers,
        startup_minutes=placement.startup_minutes,
    )
    given = [told.model_dump(), placement.model_dump(exclude={"context"}), list(endpoint.secrets)]
    told.revision = token_hex(4)
    summary = Summary(
        revision=told.revision,
        digest=hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest(),
        key_check=one_way(task.secrets[KEY_VARIABLE], task.submission),
        settings=told.gateway.model_dump(),
        model=spec.model,
        queue=None if placement.queue == NO_QUEUE else placement.queue,
        gpus=placement.workers,
        pool=pool.name if (pool := topology(task, site).pool) else None,
        flags=list(flags),
        parts=[("ConfigMap", code_name(task.name, told.revision)), *(("Secret", name) for name in endpoint.secrets)],
        earlier_parts=before.parts if before else [],
    )
    endpoint = replace(endpoint, task=replace(task, files={SETTINGS_FILE: told.model_dump_json(indent=2).encode()}))
    return Draft(endpoint, summary, gateway_objects(endpoint, site, summary), told.engine_job(spec))


def task_of(
    placement: Placement,
    environ: Mapping[str, str],
    references: list[str],
    key: str,
    image: str,
    endpoint_id: str,
    owner: str,
) -> EndpointTask:
    """Returns an endpoint's task, with each credential in a Secret. The engine gets neither `key` nor the store's.

    Args:
        placement: The endpoint's name and place. Its `workers` are the engine's GPUs.
        environ: The user's variables, from which credentials are taken.
        references: The base model and the results.
        key: The API key.
        image: vLLM's image.
        endpoint_id: 16 hexadecimal digits that stay the same for the endpoint's life.
        owner: Who starts it.
    """
    served = _Served(job=placement, references=references)
    hidden = {name: value for name, value in placement.env.items() if is_secret(name, value)}
    changes = {
        "env": {name: value for name, value in placement.env.items() if name not in hidden},
        "volumes": sorted({*placement.volumes, *filter(None, map(claim_of, references))}),
        # These are for training.
        "requirements": [],
        "max_hours": None,
    }
    task = Task(
        str(placement.name),
        ("python", "-m", _GATEWAY_MODULE),
        {},
        placement.model_copy(update=changes),
        requirements.of_a_gateway(),
        credentials.store_keys(served, environ) | {KEY_VARIABLE: key},
        submission=endpoint_id,
        owner=owner,
    )
    hidden.pop(KEY_VARIABLE, None)
    shared = hidden | credentials.hub_token(served, environ) | {vllm.KEY_VARIABLE: new_key()}
    return EndpointTask(task, _GATEWAY_MODULE, image, vllm.ENVIRON, placement.volumes, vllm.KEY_VARIABLE, shared)


def _chosen(
    job: Placement, destination: Destination, settings: GatewaySettings, force: bool
) -> tuple[str, Endpoint | None, GatewaySettings]:
    """Returns the endpoint's name, the endpoint if it exists, and what it is to serve."""
    if job.name:
        return _valid(job.name), named(destination, job.name), settings
    wanted = set(settings.results)
    in_the_queue = [each for each in _readable(destination) if (each.summary.queue or NO_QUEUE) == job.queue]
    own = [each for each in in_the_queue if each.owner == destination.user]
    for endpoint in own:
        if wanted <= set(endpoint.settings.results):
            return endpoint.name, endpoint, settings.model_copy(update={"results": endpoint.settings.results})
    for endpoint in own:
        if wanted > set(endpoint.settings.results):
            return endpoint.name, endpoint, settings
    given = key_in(destination.environ)
    for endpoint in in_the_queue:  # a colleague's, for someone who was given its key
        if given and not force and wanted <= set(endpoint.settings.results) and endpoint.accepts(given):
            return endpoint.name, endpoint, settings
    return next(name for name in _default_names(settings) if not named(destination, name)), None, settings


def _unchanged(endpoint: Endpoint, flags: Sequence[str], changes: bool, rule: str) -> Endpoint:
    """Returns `endpoint`, unless the command `changes` it or has a flag that it lacks. Then `rule` is the error."""
    if changes or not set(flags) <= set(endpoint.summary.flags):
        fix = f"Repeat this one with your change: {endpoint.command}"
        raise InputError(f"the endpoint {endpoint.name} {rule}. {fix}", Reason.NAME_IN_USE)
    return endpoint


def _readable(destination: Destination) -> list[Endpoint]:
    found = []
    for endpoint in live(destination):
        with contextlib.suppress(InputError):  # a later Tuneyard made it
            Summary.of(endpoint.deployment)
            found.append(endpoint)
    return sorted(found, key=lambda endpoint: endpoint.owner != destination.user)


def _default_names(settings: GatewaySettings) -> Iterator[str]:
    last_part = settings.results[0].rstrip("/").rpartition("/")[2]
    stem = f"serve-{'-'.join(re.findall('[a-z0-9]+', last_part.lower()))}"[: names.LONGEST_NAME - 4].rstrip("-")
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def _placement(job: Placement, name: str, gpus: int) -> Placement:
    return job.placement().model_copy(update={"name": name, "workers": gpus, "workers_per_node": gpus})


def _valid(name: str) -> str:
    if len(name) > names.LONGEST_NAME:
        raise InputError(f'name: "{name}" has {len(name)} characters, and an endpoint\'s may have {names.LONGEST_NAME}')
    return name


def _require_no_job(destination: Destination, name: str) -> None:
    store = destination.readable_store
    if destination.launcher.status(name) or (store and store.list(RunFolder(store, name).key(""), 1)):
        raise InputError(f"{name} is the name of a job. Give the endpoint another --name.", Reason.NAME_IN_USE)


def _keep_key(path: Path, key: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.with_name(".gitignore").write_text("*\n")
    path.touch(0o600)
    path.write_text(key + "\n")


def _is_whole(destination: Destination, endpoint: Endpoint) -> bool:
    """A `serve` that was killed may have left an endpoint without its last part."""
    return not destination.api.lacks("ConfigMap", code_name(endpoint.name, endpoint.summary.revision))


def _check(made: Draft, destination: Destination, site: Site, spec: EngineSpec) -> None:
    task = made.endpoint.task
    engine_checks.require_suitable(topology(task, site), is_the_makers_image=made.endpoint.engine_image == ENGINE_IMAGE)
    warnings = preflight.check(destination.api, task, site, made.objects, made.engine)
    if gpu := destination.launcher.gpu(task.placement):
        engine_checks.require_room(spec, gpu, task.placement.workers, destination.store_environ)
    for warning in [*warnings, *credentials.warnings(_Served(job=task.placement, references=[]), destination.environ)]:
        log.warning(warning)


def _site(destination: Destination) -> Site:
    return cast(ClusterLauncher, destination.launcher).site
