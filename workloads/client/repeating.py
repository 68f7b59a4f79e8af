"""Reads the settings of a stored fine-tune, so that it can be run again with changes."""

import logging
from dataclasses import dataclass, field
from typing import Any

from workloads.artifacts.results import ResultFolder
from workloads.artifacts.runs import RunFolder
from workloads.config.job import Job
from workloads.config.kinds import KINDS, TrainSpec
from workloads.config.methods import methods_that_read
from workloads.config.placement import LATEST, Placement
from workloads.errors import InputError, Reason
from workloads.storage.store import Store

log = logging.getLogger(__name__)

# They say whose job it is and where it goes. An experiment must not inherit production's alias, either.
_NEVER_REPEATED = {
    *("name", "configmap_name", "alias", "queue", "priority"),
    *("target", "runtime", "context", "namespace", "service_account", "store", "store_secret"),
}


@dataclass(frozen=True)
class Repeated:
    """What a new job takes over from a stored one."""

    settings: dict[str, Any] = field(default_factory=dict)
    scorer_files: dict[str, str] = field(default_factory=dict)
    """The text of each scorer's file, by the path that it had."""

    def for_method(self, method: str) -> "Repeated":
        """Returns a copy without the settings that `method` does not read, which nobody has chosen for it."""
        settings = {
            key: value for key, value in self.settings.items() if method in (methods_that_read(key) or [method])
        }
        return Repeated(settings, self.scorer_files)


def read(store: Store, name: str, job: Job) -> Repeated:
    """Returns what the new `job` takes over from the fine-tune `name` in `store`. Of a `tune`, that is its winner.

    Raises:
        InputError: If no fine-tune of that name is stored, or it is a `tune` that has not finished.
    """
    frozen = RunFolder(store, name).frozen_job()
    if frozen is None:
        raise InputError(f"{store.url} does not have the settings of {name}.", Reason.NOT_FOUND)
    spec = frozen.spec() if frozen.kind in KINDS else None
    if not isinstance(spec, TrainSpec):
        raise InputError(f"{name} is a job of kind {frozen.kind}. Give the name of a fine-tune.")
    keys = Job.model_fields.keys() - _NEVER_REPEATED
    if spec.job.launcher.on_cluster != job.launcher.on_cluster:  # a cluster's workers and pools mean nothing here
        keys -= Placement.model_fields.keys() - {"env", "requirements"}
    if spec.job.image == Job.model_fields["image"].default:  # as a chosen one, it would replace a runtime's own image
        keys -= {"image"}
    if spec.job.alias != LATEST and job.alias == LATEST:
        log.info("%s had --alias %s, which is not taken over.", name, spec.job.alias)
    settings = spec.job.model_dump(mode="json", include=keys)
    if spec.grid:
        manifest = ResultFolder.find(store, name).manifest()
        if manifest is None:
            raise InputError(f"{name} has not chosen its settings yet. Wait for it to finish.", Reason.NOT_FOUND)
        settings |= manifest.winner
    return Repeated(settings, spec.scorers)
