"""The first process of an engine's pod. It runs the server, and receives the server's files from the gateway.

So the pod needs no key to the store, and installs nothing. It runs as `python3 -c` in the engine's own image, which is
why it uses only the standard library.

Arguments: PORT FOLDER KEY_VARIABLE AWAITED COMMAND...
The command starts once the file AWAITED exists in FOLDER. With "." it starts at once.
"""

import collections
import hashlib
import hmac
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

TERMINATION_LOG = Path("/dev/termination-log")
_MODULE = "tuneyard_supervisor"
MIDDLEWARE = f"{_MODULE}.RequireKey"
"""The name under which the server can import `RequireKey`."""
_KEY_VARIABLE = "TUNEYARD_ENGINE_KEY"
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): .*")


class Files(BaseHTTPRequestHandler):
    """HEAD, PUT and DELETE of the files in one folder, for a caller who has the key."""

    folder: Path
    key: str
    timeout = 300

    def do_HEAD(self) -> None:
        """Says whether a file exists."""
        if path := self._path():
            self._answer(HTTPStatus.OK if path.exists() else HTTPStatus.NOT_FOUND)

    def do_PUT(self) -> None:
        """Writes a file whole or not at all, and answers with its SHA-256."""
        if not (path := self._path()):
            return
        left, digest = int(self.headers.get("Content-Length", 0)), hashlib.sha256()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            with (partial := Path(scratch, "partial")).open("wb") as file:
                while left and (part := self.rfile.read(min(left, 1 << 20))):
                    left -= file.write(part)
                    digest.update(part)
            if not left:
                partial.replace(path)
        self._answer(HTTPStatus.BAD_REQUEST if left else HTTPStatus.OK, digest.hexdigest())

    def do_DELETE(self) -> None:
        """Removes a folder, if it exists."""
        if path := self._path():
            shutil.rmtree(path, ignore_errors=True)
            self._answer(HTTPStatus.OK)

    def log_message(self, *_: object) -> None:
        """Keeps requests out of the engine's log."""

    def _path(self) -> Path | None:
        path = (self.folder / unquote(self.path).lstrip("/")).resolve()
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), f"Bearer {self.key}".encode()):
            self._answer(HTTPStatus.UNAUTHORIZED)
        elif self.folder not in path.parents:
            self._answer(HTTPStatus.FORBIDDEN)
        else:
            return path
        return None

    def _answer(self, status: HTTPStatus, text: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


class RequireKey:
    """ASGI middleware that asks for the key on every route but /health. vLLM itself answers /invocations without one.

    Args:
        app: The server's application.
    """

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._expected = app, f"Bearer {os.environ[_KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[..., Awaitable[None]]) -> None:
        """Passes the request in `scope` on with `receive` and `send`, or refuses it."""
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": HTTPStatus.UNAUTHORIZED.value})
            await send({"type": "http.response.body"})


def _environment(key: str) -> dict[str, str]:
    """Returns the server's variables, with which it imports this script. That came as an argument, and is no file."""
    folder = Path.home() / ".tuneyard"
    folder.mkdir(exist_ok=True)
    (folder / f"{_MODULE}.py").write_text(sys.orig_argv[sys.orig_argv.index("-c") + 1], encoding="utf-8")
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(folder)])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), _KEY_VARIABLE: key}


def main(port: str, folder: str, key_variable: str, awaited: str, *command: str) -> int:
    """Serves the folder, runs the command, and returns a failure whenever that ends."""
    # A container's first process would ignore the signal. Its end takes the server along, and frees the GPU.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    Files.folder, Files.key = Path(folder).resolve(), os.environ[key_variable]
    for made in (Files.folder, Path.home()):
        made.mkdir(parents=True, exist_ok=True)
    threading.Thread(target=ThreadingHTTPServer(("", int(port)), Files).serve_forever, daemon=True).start()
    while not (Files.folder / awaited).exists():
        time.sleep(0.2)

    server = subprocess.Popen(
        command,
        env=_environment(Files.key),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    tail: collections.deque[str] = collections.deque(maxlen=300)

    def echo() -> None:
        for line in server.stdout or ():
            print(line, end="", flush=True)
            tail.append(line)

    (reader := threading.Thread(target=echo, daemon=True)).start()
    status = server.wait()
    reader.join(5)  # a worker that the server left behind may keep the pipe open
    # The last exception only says that a worker has failed. The first says why.
    causes = [found[0] for line in list(tail) if (found := _EXCEPTION.search(line))]
    if TERMINATION_LOG.exists():
        TERMINATION_LOG.write_text(causes[0][:1000] if causes else f"the server ended with status {status}")
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
