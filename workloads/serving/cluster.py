"""The process in a gateway's pod: `python -m workloads.serving.cluster`, in a folder that holds its settings."""

import logging
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

from workloads.artifacts import events
from workloads.artifacts.documents import DamagedError, NewerFormatError, now
from workloads.errors import TuneyardError
from workloads.launchers.kubernetes.api import Api
from workloads.launchers.kubernetes.endpoint import names
from workloads.serving import gateway
from workloads.serving.cluster_engine import ClusterEngines
from workloads.serving.cluster_report import Report
from workloads.serving.cluster_settings import SETTINGS_FILE, ClusterSettings
from workloads.serving.settings import KEY_VARIABLE, GatewayStatus, State
from workloads.storage.store import Store, open_store

log = logging.getLogger(__name__)

SWEEP_SECONDS = 30
# By a report's age, `prune` on another machine knows that the endpoint lives.
REPORT_INTERVAL = timedelta(hours=6)


class Reporter:
    """Keeps a gateway's last status in the store.

    Args:
        store: The team's store.
        settings: The endpoint's settings.
        engines: Its engines.
    """

    def __init__(self, store: Store, settings: ClusterSettings, engines: ClusterEngines) -> None:
        self._store, self._settings, self._engines = store, settings, engines
        self._key, self._lock = Report.key(settings.name, settings.id), threading.RLock()
        self._last: Report | None = None

    def previous(self) -> GatewayStatus | None:
        """Returns the status of the gateway before this one. After a change it is never idle, so that it is checked."""
        try:
            report = Report.read(self._store, self._key)
        except (DamagedError, NewerFormatError):
            return None
        if report and report.revision != self._settings.revision:
            return report.status.model_copy(update={"state": State.STARTING})
        return report.status if report else None

    def write(self, status: GatewayStatus) -> None:
        """Stores `status`, unless a newer gateway has taken over."""
        with self._lock:
            report = Report(revision=self._settings.revision, status=status)
            if self._engines.is_current():
                self._store.write(self._key, report.encode())
            self._last = report

    def refresh(self) -> None:
        """Stores the last status again if it has grown old."""
        with self._lock:
            if self._last and now() - self._last.at > REPORT_INTERVAL:
                self.write(self._last.status)


def main() -> int:
    """Runs the gateway until it is told to stop, and returns the exit status."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", stream=sys.stdout)
    for name in ("workloads", __name__):
        logging.getLogger(name).setLevel(logging.INFO)
    settings = ClusterSettings.model_validate_json(Path(SETTINGS_FILE).read_bytes())
    engines = ClusterEngines(Api(settings.namespace), settings, os.environ)
    try:
        reporter = Reporter(open_store(settings.gateway.store), settings, engines)
        previous = reporter.previous()
        threading.Thread(target=_keep_house, args=[engines, reporter], daemon=True).start()
        gateway.run(
            settings.gateway,
            engines,
            key=os.environ[KEY_VARIABLE],
            previous=previous,
            on_status=reporter.write,
            is_taking_over=engines.is_taking_over,
            drain_timeout=names.DRAIN_SECONDS,
        )
    except TuneyardError as error:
        events.emit("error", reason=error.reason, message=str(error))
        print(f"error: {error}", flush=True)
        return error.exit_status
    return 0


def _keep_house(engines: ClusterEngines, reporter: Reporter) -> None:
    while True:
        time.sleep(SWEEP_SECONDS)  # by then the gateway has adopted the engine that it needs
        try:
            engines.sweep()
            reporter.refresh()
        except TuneyardError as error:
            log.warning("%s. Trying again", error)


if __name__ == "__main__":
    sys.exit(main())
