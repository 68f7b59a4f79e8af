"""The gateway: an endpoint's only door. It checks the key, picks the result, and relays the engine's answer."""

import asyncio
import contextlib
import gc
import hmac
import json
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from workloads.errors import InputError, Reason
from workloads.serving import protocol
from workloads.serving.catalog import Catalog
from workloads.serving.engine import EngineFactory, Unavailable
from workloads.serving.protocol import ApiError
from workloads.serving.router import Route, Router
from workloads.serving.settings import KEY_VARIABLE, GatewaySettings, GatewayStatus, State
from workloads.storage.store import open_store

log = logging.getLogger(__name__)

HEALTH, STATUS = "/health", "/status"
# In seconds.
DRAIN_TIMEOUT = 10.0
"""How long running requests may go on, by default, once the gateway is told to stop."""
STALLED_TIMEOUT = 60.0
"""A caller that reads nothing for this long is dropped, since its request would keep the GPU."""
_CONNECT_TIMEOUT = 10.0
_KEEPALIVE = 2.0  # vLLM closes an unused connection after 5, and a request sent at that moment would fail
_REPORT_INTERVAL = 0.2

_ENGINE_LOST = Unavailable(Reason.UNAVAILABLE, "The engine stopped answering. The endpoint is restoring it.")


def run(
    settings: GatewaySettings,
    engines: EngineFactory,
    *,
    key: str,
    previous: GatewayStatus | None = None,
    on_status: Callable[[GatewayStatus], None] = lambda status: None,
    on_listening: Callable[[str], None] = lambda url: None,
    is_taking_over: Callable[[], bool] = lambda: False,
    drain_timeout: float = DRAIN_TIMEOUT,
) -> None:
    """Runs a gateway until SIGTERM or SIGINT, and then leaves its engines.

    Args:
        settings: What it serves, and where it listens.
        engines: Makes its engines.
        key: The API key that callers need.
        previous: The last status before a restart. An idle endpoint stays idle, and each name keeps its fallback.
        on_status: Is called in a thread with each new status, and again if it raises an error.
        on_listening: Is given the gateway's address, without /v1.
        is_taking_over: While this holds, the gateway listens only once its names are checked. Until then, callers
            stay with the gateway that it replaces.
        drain_timeout: For how many seconds running requests may go on after the signal.

    Raises:
        InputError: The port is taken, or the key is empty.
    """

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        catalog = Catalog(open_store(settings.store, wait_out_outages=False))
        options: dict[str, Any] = {"previous": previous, "on_status": on_status, "is_taking_over": is_taking_over}
        async with listening(settings, catalog, engines, key=key, drain_timeout=drain_timeout, **options) as url:
            on_listening(url)
            await stop.wait()

    _collect_old_garbage_sooner()
    asyncio.run(until_signalled())


@contextlib.asynccontextmanager
async def listening(
    settings: GatewaySettings,
    catalog: Catalog,
    engines: EngineFactory,
    *,
    key: str,
    previous: GatewayStatus | None = None,
    on_status: Callable[[GatewayStatus], None] = lambda status: None,
    is_taking_over: Callable[[], bool] = lambda: False,
    drain_timeout: float = DRAIN_TIMEOUT,
) -> AsyncIterator[str]:
    """Runs a gateway for the results in `catalog` while the block lasts, and yields its address. See `run`."""
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tuneyard-adapters-")))
        router = Router(settings, catalog, engines, folder, previous)
        stack.push_async_callback(router.close)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
        )
        routes = _Routes(router, await stack.enter_async_context(session))
        app = application(key)
        app.router.add_get(STATUS, routes.status)
        app.router.add_get(protocol.MODELS, routes.models)
        app.router.add_get(protocol.MODELS + "/{name:.+}", routes.model)
        for path in (protocol.CHAT, protocol.COMPLETIONS):
            app.router.add_post(path, routes.complete)
        runner = await stack.enter_async_context(running(app, drain_timeout))
        for work in (router.follow_aliases(), router.manage_engines(), _report(router, on_status)):
            stack.push_async_callback(_cancel, asyncio.create_task(work))
        while is_taking_over() and router.status().state is State.STARTING:
            await asyncio.sleep(_REPORT_INTERVAL)
        try:
            await web.TCPSite(runner, settings.host, settings.port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InputError(f"cannot listen on port {settings.port} ({cause}). Choose another with --port.") from None
        yield f"http://{settings.host}:{runner.addresses[0][1]}"


def application(key: str, max_body_bytes: int = protocol.MAX_BODY_BYTES) -> web.Application:
    """Returns an application with a health check, whose other routes need `key`. Raises InputError if that is empty."""
    if not key.strip():
        raise InputError(f"{KEY_VARIABLE} is empty. Set it to a key, or unset it.")
    middlewares = [protocol.errors_in_openai_form, _requiring(key)]
    app = web.Application(middlewares=middlewares, client_max_size=max_body_bytes)
    app.router.add_get(HEALTH, _health)
    return app


@contextlib.asynccontextmanager
async def running(app: web.Application, drain_timeout: float = DRAIN_TIMEOUT) -> AsyncIterator[web.AppRunner]:
    """Yields a runner for `app` that cancels a request's handler when its caller goes away."""
    # aiohttp logs the line of a request that it cannot parse, and that line may hold the key.
    silent = logging.Logger("aiohttp", logging.CRITICAL)
    options: dict[str, Any] = {"access_log": None, "logger": silent, "auto_decompress": False}
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=drain_timeout, **options)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


