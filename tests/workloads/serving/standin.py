"""An engine with vLLM's routes and a catalog with no store, whose every step a test can hold up or break."""

import asyncio
import contextlib
import threading

from aiohttp import web

from workloads.errors import InputError, JobError, Reason
from workloads.serving import gateway, protocol, vllm
from workloads.serving.catalog import ServedResult
from workloads.serving.engine import MODEL_NAME, Adapter
from workloads.serving.protocol import ApiError


class StandinEngine(vllm.VllmEngine):
    """Answers with the name that it was asked for.

    A prompt "hold" is not finished until `release` is set, and "flood" streams until its connection is closed.
    """

    url, key = None, "the-engines-own-key"

    def __init__(self, spec, unavailable):
        self.spec, self.unavailable = spec, unavailable
        self.loaded, self.requests, self.held, self.is_stopped = {MODEL_NAME}, [], 0, False
        self.release, self.breaks, self.was_cut_off = threading.Event(), False, False
        self._stack = contextlib.AsyncExitStack()

    async def start(self):
        app = gateway.application(self.key)
        app.router.add_get(protocol.MODELS, self._models)
        app.router.add_post("/v1/{verb:(un)?load}_lora_adapter", self._control)
        app.router.add_post("/v1/{path:.*}", self._complete)
        runner = await self._stack.enter_async_context(gateway.running(app))
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def stop(self):
        self.is_stopped = True
        await self._stack.aclose()

    async def why_unavailable(self):
        return self.unavailable

    async def deliver(self, adapter):
        return str(adapter.folder)

    async def _models(self, request):
        return web.json_response({"data": [{"id": name} for name in self.loaded]})

    async def _control(self, request):
        change = self.loaded.add if request.match_info["verb"] == "load" else self.loaded.remove
        change((await request.json())["lora_name"])
        return web.Response()

    async def _complete(self, request):
        body = await request.json()
        self.requests.append(body)
        if body["model"] not in self.loaded:
            raise ApiError("no such model", 404)
        reply = {"model": body["model"], "choices": [{"text": f'"model":"{body["model"]}"'}]}
        if not body.get("stream"):
            await self._hold(body)
            return web.json_response(reply, dumps=protocol.compact)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if body.get("prompt") == "flood":
            try:
                while True:
                    await response.write(protocol.event("word " * 10_000))
            finally:
                self.was_cut_off = True
        await response.write(protocol.event(reply) + protocol.event(reply)[:20])  # a packet may end anywhere
        await self._hold(body)
        if self.breaks:
            request.transport.abort()
        else:
            await response.write(protocol.event(reply)[20:] + b"data: [DONE]\n\n")
        return response

    async def _hold(self, body):
        self.held += 1
        try:
            while body.get("prompt") == "hold" and not self.release.is_set():
                await asyncio.sleep(0.01)
        finally:
            self.held -= 1


class StandinCatalog:
    """Knows RESULTS. Those called "wrong..." fail their check, and no check ends while `gate` is shut."""

    def __init__(self, **aliases):
        self.aliases, self.checked, self.gate, self.outage = aliases, [], threading.Event(), None
        self.gate.set()

    def locate(self, reference):
        if self.outage:
            raise self.outage
        return self.aliases.get(reference.removeprefix("@"), reference)

    def read(self, url):
        if url not in RESULTS:
            raise InputError(f"there is no result {url}")
        return RESULTS[url]

    def fetch(self, result, folder):
        (folder / result.engine_name).mkdir(exist_ok=True)
        self.folder = folder
        return Adapter(result.engine_name, folder / result.engine_name)

    def check(self, result, engine):
        self.checked.append(result.name)
        assert self.gate.wait(30)
        if result.name.startswith("wrong"):
            raise JobError("it failed its fingerprint check.", Reason.VERIFICATION_FAILED)


def _result(name, model="base", rank=16, **fields):
    return name, ServedResult(name, url=name, digest="0123456789abcdef", model=model, rank=rank, **fields)


DEFAULTS = {"chat_template": "its own", "chat_template_kwargs": {"tone": "warm", "think": False}, "stop_token_ids": [7]}
RESULTS = dict(
    [
        _result("first", request_defaults=DEFAULTS),
        _result("second"),
        _result("wrong"),
        _result("large", rank=200),
        _result("foreign", model="another base"),
        *(_result(name, model=name, rank=0) for name in ("whole", "whole-2", "wrong-whole")),
    ]
)
