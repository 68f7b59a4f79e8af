"""The settings that evaluate, predict and merge inherit from the result that they are given."""

import contextlib
import logging
import textwrap
from pathlib import Path
from typing import Any, TypeVar

from workloads.artifacts import aliases, fingerprint
from workloads.artifacts.documents import DamagedError
from workloads.artifacts.reference import ResultReference
from workloads.artifacts.results import ResultFolder
from workloads.artifacts.runs import RunFolder
from workloads.config.assessment import file_of
from workloads.config.job import Inference
from workloads.config.kinds import FollowUpSpec
from workloads.config.placement import LATEST, Placement
from workloads.data.example import Wanted
from workloads.errors import InputError
from workloads.storage.store import Store

FollowUp = TypeVar("FollowUp", bound=FollowUpSpec)
log = logging.getLogger(__name__)


def settle(spec: FollowUp, store: Store, user: str = "") -> tuple[FollowUp, Inference, ResultReference]:
    """Applies the result's settings to `spec`, and pins the result, so that a later move of an alias changes nothing.

    Args:
        spec: As the user gave it, or settled already.
        store: Where a result's name is looked up.
        user: Who submits the job.

    Returns:
        The settled spec, its job, and the result.

    Raises:
        InputError: If there is no such result, or it does not suit this kind of job.
    """
    result = ResultReference.find(store, spec.result or default_result(store, spec.job, user).url)
    if not spec.is_settled:
        changes = _for_rows(spec, result, store) if spec.reads_rows else {"job": _for_merging(spec, result)}
        spec = spec.model_copy(update=changes | {"result": result.url, "is_settled": True})
    return spec, spec.job, result


def default_result(store: Store, job: Placement, user: str) -> ResultFolder:
    """Returns the result for a command that was given none: the latest one.

    Args:
        store: Where to look.
        job: Says which queue the command is for.
        user: Who gave the command.

    Raises:
        InputError: If there is no result yet, or on a cluster if the latest is another user's, from another queue.
    """
    result = aliases.resolve(store, LATEST)
    if not result.full_weights and (model := aliases.Alias(store, LATEST, full_weights=True).result()):
        log.info(
            "Taking the latest adapter, %s. For the latest whole model, give its name: %s", result.name, model.name
        )
    try:
        made_by, manifest = RunFolder(store, result.name).frozen_job(), result.manifest()
    except DamagedError:  # verification reports that
        return result
    theirs = Placement.thaw(manifest.settings) if manifest else None
    owner = made_by.owner if made_by else ""
    if theirs and theirs.launcher.on_cluster and theirs.queue != job.queue and not (owner and owner == user):
        whose = f"the latest result, {result.name}, is from queue {theirs.queue}"
        if owner and job.launcher.on_cluster:  # off the cluster the user has another name, and no queue
            raise InputError(f"{whose}, and belongs to {owner}. Give the name of the result that you mean.")
        log.warning("Going on although %s", whose)
    return result


def wanted_rows(spec: FollowUpSpec) -> Wanted:
    """Returns which rows the job reads: those that the user named, or else the result's validation rows."""
    return Wanted(bool({"data", "dataset"} & set(spec.chosen)), spec.split_moved_by, spec.pool)


def _for_merging(spec: FollowUpSpec, result: ResultReference) -> Inference:
    if result.full_weights:
        raise InputError(f"{result.url} is a whole model already, so there is nothing to merge.")
    keys = result.base_under(spec.chosen)
    if result.manifest and result.manifest.results and "precision" not in spec.chosen:
        keys["precision"] = result.manifest.results.precision
    return Inference.thaw(spec.job.model_dump() | keys)


def _for_rows(spec: FollowUpSpec, result: ResultReference, store: Store) -> dict[str, Any]:
    job = result.asked_by(spec.job, spec.chosen, measures=spec.scores_rows)
    if wanted_rows(spec).whole and job.system is None:
        with contextlib.suppress(DamagedError):  # verification reports that
            if (stored := fingerprint.read(result.store, result.manifest)) and stored.system:
                shown = textwrap.shorten(stored.system, 200)
                log.info('It was trained with the system message "%s". If your rows lack it, pass --system.', shown)
    held_out = None if wanted_rows(spec).whole else result.held_out(store)
    inherited = [] if "scorers" in spec.chosen else job.scorers
    gone = [scorer for scorer in inherited if (file := file_of(scorer)) and not Path(file).exists()]
    for scorer in gone:
        log.warning("%s is left out, because its file is not here. --scorers can name a copy.", scorer)
    return {
        "job": job.model_copy(update={"scorers": [scorer for scorer in job.scorers if scorer not in gone]}),
        "split_moved_by": result.split_moved_by(job),
        "pool": held_out.pool if held_out else "",
    }
