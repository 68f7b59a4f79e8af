"""The supervisor, started with the command that an engine's manifest has."""

import hashlib
import http.client
import os
import socket
import subprocess
import sys

import pytest

from tests.commands import until
from tests.workloads.launchers.kubernetes.endpoint.drafts import container_of, draft
from workloads.launchers.kubernetes.endpoint.supervisor import MIDDLEWARE

SERVER = f"""
import asyncio, pkgutil
print("loading")
async def app(scope, receive, send): await send({{"status": 200}})
async def send(message): print(message.get("status", ""), end="")
guarded = pkgutil.resolve_name({MIDDLEWARE!r})(app)
for path, key in [("/health", b""), ("/invocations", b""), ("/invocations", b"wrong"), ("/invocations", b"secret")]:
    scope = {{"type": "http", "path": path, "headers": [(b"authorization", b"Bearer " + key)]}}
    asyncio.run(guarded(scope, None, send))
    print(end=" ")
print("\\nValueError: the cause")
raise RuntimeError("a consequence")
"""


@pytest.fixture
def supervisor(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    # Here it listens on loopback alone, and has no container's termination log.
    source = container_of(draft().engine)["command"][-1].replace("$$", "$").replace('(("", ', '(("127.0.0.1", ')
    (end := tmp_path / "end").touch()
    source = source.replace("/dev/termination-log", str(end))
    arguments = [str(port), tmp_path / "files", "KEY", "complete", sys.executable, "-c", SERVER]
    environ = os.environ | {"KEY": "secret", "HOME": str(tmp_path / "home")}

    def ask(method, path, body=None, key="secret"):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-c", source, *arguments], env=environ, stdout=subprocess.PIPE) as process:
        until(listens, 20, every=0.05)
        process.ask, process.port = ask, port
        yield process
        process.kill()


def test_files_arrive_whole_and_only_with_the_key_and_inside_the_folder(supervisor, tmp_path):
    assert supervisor.ask("PUT", "/a/b%20c", b"weights") == (200, hashlib.sha256(b"weights").hexdigest())
    assert supervisor.ask("PUT", "/a/other", key="wrong")[0] == supervisor.ask("DELETE", "/a", key="")[0] == 401
    assert supervisor.ask("PUT", "/../outside")[0] == supervisor.ask("DELETE", "/")[0] == 403
    with socket.create_connection(("127.0.0.1", supervisor.port)) as cut:
        cut.sendall(b"PUT /a/cut HTTP/1.0\r\nAuthorization: Bearer secret\r\nContent-Length: 9\r\n\r\nhalf")
        cut.shutdown(socket.SHUT_WR)
        assert b" 400 " in cut.recv(100)
    assert {path.name: path.read_bytes() for path in (tmp_path / "files/a").iterdir()} == {"b c": b"weights"}
    assert supervisor.ask("DELETE", "/a")[0] == 200 and supervisor.ask("HEAD", "/a/b%20c")[0] == 404


def test_the_server_starts_once_its_model_is_complete_and_its_first_exception_is_kept(supervisor, tmp_path):
    assert supervisor.ask("HEAD", "/complete")[0] == 404 and supervisor.poll() is None
    supervisor.ask("PUT", "/complete")
    assert supervisor.wait(20) == 1
    assert supervisor.stdout.readline() == b"loading\n"
    assert (tmp_path / "end").read_text() == "ValueError: the cause"


def test_the_server_can_import_a_guard_that_leaves_only_the_health_check_open(supervisor):
    supervisor.ask("PUT", "/complete")
    assert supervisor.stdout.read().splitlines()[1].split() == [b"200", b"401", b"401", b"200"]
