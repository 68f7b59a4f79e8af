"""The Kubernetes API as plain dictionaries, with a timeout on every request and one policy for retries."""

import functools
import hashlib
import itertools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from workloads.errors import InputError, Reason, UnavailableError, did_you_mean
from workloads.storage.retry import is_transient, retrying

Object = dict[str, Any]
Body = Object | list[Object] | None

# In seconds. A dropped connection gives no sign, so only a timeout ends the wait for its answer.
CONNECT_TIMEOUT, READ_TIMEOUT, RETRY_TIMEOUT = 5.0, 15.0, 20.0
IN_CLUSTER = "in-cluster"
"""What stands for a context where a pod's own service account signs in."""
# What Trainer and KubeRay call the container whose output is the job's.
_MAIN_CONTAINERS = ("node", "ray-job-submitter")


class Kind(NamedTuple):
    """Where the API serves one kind of object."""

    group: str
    plural: str
    namespaced: bool = True


KUEUE, TRAINER = "kueue.x-k8s.io", "trainer.kubeflow.org"
KINDS = {
    "ConfigMap": Kind("", "configmaps"),
    "Event": Kind("", "events"),
    "Node": Kind("", "nodes", namespaced=False),
    "PersistentVolumeClaim": Kind("", "persistentvolumeclaims"),
    "Pod": Kind("", "pods"),
    "ResourceQuota": Kind("", "resourcequotas"),
    "Secret": Kind("", "secrets"),
    "Service": Kind("", "services"),
    "ServiceAccount": Kind("", "serviceaccounts"),
    "Deployment": Kind("apps", "deployments"),
    "Job": Kind("batch", "jobs"),
    "NetworkPolicy": Kind("networking.k8s.io", "networkpolicies"),
    "SelfSubjectAccessReview": Kind("authorization.k8s.io", "selfsubjectaccessreviews", namespaced=False),
    "SelfSubjectReview": Kind("authentication.k8s.io", "selfsubjectreviews", namespaced=False),
    "RayJob": Kind("ray.io", "rayjobs"),
    "RuntimeClass": Kind("node.k8s.io", "runtimeclasses", namespaced=False),
    "TrainJob": Kind(TRAINER, "trainjobs"),
    "TrainingRuntime": Kind(TRAINER, "trainingruntimes"),
    "ClusterTrainingRuntime": Kind(TRAINER, "clustertrainingruntimes", namespaced=False),
    "LocalQueue": Kind(KUEUE, "localqueues"),
    "Workload": Kind(KUEUE, "workloads"),
    "ClusterQueue": Kind(KUEUE, "clusterqueues", namespaced=False),
    "Cohort": Kind(KUEUE, "cohorts", namespaced=False),
    "ResourceFlavor": Kind(KUEUE, "resourceflavors", namespaced=False),
    "WorkloadPriorityClass": Kind(KUEUE, "workloadpriorityclasses", namespaced=False),
}


class NoClusterError(InputError):
    """This machine has no kubeconfig that names a cluster."""


class RefusedError(InputError):
    """The API server understood the request, and refused it.

    Args:
        status: The HTTP status.
        message: The server's explanation.
        repeated: Whether the request had been sent before.
    """

    def __init__(self, status: int, message: str, repeated: bool) -> None:
        super().__init__(message, {401: Reason.FORBIDDEN, 403: Reason.FORBIDDEN, 404: Reason.NOT_FOUND}.get(status))
        self.status = status
        self.repeated = repeated
        """Whether a previous attempt, whose answer was lost, may have been carried out."""


