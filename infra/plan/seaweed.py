"""The built-in store: SeaweedFS on the K3s server, serving a folder of that host as S3 buckets."""

import re
from dataclasses import dataclass
from typing import Any

from infra.plan import stores
from infra.plan.parts import Manifest, StoreAccess
from infra.plan.placeholders import placeholder
from infra.spec import Platform
from infra.spec.teams import User
from queues import Resources
from workloads.launchers.kubernetes.access import STORE as NAME
from workloads.launchers.kubernetes.access import STORE_PORT as PORT
from workloads.storage.s3 import BUILT_IN as BUCKET

URL = f"s3://{BUCKET}/"
USAGE_BUCKET = f"{BUCKET}-usage"
POD = f"{NAME}-0"
KEYS = f"{NAME}-keys"
"""The Secret with every identity's keys and rights, which only the store's pod may mount."""
CONFIG_FILE, BUCKETS_FILE = "s3.json", "buckets"
"""The files of that Secret that the server reads."""
GROUP = "group "
OLDEST_SEPARATING = (4, 41)
"""In earlier releases a key can reach other buckets: by a copy, by a path with two dots, or by a bucket policy."""
FIRST_IMAGE = "ghcr.io/chrislusf/seaweedfs:4.18"
"""The image that the first release told users to put into their offline folders."""
INSIDE = "127.0.0.2"
"""Where the master, the volume server and the filer listen. They take no key, and port forwards reach 127.0.0.1."""
HOSTS = f"{INSIDE} localhost\n"
"""The server's /etc/hosts. Whatever address they are given, those three listen on localhost too."""
MARKER = ".tuneyard-store"
"""A file that marks a folder as the store's. A non-empty folder without it is never taken over or deleted."""
REQUESTS = Resources.of("250m", "512Mi")
# The shared namespace's first key. The server holds keys in memory only, so new ones open the old files.
ACCESS_KEY, SECRET_KEY = placeholder("store.access_key"), placeholder("store.secret_key")

_USER = 1000
_COMMAND = [
    *("weed", "-logtostderr=true", "server", "-dir=/data", "-master.telemetry=false"),
    *(f"-ip={INSIDE}", f"-ip.bind={INSIDE}", f"-s3.config=/keys/{CONFIG_FILE}"),
    # This is the default. If it is left out, the parts reconnect at start, which in 4.18 can hang the master.
    "-master.port.grpc=19333",
    *("-s3", "-s3.ip.bind=0.0.0.0", f"-s3.port={PORT}", "-s3.port.iceberg=0", "-s3.iam=false"),
    # Volumes grow as they are written, so the disk is the only limit. By default the store would fill at eight.
    *("-master.volumeSizeLimitMB=1024", "-volume.max=100000", "-volume.minFreeSpace=2GiB", "-volume.preStopSeconds=0"),
]
# Beside S3 listens a gRPC port that adds identities for whoever asks, and no flag closes it. With these it demands
# mutual TLS and has no certificate, so no call gets through, even before the network policy is in force.
_NO_GRPC = [{"name": f"WEED_GRPC_{part}", "value": "/dev/null"} for part in ("CA", "S3_CERT", "S3_KEY")]
_OWN_FOLDER = (
    f"cd /data; if [ ! -e {MARKER} ] && ls -A | grep -qvx lost+found; then "
    "echo 'the folder holds files that are not the store: change cluster.store_folder'; exit 1; fi; "
    f"touch {MARKER} && chown {_USER}:{_USER} . && chmod 700 . || exit; "
    # SeaweedFS answers before its data and its index are on the disk, and no flag changes that. New files inherit this.
    "chattr -R +S . || echo 'this file system has no synchronous folders: a power cut can lose the last writes'"
)
_FOLDER = f"http://{INSIDE}:8888/buckets/$bucket/"
_MAKE_BUCKETS = (
    f"for bucket in `cat /keys/{BUCKETS_FILE}`; do "
    f"curl -fso /dev/null {_FOLDER} || curl -fsS -X POST {_FOLDER} || exit; "
    "done; ! curl -so /dev/null http://127.0.0.1:8888/"
)
_HOSTS_ANNOTATION = "tuneyard/hosts"


