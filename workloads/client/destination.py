"""The launcher and the store that a job's settings lead to."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from workloads.config import record
from workloads.config.placement import Placement
from workloads.config.record import Record
from workloads.launchers.kubernetes.api import Api, NoClusterError
from workloads.launchers.kubernetes.launcher import ClusterLauncher
from workloads.launchers.local.launcher import LocalLauncher
from workloads.launchers.task import Launcher
from workloads.storage import schemes
from workloads.storage.folder import NotMountedError
from workloads.storage.keys import Renewable
from workloads.storage.store import Store, open_store


class Destination:
    """Where jobs go. Nothing is contacted before it is needed.

    Args:
        placement: The settings that name the cluster and the store.
        folder: Holds the platform's record and kubeconfig, and the tasks on this machine.
        platform: The record in that folder, if any.
        environ: The user's environment variables.
        attached: Whether a task on this machine stops when this process ends.
    """

    def __init__(
        self,
        placement: Placement,
        folder: Path,
        platform: Record | None,
        environ: Mapping[str, str],
        *,
        attached: bool = False,
    ) -> None:
        self.on_cluster, self.environ = placement.launcher.on_cluster, environ
        self._placement, self.folder, self._attached = placement, folder, attached
        # A record and its kubeconfig hold only for the recorded cluster.
        self._platform = None
        if platform and platform.context == placement.context:
            self._platform = platform.select(namespace=placement.namespace)

    @cached_property
    def api(self) -> Api:
        """The cluster's API server."""
        kubeconfig = record.kubeconfig_in(self.folder) if self._platform else None
        return Api(self._placement.namespace, self._placement.context, kubeconfig, self.environ)

    @cached_property
    def launcher(self) -> Launcher:
        """What starts and watches the jobs."""
        if self.on_cluster:
            return ClusterLauncher(self.api, self._platform, self._placement.store_secret)
        # By store, because two stores may each have a run of the same name.
        url = open_store(str(self._placement.store), self.environ).url
        folder = self.folder / "local" / hashlib.sha256(url.encode()).hexdigest()[:12]
        return LocalLauncher(folder, attached=self._attached, environ=self.environ)

    @property
    def cluster(self) -> str:
        """The cluster and the namespace, in words that no other cluster shares. Empty for this machine."""
        if not self.on_cluster:
            return ""
        try:
            return f"{self.launcher.where} (cluster {self.api.cluster_id})"
        except NoClusterError:  # `check` needs none
            return self.launcher.where

    @cached_property
    def user(self) -> str:
        """The caller's name, which becomes the owner of the jobs that they submit."""
        return self.launcher.user()

    @cached_property
    def store_environ(self) -> Mapping[str, str]:
        """The variables that open the store: the user's own, and the platform's keys."""
        return Renewable(lambda: {**schemes.isolated(self.environ), **self.launcher.store_access()})

    @cached_property
    def store(self) -> Store:
        """The store. Raises NotMountedError for a volume that only the job's pods have."""
        return open_store(str(self._placement.store), self.store_environ)

    @property
    def readable_store(self) -> Store | None:
        """The store, or None for a volume that only the job's pods have."""
        try:
            return self.store
        except NotMountedError:
            if not self.on_cluster:
                raise
            return None

    @property
    def store_url(self) -> str:
        """The store's URL, or its absolute path."""
        return self.store.url if self.readable_store else str(self._placement.store)
