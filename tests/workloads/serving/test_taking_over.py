"""A gateway that replaces another, and shares its engine for a while."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import aiohttp
import pytest

from tests.workloads.launchers.kubernetes.endpoint.drafts import SPEC
from tests.workloads.serving.standin import RESULTS, StandinCatalog, StandinEngine
from workloads.serving import gateway
from workloads.serving.catalog import spec_for
from workloads.serving.cluster_engine import ClusterEngine
from workloads.serving.settings import GatewaySettings


@pytest.mark.parametrize("is_taking_over", [True, False])
def test_only_a_gateway_that_takes_over_listens_after_its_checks(is_taking_over):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    catalog, settings = StandinCatalog(), GatewaySettings(store="", results=["first"], port=address[1])
    catalog.gate.clear()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    async def during_the_check():
        while not catalog.checked:
            await asyncio.sleep(0.01)
        try:
            return listens()
        finally:
            catalog.gate.set()

    async def before_and_after():
        before, options = asyncio.create_task(during_the_check()), {"is_taking_over": lambda: is_taking_over}
        async with gateway.listening(settings, catalog, lambda spec: StandinEngine(spec, None), key="k", **options):
            return await before, listens()

    assert asyncio.run(before_and_after()) == (not is_taking_over, True)


@pytest.mark.parametrize(("drain_timeout", "finishes"), [(30, True), (0.01, False)])
def test_a_gateway_that_is_told_to_stop_finishes_a_stream_within_its_drain_timeout(drain_timeout, finishes):
    settings, headers = GatewaySettings(store="", results=["first"], port=0), {"Authorization": "Bearer k"}
    engine = StandinEngine(spec_for([RESULTS["first"]]), None)

    async def rest_of(reply):
        await asyncio.sleep(0.3)
        engine.release.set()
        with contextlib.suppress(aiohttp.ClientError):
            return await reply.text()
        return ""

    async def stream_through_the_stop():
        body, options = {"model": "first", "prompt": "hold", "stream": True}, {"drain_timeout": drain_timeout}
        async with aiohttp.ClientSession(headers=headers) as session:
            async with gateway.listening(settings, StandinCatalog(), lambda _: engine, key="k", **options) as url:
                while (reply := await session.post(f"{url}/v1/completions", json=body)).status != 200:
                    await asyncio.sleep(0.01)
                rest = asyncio.create_task(rest_of(reply))
            return await rest

    assert asyncio.run(stream_through_the_stop()).endswith("data: [DONE]\n\n") == finishes


def test_a_replaced_gateway_unloads_nothing():
    engine, asked = ClusterEngine(SPEC, None, SimpleNamespace(is_current=lambda: False)), []
    engine._request = engine._ask_supervisor = lambda *request: asked.append(request)
    asyncio.run(engine.unload("the-new-gateways"))
    assert asked == []


def test_up_to_three_results_need_the_same_engine():
    assert len({spec_for([RESULTS["first"]] * count) for count in (1, 2, 3)}) == 1
