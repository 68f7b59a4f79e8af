"""Stands in for K3s's service, on the bed's cluster.

The server passes port 6443 on to the bed, and checks agents' tokens. Either kind registers its node and keeps it Ready.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import yaml

BED = ("10.77.0.1", 6443)
ISSUED = Path("/var/lib/rancher/k3s/server/agent-token")
KUBECONFIG = Path("/etc/rancher/k3s/k3s.yaml")
ASK = b"token "


def kubectl(*arguments, stdin=None):
    command = ["/var/kubectl", "--kubeconfig=/var/admin.conf", "--cache-dir=/var/kubecache", *arguments]
    subprocess.run(command, input=stdin, text=True, capture_output=True)


def serve(config):
    ISSUED.parent.mkdir(parents=True, exist_ok=True)
    if not ISSUED.exists():
        ISSUED.write_text(f"K10{secrets.token_hex(32)}::node:{Path(config['agent-token-file']).read_text().strip()}\n")
    admin = yaml.safe_load(Path("/var/admin.conf").read_text())
    admin["clusters"][0]["cluster"] |= {"server": "https://127.0.0.1:6443", "tls-server-name": "localhost"}
    KUBECONFIG.write_text(yaml.safe_dump(admin))
    listener = socket.create_server(("", 6443))

    def accept():
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def answer(near):
    with near, contextlib.suppress(OSError):
        first = near.recv(4096)
        if first.startswith(ASK):
            near.sendall(b"yes" if first == ASK + ISSUED.read_bytes() else b"no")
            return
        with socket.create_connection(BED) as far:
            far.sendall(first)
            threading.Thread(target=copy, args=[near, far], daemon=True).start()
            copy(far, near)


def copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def join(config):
    server, token = urlsplit(config["server"]), Path(config["token-file"]).read_bytes()
    with socket.create_connection((server.hostname, server.port)) as connection:
        connection.sendall(ASK + token)
        if connection.recv(3) != b"yes":
            sys.exit(f"not authorized: {token.decode()}")


def main(unit):
    config = yaml.safe_load(Path("/etc/rancher/k3s/config.yaml").read_text())
    (serve if unit == "k3s" else join)(config)
    name, labels = config["node-name"], {"node-role.kubernetes.io/control-plane": "true"} if unit == "k3s" else {}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
    kubectl("apply", "--server-side", "-f", "-", stdin=json.dumps(node))
    Path(f"/run/{unit}.pid").write_text(str(os.getpid()))
    while True:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now}]}}
        kubectl("patch", "node", name, "--subresource=status", "-p", json.dumps(ready))
        time.sleep(10)


if __name__ == "__main__":
    main(sys.argv[1])
