"""The endpoints on a platform. An idle one has no Workload, so a look at the queues does not find it."""

import contextlib
from collections.abc import Iterable, Iterator

from infra.kube import Kube
from infra.plan import Manifest
from workloads.errors import InputError
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL
from workloads.launchers.kubernetes.endpoint.summary import Summary


def endpoints_in(kube: Kube, namespaces: Iterable[str]) -> dict[str, Manifest]:
    """Returns the Deployment of each endpoint in `namespaces`, by words that name it. Deleting it ends it."""
    found = [each for namespace in namespaces for each in kube.list("apps/v1", "Deployment", namespace, ENDPOINT_LABEL)]
    return {"the endpoint {} in namespace {}".format(*_name_and_namespace(each)): each for each in found}


def endpoints_of(kube: Kube, queues: Iterable[tuple[str, str]]) -> Iterator[tuple[str, Manifest, Summary]]:
    """Yields the words, Deployment and summary of those that use one of `queues`, LocalQueues by namespace and name."""
    wanted = set(queues)
    for words, deployment in endpoints_in(kube, sorted(dict(wanted))).items():
        with contextlib.suppress(InputError):  # a later Tuneyard made it
            if (deployment["metadata"]["namespace"], (summary := Summary.of(deployment)).queue) in wanted:
                yield words, deployment, summary


def _name_and_namespace(deployment: Manifest) -> tuple[str, str]:
    return deployment["metadata"]["labels"][ENDPOINT_LABEL], deployment["metadata"]["namespace"]