class ServerError(UnavailableError):
    """The API server kept answering with an error that may pass, as when a webhook is not up yet.

    Args:
        status: The last HTTP status.
        message: The sentence for the user.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """One namespace of one cluster. Nothing is read or contacted before the first request.

    Any request may raise what `request` raises.

    Args:
        namespace: Where namespaced objects are read and written.
        context: The kubeconfig's context. By default its current one.
        kubeconfig: A file, or its parsed content. By default KUBECONFIG, ~/.kube/config or the pod's service account.
        environ: The environment variables that give those defaults. By default this process's.
    """

    def __init__(
        self,
        namespace: str,
        context: str | None = None,
        kubeconfig: Path | Object | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        self.namespace = namespace
        self.retry_timeout = RETRY_TIMEOUT
        """For how many seconds a request is repeated while the server is out of reach."""
        self.warnings: set[str] = set()
        self._context, self._kubeconfig = context, kubeconfig
        self._environ = os.environ if environ is None else environ
        self._served: dict[tuple[str, str], Object] = {}

    @property
    def context(self) -> str:
        """The name of the kubeconfig's context that is in use."""
        return self._connection.context

    @property
    def settings(self) -> Any:
        """The Kubernetes client's configuration, for a connection that is no plain request."""
        return self._connection.settings

    @functools.cached_property
    def cluster_id(self) -> str:
        """Tells clusters of one name apart, by their certificate authority or else their address."""
        authority = self.settings.ssl_ca_cert
        own = b"".join(Path(authority).read_bytes().split()) if authority else self.settings.host.encode()
        return hashlib.sha256(own).hexdigest()[:8]

    def login(self) -> dict[str, str]:
        """Returns the headers that authenticate a request. Call it for each one, since a token can expire."""
        # The Python client leaves a token file's last newline in, which no header may hold.
        return {auth["key"]: auth["value"].strip() for auth in self.settings.auth_settings().values()}

    @functools.cached_property
    def groups(self) -> dict[str, str]:
        """The preferred version of each API group that the cluster serves."""
        listed = json.loads(self.request("GET", "/apis"))["groups"]
        return {"": "v1"} | {group["name"]: group["preferredVersion"]["version"] for group in listed}

    def get(self, kind: str, name: str) -> Object | None:
        """Returns the object of this kind and name, or None if there is none."""
        return self._unless_missing("GET", self._path(kind, name))

    def lacks(self, kind: str, name: str) -> bool:
        """Returns whether the named object is known to be missing. False if the user may not read it."""
        try:
            return self.get(kind, name) is None
        except RefusedError as error:
            if error.status == 403:
                return False
            raise

    def visible(self, kind: str, **selectors: str) -> list[Object] | None:
        """Returns the objects of a kind that match `selectors`, or None if the kind is unknown or forbidden."""
        try:
            items = json.loads(self.request("GET", self._path(kind), selectors))["items"]
            return [{"kind": kind} | item for item in items]  # a list leaves out the kind of built-in objects
        except RefusedError as error:
            if error.status in (403, 404):
                return None
            raise

    def create(self, manifest: Object, *, dry_run: bool = False) -> Object:
        """Creates an object, or with `dry_run` only validates it, and returns it as the server has it.

        Raises:
            RefusedError: With status 409 if another object has the name.
        """
        kind, query = manifest["kind"], {"dryRun": "All"} if dry_run else {}
        try:
            return json.loads(self.request("POST", self._path(kind), query, manifest))
        except RefusedError as error:
            if error.status != 409 or not error.repeated:
                raise
            if kind == "Secret":  # which submitters may not read
                return manifest
            # The object is from an attempt whose answer was lost, unless its labels say that it is someone else's.
            wanted, found = manifest["metadata"], self.get(kind, manifest["metadata"]["name"])
            if found and wanted.get("labels", {}).items() <= found["metadata"].get("labels", {}).items():
                return found
            raise

    def adopt(self, manifest: Object, owner: Object) -> None:
        """Adds the reference `owner` to the existing object that `manifest` names."""
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        owned = {
            "apiVersion": manifest["apiVersion"],
            "kind": kind,
            "metadata": {"name": name, "ownerReferences": [owner]},
        }
        self.request("PATCH", self._path(kind, name), {"fieldManager": "tuneyard"}, owned)

    def patch(self, found: Object, changes: Mapping[str, Any], *, unless_changed: bool = False) -> Object:
        """Sets fields of an object that was read before, and returns it as the server then has it.

        Args:
            found: The object. Another one that has taken its name is never changed.
            changes: The new values, by their JSON pointers.
            unless_changed: Whether to refuse if the object's spec has changed since it was read.

        Raises:
            RefusedError: With status 404 or 422 if the object is gone, replaced or changed.
        """
        metadata = found["metadata"]
        same = ["uid", "generation"] if unless_changed else ["uid"]
        steps = [{"op": "test", "path": f"/metadata/{key}", "value": metadata[key]} for key in same]
        steps += [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
        return json.loads(self.request("PATCH", self._path(found["kind"], metadata["name"]), body=steps))

    def delete(self, kind: str, name: str, uid: str | None = None) -> None:
        """Deletes the named object if it exists. With `uid`, leaves alone another object that has taken the name."""
        # What has pods stays, marked as deleted, until all that it owns is gone. A TrainJob must not: once its runtime
        # has gone, Trainer's webhook refuses the change that would release it.
        policy = "Foreground" if KINDS[kind].group in ("ray.io", "apps", "batch") else "Background"
        options = {"propagationPolicy": policy, "preconditions": {"uid": uid}}
        try:
            self.request("DELETE", self._path(kind, name), body=options)
        except RefusedError as error:
            if error.status not in (404, 409):
                raise

    def log(self, pod: Object, **options: str) -> str:
        """Returns a pod's log, read with the API's `options`, or "" if it has none yet or may not be read."""
        # Beside a sidecar, which a mesh or a runtime may add, the server wants to be told whose.
        names = [container["name"] for container in pod["spec"]["containers"]]
        options["container"] = next((name for name in names if name in _MAIN_CONTAINERS), names[0])
        path = f"{self._path('Pod', pod['metadata']['name'])}/log"
        try:
            return self.request("GET", path, options).decode(errors="replace")
        except RefusedError as error:
            if error.status == 401:
                raise
            return ""

    def allows(self, verb: str, kind: str, subresource: str = "") -> bool:
        """Returns whether the user may do `verb` to objects of a kind, or to their subresource."""
        asked = {"namespace": self.namespace, "verb": verb, "group": KINDS[kind].group, "resource": KINDS[kind].plural}
        asked["subresource"] = subresource
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
        return bool(self.create(review | {"spec": {"resourceAttributes": asked}})["status"]["allowed"])

    def user(self) -> str:
        """Returns the name under which the API server knows the caller."""
        review = self.create({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"})
        return str(review["status"]["userInfo"]["username"])

    def serves(self, api_version: str, kind: str) -> bool:
        """Returns whether the cluster has a kind at an API version. Only a yes is cached, since a CRD may arrive."""
        if (api_version, kind) not in self._served:
            listed = self._unless_missing("GET", _root(api_version)) or {"resources": []}
            self._served |= {(api_version, r["kind"]): r for r in listed["resources"] if "/" not in r["name"]}
        return (api_version, kind) in self._served

    def send(self, method: str, manifest: Object, query: dict[str, str] | None = None) -> Object | None:
        """Sends a request about an object of any kind, in the namespace that its manifest names.

        Args:
            method: GET, DELETE, or PATCH for a server-side apply of the manifest.
            manifest: The object. With an empty name it stands for all objects of its kind.
            query: The request's parameters.

        Returns:
            The response, or None if the object, its namespace or its kind does not exist.
        """
        api_version, metadata = manifest["apiVersion"], manifest["metadata"]
        if not self.serves(api_version, manifest["kind"]):
            return None
        served = self._served[api_version, manifest["kind"]]
        scope = f"/namespaces/{metadata['namespace']}" if served["namespaced"] and metadata.get("namespace") else ""
        path = f"{_root(api_version)}{scope}/{served['name']}/{metadata['name']}".rstrip("/")
        return self._unless_missing(method, path, query, manifest if method == "PATCH" else None)

    def _unless_missing(
        self, method: str, path: str, query: dict[str, str] | None = None, body: Object | None = None
    ) -> Object | None:
        try:
            return json.loads(self.request(method, path, query, body))
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def _path(self, kind: str, name: str = "") -> str:
        group, plural, namespaced = KINDS[kind]
        version = self.groups.get(group, "v1") if group == KUEUE else "v1alpha1" if group == TRAINER else "v1"
        root = f"/apis/{group}/{version}" if group else "/api/v1"
        scope = f"/namespaces/{quote(self.namespace, safe='')}" if namespaced else ""
        return f"{root}{scope}/{plural}/{quote(name, safe='')}".rstrip("/")

    @functools.cached_property
    def _connection(self) -> "_Connection":
        return _connect(self._kubeconfig, self._context, self._environ)

    def _sign_in_again(self) -> None:
        """The Python client renews only a token whose expiry it was told, and never reads a file a second time."""
        fresh = _connect(self._kubeconfig, self.context, self._environ)
        if fresh.settings.host == self.settings.host:
            self._connection = fresh

    def request(self, method: str, path: str, query: dict[str, str] | None = None, body: Body = None) -> bytes:
        """Sends a request, and repeats it for `retry_timeout` seconds while the server is out of reach.

        Args:
            method: The HTTP method. A PATCH is a server-side apply of an object, or a JSON patch if `body` is a list.
            path: The URL's path.
            query: The URL's parameters.
            body: What to send as JSON.

        Returns:
            The body of the response.

        Raises:
            RefusedError: The server refused the request.
            InputError: The kubeconfig is missing, or does not lead to an API server that it trusts.
            UnavailableError: The server stayed out of reach. It is a ServerError if the server did answer.
        """
        attempts = itertools.count()

        def attempt() -> bytes:
            repeated = next(attempts) > 0
            response = self._send_once(method, path, query, body)
            if response.status == 401:
                self._sign_in_again()
                response = self._send_once(method, path, query, body)
            return self._content(response, path, repeated)

        def timeout(error: BaseException) -> float:
            return self.retry_timeout if isinstance(error, UnavailableError) else 0

        return retrying(attempt, timeout, since=time.monotonic())

    def _send_once(self, method: str, path: str, query: dict[str, str] | None, body: Body) -> Any:
        import urllib3

        url, headers = f"{self.settings.host}{path}?{urlencode(query or {})}", self.login()
        if method == "PATCH":
            patch = "json-patch+json" if isinstance(body, list) else "apply-patch+yaml"
            headers["Content-Type"] = f"application/{patch}"
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT, read=READ_TIMEOUT if self.retry_timeout else CONNECT_TIMEOUT)
        try:
            return self._connection.pool.request(
                method, url, json=body, headers=headers, timeout=timeout, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(
                    f"the certificate of {self.settings.host} is not the one that context {self.context} trusts. "
                    "If the cluster was rebuilt, fetch its kubeconfig again."
                ) from error
            cause = "no answer" if "timed out" in str(error) else str(error).rpartition(": ")[2]
            raise UnavailableError(self._unreachable(cause)) from None

    def _content(self, response: Any, path: str, repeated: bool) -> bytes:
        status = response.status
        self.warnings |= {warning.partition(" - ")[2] for warning in response.headers.getlist("Warning")}
        if 300 <= status < 400 or (status < 300 and "html" in response.headers.get("Content-Type", "")):
            raise InputError(f"{self.settings.host} is a web page, not the API server. Check context {self.context}.")
        if status < 300:
            return response.data
        cause = _message(response.data) or f"HTTP {status}"
        if status == 401:
            cause = f"the cluster does not accept the login of context {self.context}. Sign in again."
        # The server answers 500 for the log of a node that is away, which says nothing of the cluster.
        if not is_transient(status) or (status == 500 and path.endswith("/log")):
            raise RefusedError(status, cause, repeated)
        raise ServerError(status, self._unreachable(cause))

    def _unreachable(self, cause: str) -> str:
        return f"cannot reach the cluster of context {self.context} at {self.settings.host}: {cause}"


class _Connection(NamedTuple):
    context: str
    settings: Any
    pool: Any


def _connect(kubeconfig: Path | Object | None, context: str | None, environ: Mapping[str, str]) -> _Connection:
    default = Path(environ.get("HOME", "~"), ".kube/config")
    named = "" if isinstance(kubeconfig, dict) else str(kubeconfig or environ.get("KUBECONFIG") or default)
    paths = [Path(path).expanduser() for path in named.split(os.pathsep)]
    files = os.pathsep.join(str(path) for path in paths if path.is_file() and path.stat().st_size)
    in_pod = "KUBERNETES_SERVICE_HOST" in environ and not (kubeconfig or "KUBECONFIG" in environ)
    if not (isinstance(kubeconfig, dict) or files or (in_pod and context in (None, IN_CLUSTER))):
        raise NoClusterError(f"there is no kubeconfig at {named}. Fetch the cluster's, or set KUBECONFIG.")

    import yaml
    from kubernetes import config  # half a second, which a dry run without a cluster saves
    from kubernetes.client import Configuration, rest

    settings = Configuration()
    try:
        if isinstance(kubeconfig, dict):
            config.load_kube_config_from_dict(kubeconfig, context, settings, persist_config=False)
            context = context or kubeconfig["current-context"]
        elif files:
            context = _load_files(files, context, settings)
        else:
            pod = config.incluster_config
            loader = pod.InClusterConfigLoader(pod.SERVICE_TOKEN_FILENAME, pod.SERVICE_CERT_FILENAME, environ=environ)
            loader.load_and_set(settings)
            settings.proxy = None  # a pod's HTTPS_PROXY is for the way out of the cluster
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
        # A parser's message would quote the file, keys and all.
        cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error)
        which = "the platform's kubeconfig" if isinstance(kubeconfig, dict) else f"the kubeconfig {named}"
        raise NoClusterError(f"cannot use {which}: {cause}") from None
    return _Connection(context or IN_CLUSTER, settings, rest.RESTClientObject(settings).pool_manager)


def _load_files(files: str, context: str | None, settings: Any) -> str:
    """Fills in `settings` from kubeconfig files, and returns the name of the context that was used."""
    from kubernetes import config

    merged = config.kube_config.KubeConfigMerger(files)
    known = [entry["name"] for entry in merged.config["contexts"].value]
    # The first file that names one, as for kubectl. The Python client would take the last.
    context = context or next(filter(None, (each.get("current-context") for each in merged.config_files.values())), "")
    if not context:
        raise config.ConfigException("it has no current context. Give --context")
    if context not in known:
        raise InputError(f'{files} has no context "{context}"{did_you_mean(context, known)}')
    config.load_kube_config(files, context, settings, persist_config=False)
    if not (settings.api_key or settings.cert_file):
        _refuse_failed_plugin(merged.config, context)
    return context


def _refuse_failed_plugin(kubeconfig: Any, context: str) -> None:
    """The Kubernetes client logs such a failure, and goes on with no login."""
    name = kubeconfig["contexts"].get_with_name(context)["context"].safe_get("user")
    user = kubeconfig["users"].get_with_name(name, safe=True) if name else None
    if user and (plugin := user["user"].safe_get("exec")):
        raise NoClusterError(
            f"context {context} signs in with {plugin['command']}, which is missing or failed. Install it (for "
            "kubelogin: az aks install-cli), and sign in."
        )


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return ""
