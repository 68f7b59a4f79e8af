"""What a platform publishes about itself: in the cluster as a ConfigMap, and in .tuneyard/ beside a kubeconfig."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from queues import PodSizes, Pool
from workloads.errors import InputError

VERSION = 1
CONFIGMAP = "tuneyard-platform"
FOLDER = Path(".tuneyard")
_RECORD, _KUBECONFIG = "platform.json", "kubeconfig"


class TeamLimits(BaseModel):
    """What the platform file allows the jobs of one team."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    budget: float | None = None
    """US dollars a calendar month."""
    max_hours: float | None = None
    """The longest time limit that a job may have."""
    max_priority: str | None = None
    """The highest WorkloadPriorityClass that a job may have."""


class Record(BaseModel):
    """What a client needs to know to submit jobs to one namespace of a platform.

    It holds no secret. Unknown keys are ignored, so that an older client can use a newer platform.
    """

    model_config = ConfigDict(extra="ignore", frozen=True)

    version: int = VERSION
    name: str
    store: str
    store_secret: str | None = None
    """A Secret in the namespace, whose keys are the environment variables that reach the store."""
    namespace: str = "ray"
    service_account: str = "ray-workload"
    queues: list[str] = ["default"]
    """The namespace's LocalQueues. Empty without Kueue, and in the shared namespace if every team has its own."""
    teams: dict[str, TeamLimits] = {}
    """The limits of each of `queues` that is a team's."""
    shared_namespace: str | None = None
    """The platform's shared namespace, if this one belongs to a team with members."""
    usage: str | None = None
    """The URL of the folder in which the controller records the usage of this namespace's jobs."""
    node_usage: str | None = None
    """The URL of the folder in which it records how long the platform's nodes were up."""
    pools: list[Pool] = []
    sizes: PodSizes | None = None
    """The pod sizes. Clients do not derive their own, because the quotas were made for these."""
    operator_namespace: str | None = None
    """KubeRay's namespace. A job's network policy admits the operator only from there."""
    defaults: dict[str, Any] = {}
    """Job keys that are defaults for every job on the platform."""
    context: str | None = None
    """The kube context on this machine. It is not published."""
    others: list["Record"] = []
    """The records of the platform's other namespaces that this machine's user may use. They are not published."""

    @property
    def each(self) -> list["Record"]:
        """This record and its `others`, each standing alone."""
        return [each.model_copy(update={"context": self.context, "others": []}) for each in (self, *self.others)]

    def select(self, queue: str | None = None, namespace: str | None = None) -> "Record":
        """Returns the record of the namespace that a command means, from among this record and its `others`.

        Args:
            queue: The queue that the user named, if any.
            namespace: The namespace that the user named, if any. It decides before the queue.

        Raises:
            InputError: If the user is in several teams, and named none of their queues.
        """
        named = [record for record in self.each if record.namespace == namespace]
        named += [record for record in self.each if queue in record.queues]
        usable = [record for record in self.each if record.queues] or self.each
        teams = [record for record in usable if record.shared_namespace]
        if named or namespace or len(teams) < 2 or not usable[0].shared_namespace:
            return (named or usable)[0]
        queues = ", ".join(name for record in usable for name in record.queues)
        wrong = f'you are in no team whose queue is "{queue}"' if queue else "you may use several teams' queues"
        fix = f"Choose one of {queues}: for this folder with `connect --queue NAME`, or for one command with QUEUE_NAME"
        raise InputError(f"{wrong}. {fix}.")

    def configmap(self) -> dict[str, Any]:
        """Returns the ConfigMap that publishes this record in the cluster."""
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": CONFIGMAP, "namespace": self.namespace},
            "data": {_RECORD: self.model_dump_json(indent=2, exclude={"context", "others"})},
        }

    @classmethod
    def from_configmap(cls, configmap: dict[str, Any]) -> "Record":
        """Returns the record that `configmap` publishes.

        Raises:
            InputError: If it holds no record, or one of a newer format.
        """
        return _parse(configmap.get("data", {}).get(_RECORD, ""), f"ConfigMap {CONFIGMAP}", "Run `tuneyard up` again.")


def load(folder: Path = FOLDER) -> Record | None:
    """Returns the record that is saved in `folder`, or None if there is none.

    Raises:
        InputError: If the record is unreadable, damaged or of a newer format.
    """
    path = folder / _RECORD
    try:
        return _parse(
            path.read_bytes(), str(path), f"Run `tuneyard connect` again, or remove {folder}/ to run on this machine."
        )
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def kubeconfig_in(folder: Path = FOLDER) -> Path | None:
    """Returns the path of the platform's kubeconfig in `folder`, or None if the user's own is to be used."""
    return path if (path := folder / _KUBECONFIG).is_file() else None


def save(record: Record, folder: Path = FOLDER, *, kubeconfig: str | None = None) -> None:
    """Saves a record, replacing any previous record and its kubeconfig.

    Args:
        record: The record.
        folder: Where to save it.
        kubeconfig: The text of the platform's own kubeconfig, if it has one.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The folder may be in any repository, not only in one that already ignores it.
    _write_private(folder / ".gitignore", "*\n")
    if kubeconfig is None:
        (folder / _KUBECONFIG).unlink(missing_ok=True)
    else:
        _write_private(folder / _KUBECONFIG, kubeconfig)
    _write_private(folder / _RECORD, record.model_dump_json(indent=2) + "\n")


def forget(folder: Path = FOLDER) -> None:
    """Removes the record and its kubeconfig from `folder`, and leaves any other files."""
    for name in (_RECORD, _KUBECONFIG):
        (folder / name).unlink(missing_ok=True)


def _parse(text: str | bytes, source: str, fix: str) -> Record:
    try:
        document = json.loads(text)
        if isinstance(document, dict) and isinstance(version := document.get("version"), int) and version > VERSION:
            raise InputError(f"{source} has format {version}, and this Tuneyard reads {VERSION}. Upgrade Tuneyard.")
        return Record.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise InputError(f"{source} is not a platform record ({where}: {fault['msg']}). {fix}") from None
    except ValueError as error:
        raise InputError(f"{source} is not a platform record ({error}). {fix}") from None


def _write_private(path: Path, text: str) -> None:
    """Writes a file atomically. Others can never read it, since a temporary file is created with mode 600."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    Path(temporary).replace(path)
