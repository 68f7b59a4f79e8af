"""Reaches the built-in store, which opens no port outside its cluster, through the API server's port forwarding."""

import contextlib
import functools
import select
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from workloads.cluster.access import STORE, STORE_POD, STORE_PORT
from workloads.cluster.api import Api, Object
from workloads.errors import InputError, UnavailableError

_DATA = b"\0"  # the first byte of a message names its channel; the other channel carries an error


def reachable(environ: Mapping[str, str], api: Api, patience: float = 60) -> Mapping[str, str]:
    """`environ`, which opens a store from a pod, as it opens that store from this process.

    Only the built-in store's differs. Its pod is given `patience` seconds to become ready.
    """
    inside = f"http://{STORE}.{api.namespace}.svc:{STORE_PORT}"
    if environ.get("AWS_ENDPOINT_URL") != inside:
        return environ
    address = inside if api.context == "in-cluster" else _open(api, patience)
    # The last two keep the user's own settings for AWS from being mixed with these.
    return {**environ, "AWS_ENDPOINT_URL": address, "AWS_ENDPOINT_URL_S3": address, "AWS_SESSION_TOKEN": ""}


@functools.cache
def _open(api: Api, patience: float) -> str:
    """Listens on loopback until the process ends. Each connection finds the pod anew, so the pod may be replaced."""
    deadline = time.monotonic() + patience
    while trouble := trouble_with(api.get("Pod", STORE_POD)):
        if time.monotonic() >= deadline:
            raise UnavailableError(f"the store's pod {STORE_POD} {trouble}. See: python -m infra doctor")
        time.sleep(0.5)
    _connect(api).shutdown()  # so that a refusal is explained here, and is not later taken for an outage
    listener = socket.create_server(("127.0.0.1", 0))

    def accept() -> None:
        while True:
            threading.Thread(target=_carry, args=[listener.accept()[0], api], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def trouble_with(pod: Object | None) -> str | None:
    """Why the store's pod does not serve, as the end of a sentence. None if it does."""
    if pod is None:
        return "does not exist"
    status = pod.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    if "deletionTimestamp" in pod["metadata"]:
        return "is stopping"
    if conditions.get("Ready", {}).get("status") == "True":
        return None
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    causes = [*(container["state"].get("waiting", {}) for container in containers), *conditions.values()]
    return "is not ready" + next((f": {cause['message']}" for cause in causes if cause.get("message")), "")


def _connect(api: Api) -> Any:
    import websocket
    from kubernetes.stream.ws_client import create_websocket

    settings = api.settings
    server = urlsplit(settings.host)
    path = f"{server.path}/api/v1/namespaces/{api.namespace}/pods/{STORE_POD}/portforward"
    url = server._replace(scheme=server.scheme.replace("http", "ws"), path=path, query=f"ports={STORE_PORT}").geturl()
    headers = {auth["key"]: auth["value"] for auth in settings.auth_settings().values()}
    try:
        return create_websocket(settings, url, headers | {"sec-websocket-protocol": "v4.channel.k8s.io"})
    except (websocket.WebSocketException, OSError) as error:
        if getattr(error, "status_code", None) == 403:
            raise InputError(
                f"you may not forward a port to {STORE_POD}, which is the way to the store. "
                "Ask to be added to the platform file's users."
            ) from None
        raise UnavailableError(f"cannot forward a port to {STORE_POD} ({str(error).partition(' -+-')[0]})") from None


def _carry(near: socket.socket, api: Api) -> None:
    """On any failure the connection just closes, which the store's client retries."""
    import websocket

    failures = (InputError, UnavailableError, websocket.WebSocketException, OSError)
    with near, contextlib.suppress(*failures), contextlib.ExitStack() as stack:
        far = _connect(api)
        stack.callback(far.shutdown)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far.recv(), far.recv()  # each channel begins by naming its port
        while True:
            # What TLS has already decrypted does not wake a select.
            decrypted = isinstance(far.sock, ssl.SSLSocket) and far.sock.pending()
            if not decrypted and near in select.select([near, far], [], [])[0]:
                if not (data := near.recv(1 << 18)):
                    return
                far.send_binary(_DATA + data)
                continue
            opcode, message = far.recv_data(control_frame=True)
            if opcode == websocket.ABNF.OPCODE_BINARY and message.startswith(_DATA):
                near.sendall(message[1:])
            elif opcode not in (websocket.ABNF.OPCODE_PING, websocket.ABNF.OPCODE_PONG):
                return
