"""The tunnel's decisions. It carries real traffic in tests/infra/k3s/test_platform.py."""

from types import SimpleNamespace

import pytest

from workloads.cluster.tunnel import reachable
from workloads.errors import UnavailableError

BUILT_IN = {"AWS_ENDPOINT_URL": "http://tuneyard-store.ray.svc:8333"}
UNPULLED = {"containerStatuses": [{"state": {"waiting": {"message": 'Back-off pulling image "weed"'}}}]}
UNPLACED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "0/2 nodes are available"}]}


class Cluster(SimpleNamespace):
    namespace, context = "ray", "lab"
    __hash__ = object.__hash__

    def get(self, kind, name):
        return self.pod


def test_any_other_store_is_reached_as_it_is():
    environ = {"AWS_ENDPOINT_URL": "https://minio.example.com"}
    assert reachable(environ, Cluster()) == environ


def test_pod_of_the_same_cluster_needs_no_tunnel():
    assert reachable(BUILT_IN, Cluster(context="in-cluster")).items() >= BUILT_IN.items()


@pytest.mark.parametrize(
    ("status", "cause"), [(None, "does not exist"), (UNPULLED, "pulling image"), (UNPLACED, "0/2 nodes")]
)
def test_store_that_is_not_up_says_why(status, cause):
    with pytest.raises(UnavailableError, match=cause):
        reachable(BUILT_IN, Cluster(pod=status and {"metadata": {}, "status": status}), patience=0)