@dataclass(frozen=True)
class Identity:
    """The rights of one namespace's key."""

    namespace: str
    actions: list[str]
    """In SeaweedFS's words: an action, a colon, and a bucket or a pattern of paths."""
    people: list[str]
    """The names and ids of those who may read the key. A group's start with GROUP."""


def serves(url: str) -> bool:
    """Returns whether `url` is one of the built-in store's buckets."""
    return bool(re.fullmatch(rf"s3://{BUCKET}(-usage|-team-[-a-z0-9]+)?/", url))


def is_among(objects: list[Manifest]) -> bool:
    """Returns whether `objects` include the built-in store's server, whose keys have to be written next."""
    return any((each["kind"], each["metadata"]["name"]) == ("StatefulSet", NAME) for each in objects)


def buckets(platform: Platform) -> list[str]:
    """Returns the buckets that `platform` uses. A former team's bucket stays, and only the administrator opens it."""
    return [BUCKET, USAGE_BUCKET, *map(team_bucket, platform.team_namespaces)]


def identities(platform: Platform) -> list[Identity]:
    """Returns the rights of the shared namespace of `platform`, of each team with members, and of the controller."""

    def whole(bucket: str) -> list[str]:
        return [f"{action}:{bucket}" for action in ("Read", "List", "Write", "Tagging")]

    def reading(bucket: str, *folders: str) -> list[str]:
        return [f"{action}:{bucket}/{folder}/*" for folder in folders for action in ("Read", "List")]

    def of_jobs(namespace: str, actions: list[str], users: list[User]) -> Identity:
        people = sorted(
            {(GROUP if user.group else "") + name for user in users for name in (user.name, user.id) if name}
        )
        return Identity(namespace, [*actions, *reading(USAGE_BUCKET, stores.usage_folder(namespace))], people)

    datasets = reading(BUCKET, *stores.dataset_folders(platform, URL))
    return [
        of_jobs(platform.namespace, whole(BUCKET), platform.users),
        *(
            of_jobs(namespace, [*whole(team_bucket(team)), *datasets], platform.teams[team].members or [])
            for team, namespace in platform.team_namespaces.items()
        ),
        Identity(stores.controller_namespace(platform), whole(USAGE_BUCKET), []),
    ]


def team_bucket(team: str) -> str:
    """Returns the name of the bucket of `team`."""
    return f"{BUCKET}-team-{team}"


def team_stores(platform: Platform) -> dict[str, StoreAccess]:
    """Returns how each team of `platform` that has members opens its bucket."""
    defaults = stores.reading_in_place(platform, URL)
    return {
        team: StoreAccess(namespace=namespace, store=f"s3://{team_bucket(team)}/", secret=NAME, defaults=defaults)
        for team, namespace in platform.team_namespaces.items()
    }


def usage_store(platform: Platform) -> StoreAccess:
    """Returns how the controller of `platform` opens the usage bucket."""
    return StoreAccess(namespace=stores.controller_namespace(platform), store=f"s3://{USAGE_BUCKET}/", secret=NAME)