class _Routes:
    def __init__(self, router: Router, session: aiohttp.ClientSession) -> None:
        self._router, self._session = router, session

    async def status(self, request: web.Request) -> web.Response:
        return web.json_response(self._router.status().model_dump(mode="json"))

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(self._listed().values())})

    async def model(self, request: web.Request) -> web.Response:
        return web.json_response(self._listed()[self._router.reference_of(request.match_info["name"])])

    async def complete(self, request: web.Request) -> web.StreamResponse:
        fields = await protocol.read_request(request)
        with self._router.routing(fields["model"]) as route:
            body = protocol.for_engine(request.path, fields, route.result.request_defaults)
            body["model"] = route.result.engine_name
            url, headers = route.engine.url + request.path, {"Authorization": f"Bearer {route.engine.key}"}
            try:
                # Leaving this block early closes the connection, at which the engine drops the request.
                async with self._session.post(url, json=body, headers=headers, allow_redirects=False) as reply:
                    if reply.status != HTTPStatus.OK:
                        raise _engine_error(reply.status, await reply.read())
                    if reply.content_type == "text/event-stream":
                        return await _relay(request, reply, route)
                    return web.Response(body=_renamed(await reply.read(), route), content_type="application/json")
            except aiohttp.ClientError:
                raise ApiError.unavailable(_ENGINE_LOST) from None

    def _listed(self) -> dict[str, dict[str, Any]]:
        idle = {"reason": Reason.IDLE, "message": "The endpoint is idle. A request wakes it."}
        return {
            model.name: {"id": model.name, "object": "model", "created": 0, "owned_by": "tuneyard"}
            | model.model_dump(mode="json", include={"result", "reason", "message"})
            | ({} if model.result or model.reason else idle)
            for model in self._router.status().models
        }


async def _relay(request: web.Request, reply: aiohttp.ClientResponse, route: Route) -> web.StreamResponse:
    """Passes a stream on line by line, without parsing it."""
    # The last header keeps nginx, as an ingress, from holding the stream back.
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response, unfinished = web.StreamResponse(headers=headers), b""
    try:
        await response.prepare(request)
        try:
            async for received in reply.content.iter_any():
                lines, end, unfinished = (unfinished + received).rpartition(b"\n")
                if end:
                    async with asyncio.timeout(STALLED_TIMEOUT):
                        await response.write(_renamed(lines + end, route))
        except aiohttp.ClientError:  # if that was the caller's connection, this write fails too
            await response.write(b"\n" + protocol.event(ApiError.unavailable(_ENGINE_LOST).body))
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
    return response


def _renamed(content: bytes, route: Route) -> bytes:
    """Gives `model` the result's name. Quotes in an answer's own text are escaped, so that text cannot match."""
    result = route.result
    return content.replace(f'"model":"{result.engine_name}"'.encode(), f'"model":{json.dumps(result.name)}'.encode())


def _engine_error(status: int, content: bytes) -> ApiError:
    # An engine that has restarted knows no adapter until the router has loaded and checked it again.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND, HTTPStatus.SERVICE_UNAVAILABLE):
        return ApiError.unavailable(_ENGINE_LOST)
    try:
        error = json.loads(content)["error"]
        code = error["code"] if isinstance(error.get("code"), str) else None  # vLLM repeats the status there
        param = (error.get("param") or "").removeprefix("body.") or None
        return ApiError(error["message"] or "The engine failed. Its log says why.", status, param=param, code=code)
    except (ValueError, KeyError, TypeError, AttributeError):
        return ApiError(f"The engine answered with HTTP {status}.", HTTPStatus.BAD_GATEWAY)


def _requiring(key: str) -> Middleware:
    expected = key.strip().encode()

    @web.middleware
    async def require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(errors="replace"), expected)
        if has_key or request.match_info.handler is _health:
            return await handler(request)
        message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
        raise ApiError(message, HTTPStatus.UNAUTHORIZED, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    return require_key


async def _health(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


async def _report(router: Router, on_status: Callable[[GatewayStatus], None]) -> None:
    reported = None
    while True:
        if (status := router.status()) != reported:
            try:
                await asyncio.to_thread(on_status, status)
                reported = status
            except Exception as error:  # serving goes on while its status cannot be written
                log.warning("cannot report the endpoint's status: %s", error)
                await asyncio.sleep(DRAIN_TIMEOUT)
        await asyncio.sleep(_REPORT_INTERVAL)


def _collect_old_garbage_sooner() -> None:
    """Each connection that asyncio has closed is a cycle, and by default some 10,000 pile up before a collection."""
    gc.freeze()  # the imported modules, so that a full collection has little to visit
    gc.collect()  # renews the count of old objects, of which a quarter must be new for the next one
    gc.set_threshold(700, 1, 1)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
