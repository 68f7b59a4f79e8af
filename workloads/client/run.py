"""One submitted job."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator

from workloads.client.status import Status, join
from workloads.errors import InputError, JobError, UnavailableError
from workloads.launchers.task import Launcher, State
from workloads.runner import HELD_OUT
from workloads.storage.documents import now
from workloads.storage.results import ResultFolder
from workloads.storage.runs import Heartbeat, RunFolder
from workloads.verify import Verified, verify_stored

log = logging.getLogger(__name__)

# In seconds.
POLL_ON_DISK, POLL_REMOTE, OUTAGE_PATIENCE = 0.25, 2.0, 1800.0


class Run:
    """Get one from `submit` or `Client.run`."""

    def __init__(self, folder: RunFolder, launcher: Launcher) -> None:
        self.name = folder.name
        self._folder, self._launcher = folder, launcher
        self._result = ResultFolder(folder.store, folder.name)

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    def status(self) -> Status:
        # The launcher first: once it calls the task ended, all that the task wrote is in the store.
        task = self._launcher.status(self.name)
        heartbeat = self._folder.heartbeat() or Heartbeat()
        manifest = self._result.manifest() if task is None or task.state.final else None
        frozen = None if task else self._folder.frozen_job()
        created = task.created if task else frozen.submitted if frozen else heartbeat.updated
        return join(self.name, task, heartbeat, (self._result.url, manifest) if manifest else None, created, now())

    def wait(self, on_status: Callable[[Status], None] = lambda status: None) -> Status:
        """Returns its last status. That is `succeeded` only if the adapter also verifies from here."""
        answered = time.monotonic()
        while True:
            try:
                status = self.status()
            except UnavailableError as error:
                if time.monotonic() - answered > OUTAGE_PATIENCE:
                    raise
                log.warning("Still waiting for %s: %s", self.name, error)
            else:
                answered = time.monotonic()
                on_status(status)
                if status.state.final:
                    return self._confirmed(status)
            time.sleep(POLL_ON_DISK if self._folder.store.on_disk else POLL_REMOTE)

    def logs(self, *, follow: bool = False) -> Iterator[str]:
        """The task's whole output while the launcher has it, and after that the job's own log from the store."""
        lines = self._launcher.logs(self.name, follow=follow)
        first = next(lines, None)
        if first is None:
            yield from self._folder.lines("log.txt")
        else:
            yield first
            yield from lines

    def verify(self, *, model: str | None = None, deep: bool = False) -> Verified:
        if self._result.manifest() is None and self._folder.frozen_job():
            raise JobError(f"{self.name} has no verified adapter: {self.status().verdict}")
        held_out = self._folder.key(HELD_OUT)
        return verify_stored(self._folder.store, self._result.prefix, model=model, deep=deep, held_out_key=held_out)

    def promote(self) -> Verified:
        """Verifies, then points latest.txt at it. This is also the rollback."""
        verified = self.verify()
        manifest = self._result.manifest()
        if manifest and manifest.results.eval_loss.is_worse:
            log.warning("%s is worse than its base model on the held-out rows", self.name)
        self._result.point_latest()
        return verified

    def cancel(self) -> None:
        """Stops it. Its checkpoints stay, so the same name resumes."""
        if not self.status().state.final:
            self._require_task()
            self._launcher.cancel(self.name)
            self._record_end()

    def delete(self) -> None:
        """Stops it, and removes it from the launcher. Nothing in the store is removed."""
        self.cancel()
        self._record_end()
        self._launcher.delete(self.name)

    def _confirmed(self, status: Status) -> Status:
        try:
            if status.state is State.SUCCEEDED:
                self.verify()
        except JobError as error:
            return dataclasses.replace(status, state=State.FAILED, verdict=str(error), exit_status=1)
        return status

    def _require_task(self) -> None:
        if self._launcher.status(self.name) is None:
            raise InputError(
                f"{self.name} is not running on {self._launcher.where}. Stop it from the folder it was submitted in."
            )

    def _record_end(self) -> None:
        """A job that was stopped could not say so itself, and the launcher may forget it."""
        heartbeat, task = self._folder.heartbeat(), self._launcher.status(self.name)
        if heartbeat and heartbeat.state in ("submitted", "running"):
            ending = (
                {"state": "failed", "cause": task.verdict}
                if task and task.state is State.FAILED
                else {"state": "cancelled"}
            )
            self._folder.beat(heartbeat.model_copy(update=ending | {"updated": now()}))