def environ(namespace: str) -> dict[str, str]:
    """Returns the variables with which a pod opens the store in `namespace`. Other machines use a tunnel."""
    return {
        "AWS_ENDPOINT_URL": f"http://{NAME}.{namespace}.svc:{PORT}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }


def manifests(namespace: str, folder: str, image: str, server_labels: dict[str, str]) -> list[Manifest]:
    """Returns the Kubernetes objects of the built-in store.

    Args:
        namespace: The jobs' namespace.
        folder: The folder on the server that holds the store's files.
        image: The SeaweedFS image.
        server_labels: The labels that select the server's node.
    """

    def here(api_version: str, kind: str, **body: Any) -> Manifest:
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": NAME, "namespace": namespace}, **body}

    labels = {"app.kubernetes.io/name": NAME}
    # Nothing enforces the size of a folder, but a claim has to name one.
    size, modes = {"storage": "1Ti"}, ["ReadWriteOnce"]
    # The jobs' namespace forbids a pod to name a host's folder, so the folder comes to it as a volume.
    volume = {
        "capacity": size,
        "accessModes": modes,
        "hostPath": {"path": folder, "type": "DirectoryOrCreate"},
        "persistentVolumeReclaimPolicy": "Retain",
        "claimRef": {"namespace": namespace, "name": NAME},
    }
    claim = {"accessModes": modes, "resources": {"requests": size}, "storageClassName": "", "volumeName": NAME}
    server = {
        "serviceName": NAME,
        "replicas": 1,
        # Otherwise a pod that never became ready, for a wrong image, would not be replaced by the corrected one.
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels, "annotations": {_HOSTS_ANNOTATION: HOSTS}},
            "spec": _pod(image, server_labels),
        },
    }
    only_s3 = {
        "podSelector": {"matchLabels": labels},
        "policyTypes": ["Ingress"],
        "ingress": [{"ports": [{"port": PORT, "protocol": "TCP"}]}],
    }
    return [
        here("v1", "Secret", stringData=environ(namespace)),
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": NAME}, "spec": volume},
        here("v1", "PersistentVolumeClaim", spec=claim),
        here("networking.k8s.io/v1", "NetworkPolicy", spec=only_s3),
        here("v1", "Service", spec={"type": "ClusterIP", "selector": labels, "ports": [{"name": "s3", "port": PORT}]}),
        here("apps/v1", "StatefulSet", spec=server),
    ]


def _pod(image: str, server_labels: dict[str, str]) -> dict[str, Any]:
    data = {"name": "data", "mountPath": "/data"}
    # Given no keys the server would let everyone in. It cannot start until `infra.store_keys` has written these.
    keys = {"secretName": KEYS, "items": [{"key": name, "path": name} for name in (CONFIG_FILE, BUCKETS_FILE)]}
    hosts = {"path": "hosts", "fieldRef": {"fieldPath": f"metadata.annotations['{_HOSTS_ANNOTATION}']"}}
    own_folder = {
        "name": "own-folder",
        "image": image,
        "command": ["sh", "-c", _OWN_FOLDER],
        "volumeMounts": [data],
        "securityContext": {"runAsUser": 0},
    }
    store = {
        "name": "store",
        "image": image,
        "command": _COMMAND,
        "env": _NO_GRPC,
        "ports": [{"name": "s3", "containerPort": PORT}],
        "resources": {"requests": REQUESTS.quantities()},
        "volumeMounts": [
            data,
            {"name": "sockets", "mountPath": "/tmp"},
            {"name": "keys", "mountPath": "/keys", "readOnly": True},
            {"name": "hosts", "mountPath": "/etc/hosts", "subPath": "hosts", "readOnly": True},
        ],
        # So the pod is never ready without its buckets, or with the filer in reach of a port forward.
        "startupProbe": {
            "exec": {"command": ["sh", "-c", _MAKE_BUCKETS]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
            "failureThreshold": 300,
        },
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": PORT}, "periodSeconds": 5, "timeoutSeconds": 10},
        "securityContext": {
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "nodeSelector": server_labels,
        # When the server runs short, a job must go before the store that holds its checkpoints.
        "priorityClassName": "system-cluster-critical",
        # It waits up to 30 s for idle connections before it closes its files.
        "terminationGracePeriodSeconds": 60,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "initContainers": [own_folder],
        "containers": [store],
        "volumes": [
            {"name": "data", "persistentVolumeClaim": {"claimName": NAME}},
            {"name": "sockets", "emptyDir": {}},
            {"name": "keys", "secret": keys},
            {"name": "hosts", "downwardAPI": {"items": [hosts]}},
        ],
    }
