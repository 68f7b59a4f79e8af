"""A loopback HTTP server for tests, and with it a proxy that fails on cue in front of a real store."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(answer, tls=None):
    """Gives its address. `answer(method, path, headers, body)` returns (status, headers, body), or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if reply := answer(self.command, self.path, self.headers, body):
                status, headers, content = reply
                self.send_response_only(status)
                for name, value in ({"content-length": len(content)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def azurite_behind(place, interfere):
    """Gives the variables that reach `place` through `interfere(method, path, forward)`."""
    text = place.environ["AZURE_STORAGE_CONNECTION_STRING"]
    real = urlsplit(text.partition("BlobEndpoint=")[2]).netloc

    def answer(method, path, headers, body):
        def forward():
            with contextlib.closing(http.client.HTTPConnection(real)) as connection:
                connection.request(method, path, body or None, dict(headers))
                reply = connection.getresponse()
                kept = {name.lower(): value for name, value in reply.getheaders()}
                for name in ("transfer-encoding", "connection", "keep-alive"):
                    kept.pop(name, None)
                return reply.status, kept, reply.read()

        return interfere(method, path, forward)

    with serving(answer) as address:
        yield {"AZURE_STORAGE_CONNECTION_STRING": text.replace(f"http://{real}", address)}
