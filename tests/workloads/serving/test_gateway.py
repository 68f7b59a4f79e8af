"""The gateway's routes and its router, over a stand-in engine."""

import contextlib
import functools
import gc
import json
import logging
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx2
import pytest
from aiohttp import web

from tests import commands
from tests.workloads.serving.results import steady_requests
from tests.workloads.serving.standin import DEFAULTS, RESULTS, StandinCatalog, StandinEngine
from workloads.client.connection import Connection
from workloads.errors import InputError, JobError, Reason, UnavailableError
from workloads.serving import gateway, protocol, router, vllm
from workloads.serving.catalog import require_one_base, spec_for
from workloads.serving.engine import MODEL_NAME, Unavailable
from workloads.serving.local.thread import in_a_thread
from workloads.serving.protocol import CHAT, COMPLETIONS
from workloads.serving.settings import GatewaySettings, GatewayStatus, State, key_in

KEY = "the-key-of-the-callers"
NO_GPU = Unavailable(Reason.WAITING_FOR_QUOTA, "No GPU is free.", 30)
HELLO = [{"role": "user", "content": "Hello"}]
until = functools.partial(commands.until, seconds=20, every=0.01)


class Endpoint:
    """A gateway, with all that is behind it. A new engine is unavailable for the reason in `obstacle`."""

    def __init__(self, stack, names, aliases, obstacle=None, previous=None, **settings):
        self.catalog, self.engines, self.obstacle, self.reports = StandinCatalog(**aliases), [], obstacle, []
        settings = GatewaySettings(**{"store": "", "results": names, "port": 0, "alias_poll_seconds": 0.01} | settings)
        options = {"key": KEY, "previous": previous, "on_status": self.reports.append}
        self.url = stack.enter_context(in_a_thread(gateway.listening(settings, self.catalog, self._engine, **options)))
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = stack.enter_context(
            httpx2.Client(base_url=self.url, headers=headers, trust_env=False, verify=False)
        )

    def _engine(self, spec):
        self.engines.append(StandinEngine(spec, self.obstacle))
        return self.engines[-1]

    def status(self):
        return GatewayStatus.model_validate(self.http.get("/status").json())

    def reaches(self, state):
        until(lambda: self.status().state is state)
        return self

    def ask(self, model, prompt="Hello", **fields):
        return self.http.post(COMPLETIONS, json={"model": model, "prompt": prompt, **fields})

    def answerer(self, model):
        return self.ask(model).raise_for_status().json()["model"]

    def held_stream(self, model):
        return self.http.stream("POST", COMPLETIONS, json={"model": model, "prompt": "hold", "stream": True})

    def send(self, content):
        """Returns a connection on which `content` has been sent."""
        connection = socket.create_connection(("127.0.0.1", httpx2.URL(self.url).port), timeout=10)
        connection.sendall(content.encode())
        return connection


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("workloads.client.connection.POLL_INTERVAL", 0.02)
    monkeypatch.setattr(router, "POLL_INTERVAL", 0.02)
    with contextlib.ExitStack() as stack:
        yield lambda *names, aliases={}, **options: Endpoint(stack, list(names), aliases, **options)


@pytest.fixture(scope="module")
def ready():
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "POLL_INTERVAL", 0.02)
        yield Endpoint(stack, ["first", "second", "wrong"], {}).reaches(State.READY)


def error_of(reply):
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    return reply.status_code, reply.json()["error"]["code"]


def post_head(length):
    return f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {length}\r\n\r\n"


ENGINE_ROUTES = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/tokenize", "/invocations", "/metrics", "/docs"]


@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer é".encode()])
def test_without_the_key_only_the_health_check_answers(ready, header):
    paths = [CHAT, COMPLETIONS, "/v1/models", "/v1/models/first", "/status", "/", "/health/", *ENGINE_ROUTES]
    for method in ("GET", "POST", "OPTIONS"):
        for path in paths:
            reply = ready.http.request(method, path, headers={"Authorization": header}, json={"model": "first"})
            assert error_of(reply) == (401, "invalid_api_key"), (method, path)
    assert ready.http.get("/health", headers={"Authorization": header}).json() == {"status": "ok"}


def test_key_reaches_no_log_even_in_a_request_that_cannot_be_parsed(ready, caplog):
    with caplog.at_level(logging.DEBUG), ready.send(f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n") as sent:
        assert b" 400 " in sent.recv(1000)
        assert ready.answerer("first") == "first"
    assert KEY not in caplog.text + repr(ready.reports) + repr(Connection(ready.url, KEY))


@pytest.mark.parametrize("key", ["short", "sixteen characters\nand a line", "é" * 20])
def test_weak_or_unsendable_key_is_refused_without_being_shown(key):
    with pytest.raises(InputError) as refused:
        key_in({"TUNEYARD_API_KEY": key})
    assert key not in str(refused.value)


@pytest.mark.parametrize("path", ENGINE_ROUTES)
def test_engines_other_routes_are_not_passed_on(ready, path):
    assert error_of(ready.http.post(path, json={"model": "first", "lora_name": "x"})) == (404, None)


@pytest.mark.parametrize("model", [MODEL_NAME, "base", RESULTS["wrong"].engine_name, RESULTS["first"].engine_name])
def test_engines_own_names_cannot_be_reached(ready, model):
    assert error_of(ready.ask(model)) == (404, "model_not_found")


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (with_part({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/"}}), "messages[0].content"),
        (with_part({"video_url": "http://127.0.0.1:1/"}), "messages[0].content"),
        ({"messages": [{"role": "user", "content": {"image_url": "http://127.0.0.1:1/"}}]}, "messages[0].content"),
        ({"response_format": {"json_schema": {"schema": {"$ref": "http://127.0.0.1:1/"}}}}, "response_format"),
        ({"kv_transfer_params": {"remote_host": "127.0.0.1"}}, "kv_transfer_params"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"temprature": 0}, "temprature"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [*HELLO, {"role": "asistant", "content": "Hi"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "contents": "Hello"}]}, "messages[0].content"),
        ({"prompt": "Hello"}, "prompt"),
        ({"top_k": 10**30}, "top_k"),
        ({"model": ["first"]}, "model"),
        ({"stop_token_ids": [[1]]}, "stop_token_ids"),
        ({"n": 10**6}, "n"),
    ],
)
def test_bad_field_is_named_and_reaches_no_engine(ready, fields, param):
    before = len(ready.engines[0].requests)
    reply = ready.http.post(CHAT, json={"model": "first", "messages": HELLO} | fields)
    assert (error_of(reply), reply.json()["error"]["param"]) == ((400, None), param)
    assert len(ready.engines[0].requests) == before


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b"[" * 10**5], ids=range(6))
def test_body_that_is_no_json_object_is_refused(ready, body):
    assert error_of(ready.http.post(CHAT, content=body)) == (400, None)


def test_oversized_body_is_refused_before_it_is_sent_or_as_it_arrives(ready):
    with ready.send(post_head(10**10)) as connection:
        assert b" 413 " in connection.recv(1000)
    pieces = (b" " * (1 << 20) for _ in range((protocol.MAX_BODY_BYTES >> 20) + 1))
    assert error_of(ready.http.post(CHAT, content=pieces)) == (413, "request_too_large")


def test_refused_requests_are_freed_without_the_garbage_collector(ready):
    def bodies():
        return sum(type(each) is web.Request and each.path == COMPLETIONS for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        for model in ("unknown", "wrong", None):
            assert ready.ask(model).is_error
        pieces = (b" " * (1 << 20) for _ in range((protocol.MAX_BODY_BYTES >> 20) + 1))
        assert ready.http.post(COMPLETIONS, content=pieces).is_error
        until(lambda: ready.http.get("/health") and not bodies())
    finally:
        gc.enable()


def test_each_result_gets_its_own_template_and_arguments(ready):
    part = {"type": "text", "text": "Hello", "uuid": "1", "image_url": "http://127.0.0.1:1/"}
    asked = with_part(part) | {"user": "me", "stop_token_ids": [3], "chat_template_kwargs": {"think": True}}
    ready.http.post(CHAT, json={"model": "first"} | asked).raise_for_status()
    ready.http.post(CHAT, json={"model": "second", "messages": HELLO}).raise_for_status()
    ready.ask("first").raise_for_status()
    first, second = RESULTS["first"].engine_name, RESULTS["second"].engine_name
    merged = DEFAULTS | {"stop_token_ids": [3, 7], "chat_template_kwargs": {"tone": "warm", "think": True}}
    assert ready.engines[0].requests[-3:] == [
        {"model": first, "messages": HELLO} | merged,
        {"model": second, "messages": HELLO},
        {"model": first, "prompt": "Hello", "stop_token_ids": [7]},
    ]


def test_developer_message_is_a_system_message_as_in_training(ready):
    ready.http.post(CHAT, json={"model": "second", "messages": [{"role": "developer", "content": "Be brief."}]})
    assert ready.engines[0].requests[-1]["messages"] == [{"role": "system", "content": "Be brief."}]


def test_stream_is_passed_on_as_it_comes_under_the_results_name(serve):
    endpoint = serve("@bot", aliases={"bot": "first"}).reaches(State.READY)
    expected = {"model": "first", "choices": [{"text": f'"model":"{RESULTS["first"].engine_name}"'}]}
    with endpoint.held_stream("bot") as reply:
        lines = filter(None, reply.iter_lines())
        assert json.loads(next(lines).removeprefix("data:")) == expected
        endpoint.engines[0].release.set()
        assert list(lines) == [f"data: {protocol.compact(expected)}", "data: [DONE]"]


def test_stream_that_the_engine_breaks_off_ends_with_an_error(serve):
    endpoint = serve("first").reaches(State.READY)
    answer = Connection(f"{endpoint.url}/v1", KEY).stream({"model": "first", "prompt": "hold"})
    assert next(answer)
    endpoint.engines[0].breaks = True
    endpoint.engines[0].release.set()
    with pytest.raises(JobError):
        next(answer)


@pytest.mark.parametrize("stream", [False, True])
def test_caller_who_leaves_frees_the_engine(ready, stream):
    body = json.dumps({"model": "first", "prompt": "hold", "stream": stream})
    with ready.send(post_head(len(body)) + body):
        until(lambda: ready.engines[0].held == 1)
    until(lambda: ready.engines[0].held == 0)


def test_caller_who_reads_nothing_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(gateway, "STALLED_TIMEOUT", 0.05)
    endpoint = serve("first").reaches(State.READY)
    body = json.dumps({"model": "first", "prompt": "flood", "stream": True})
    with endpoint.send(post_head(len(body)) + body):
        until(lambda: endpoint.engines[0].requests and endpoint.engines[0].was_cut_off)


def test_name_answers_only_after_its_check(serve):
    endpoint = serve("first", obstacle=NO_GPU)
    endpoint.catalog.gate.clear()
    until(lambda: endpoint.engines)[0].unavailable = None
    until(lambda: endpoint.catalog.checked)
    assert error_of(endpoint.ask("first")) == (503, Reason.STARTING)
    endpoint.catalog.gate.set()
    assert endpoint.reaches(State.READY).answerer("first") == "first"


def test_name_that_fails_its_check_is_unloaded_and_leaves_the_others_alone(ready):
    assert error_of(ready.ask("wrong")) == (503, Reason.VERIFICATION_FAILED)
    listed = {model["id"]: model["result"] for model in ready.http.get("/v1/models").json()["data"]}
    assert listed == {"first": "first", "second": "second", "wrong": None}
    until(lambda: RESULTS["wrong"].engine_name not in ready.engines[0].loaded)
    assert ready.catalog.checked.count("wrong") == 1


def test_endpoint_with_no_right_result_holds_no_gpu_until_its_alias_moves(serve):
    endpoint = serve("@bot", aliases={"bot": "wrong"}).reaches(State.FAILED)
    until(lambda: endpoint.engines[0].is_stopped)
    assert error_of(endpoint.ask("bot")) == (503, Reason.VERIFICATION_FAILED)
    endpoint.catalog.aliases["bot"] = "first"
    assert endpoint.reaches(State.READY).answerer("bot") == "first"


@pytest.mark.parametrize(
    ("old", "new", "engines"), [("first", "second", 1), ("first", "large", 2), ("whole", "whole-2", 3)]
)
def test_no_request_fails_while_an_alias_moves_and_moves_back(serve, old, new, engines):
    endpoint = serve("@bot", aliases={"bot": old}).reaches(State.READY)
    with steady_requests(lambda: endpoint.answerer("@bot")) as answers:
        for name in (new, old):
            endpoint.catalog.aliases["bot"] = name
            until(lambda name=name: answers[-4:] == [name] * 4)
            until(lambda: sum(not engine.is_stopped for engine in endpoint.engines) == 1)
    assert (endpoint.catalog.checked, len(endpoint.engines)) == ([old, new, old], engines)


@pytest.mark.parametrize(("old", "new"), [("first", "second"), ("whole", "whole-2")])
def test_old_result_stays_until_its_last_request_has_ended(serve, old, new):
    endpoint = serve("@bot", aliases={"bot": old}).reaches(State.READY)
    (engine,) = endpoint.engines

    def is_kept():
        return RESULTS[old].engine_name in engine.loaded and not engine.is_stopped

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(endpoint.ask, "bot", "hold")
        until(lambda: engine.held)
        endpoint.catalog.aliases["bot"] = new
        until(lambda: endpoint.reports and endpoint.reports[-1].models[0].result == new)
        assert is_kept()
        engine.release.set()
        assert slow.result().json()["model"] == old
    until(lambda: not is_kept())
    if old == "first":
        until(lambda: [path.name for path in endpoint.catalog.folder.iterdir()] == [RESULTS[new].engine_name])


@pytest.mark.parametrize(
    ("names", "old", "new", "reason"),
    [
        ([], "first", "wrong", Reason.VERIFICATION_FAILED),
        ([], "whole", "wrong-whole", Reason.VERIFICATION_FAILED),
        ([], "first", "removed", Reason.INVALID_INPUT),
        (["second"], "first", "foreign", Reason.INVALID_INPUT),
        (["second"], "first", "whole", Reason.INVALID_INPUT),
    ],
)
def test_alias_that_moves_to_what_cannot_be_served_stays_and_says_so(serve, caplog, names, old, new, reason):
    endpoint = serve("@bot", *names, aliases={"bot": old}).reaches(State.READY)
    with steady_requests(lambda: endpoint.answerer("bot")) as answers:
        endpoint.catalog.aliases["bot"] = new
        until(lambda: endpoint.status().models[0].reason is reason)
        until(lambda: all(engine.is_stopped for engine in endpoint.engines[1:]) and answers)
    assert {*answers, endpoint.answerer("bot")} == {old}
    assert caplog.text.count(f"@bot stays with {old}") == 1


def test_old_model_answers_while_the_new_one_waits_for_a_gpu_or_cannot_start(serve):
    endpoint = serve("@bot", aliases={"bot": "whole"}).reaches(State.READY)
    endpoint.obstacle, endpoint.catalog.aliases["bot"] = NO_GPU, "whole-2"
    until(lambda: endpoint.status().models[0].reason is Reason.WAITING_FOR_QUOTA)
    assert endpoint.answerer("bot") == "whole"
    endpoint.engines[1].unavailable = Unavailable(Reason.OUT_OF_MEMORY, "Too large.", is_final=True)
    until(lambda: endpoint.engines[1].is_stopped)
    assert (endpoint.answerer("bot"), endpoint.status().models[0].reason) == ("whole", Reason.OUT_OF_MEMORY)


def test_outage_of_the_store_fails_no_request(serve):
    endpoint = serve("@bot", aliases={"bot": "first"}).reaches(State.READY)
    endpoint.catalog.outage = UnavailableError("the store is out of reach")
    until(lambda: endpoint.status().models[0].reason is Reason.UNAVAILABLE)
    assert endpoint.answerer("bot") == "first"
    endpoint.catalog.outage = None
    until(lambda: not endpoint.status().models[0].reason)
    assert endpoint.catalog.checked == ["first"]


def test_idle_endpoint_gives_its_gpu_back_and_only_a_request_wakes_it(serve):
    endpoint = serve("@bot", aliases={"bot": "first"}, idle_minutes=0.005).reaches(State.IDLE)
    until(lambda: endpoint.engines[0].is_stopped)
    endpoint.obstacle, endpoint.catalog.aliases["bot"] = NO_GPU, "second"
    assert endpoint.http.get("/v1/models/bot").json()["reason"] == Reason.IDLE
    endpoint.ask("unknown")
    endpoint.http.post(COMPLETIONS, json={"model": "bot", "prompt": "Hello"}, headers={"Authorization": ""})
    assert endpoint.status().state is State.IDLE
    assert error_of(endpoint.ask("bot")) == (503, Reason.STARTING)
    until(lambda: error_of(endpoint.ask("bot")) == (503, Reason.WAITING_FOR_QUOTA))
    assert endpoint.ask("bot").headers["Retry-After"] == "30"
    endpoint.engines[-1].unavailable = endpoint.obstacle = None
    assert until(lambda: endpoint.ask("bot").json().get("model")) == "second"
    assert endpoint.catalog.checked[:2] == ["first", "second"]


def test_running_request_and_slow_start_do_not_count_as_idle(serve):
    busy = serve("first", idle_minutes=0.005).reaches(State.READY)
    with busy.held_stream("first"):
        starting = serve("first", idle_minutes=0.005, obstacle=router.STARTING)
        serve("first", idle_minutes=0.01, obstacle=NO_GPU).reaches(State.IDLE)
        assert (busy.status().state, starting.status().state) == (State.READY, State.STARTING)
    busy.reaches(State.IDLE)


def test_engine_that_restarts_is_loaded_and_checked_again(serve):
    endpoint = serve("first").reaches(State.READY)
    endpoint.catalog.gate.clear()
    endpoint.engines[0].loaded = {MODEL_NAME}
    assert endpoint.ask("first").status_code == 503
    until(lambda: endpoint.catalog.checked == ["first"] * 2)
    assert endpoint.ask("first").status_code == 503
    endpoint.catalog.gate.set()
    assert endpoint.reaches(State.READY).answerer("first") == "first"


def test_engine_that_fails_for_good_is_reported_and_replaced_at_the_next_request(serve):
    endpoint = serve("first", obstacle=Unavailable(Reason.ENGINE_FAILED, "It crashed.", is_final=True))
    connection = Connection(f"{endpoint.reaches(State.FAILED).url}/v1", KEY)
    with pytest.raises(JobError) as failure:
        connection.wait()
    assert (failure.value.reason, len(endpoint.engines)) == (Reason.ENGINE_FAILED, 1)
    endpoint.obstacle = None
    assert list(connection.stream({"model": "first", "prompt": "Hello"}))


def test_restarted_gateway_stays_idle_and_keeps_the_result_that_passed(serve):
    before = serve("@bot", aliases={"bot": "first"}, idle_minutes=0.002).reaches(State.IDLE).status()
    endpoint = serve("@bot", aliases={"bot": "wrong"}, previous=before)
    assert (until(lambda: endpoint.reports)[0].state, endpoint.engines) == (State.IDLE, [])
    assert until(lambda: endpoint.ask("bot").json().get("model")) == "first"


def test_port_that_is_taken_is_a_users_mistake(serve, ready):
    with pytest.raises(InputError, match="--port"):
        serve("first", port=httpx2.URL(ready.url).port)


@pytest.mark.parametrize("names", [("first", "foreign"), ("whole", "first"), ("first", "whole"), ("whole", "whole-2")])
def test_results_that_cannot_share_an_engine_are_refused(names):
    with pytest.raises(InputError):
        require_one_base([RESULTS[name] for name in names])


def test_rank_and_batch_size_are_ones_that_vllm_starts_with():
    flags = vllm.arguments(spec_for([RESULTS["first"], RESULTS["large"]]), "base", host="127.0.0.1", port=1)
    assert flags[flags.index("--max-lora-rank") + 1] == "256"
    assert "--enable-lora" not in vllm.arguments(spec_for([RESULTS["whole"]]), "whole", host="127.0.0.1", port=1)
    assert flags[flags.index("--max-num-seqs") + 1] == "128"


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3_coder", "qwen3_coder"),
        ("glm4moe", "glm45"),
        ("gemma4", "gemma4"),
        ("gptoss", "openai"),
        ("llama3_1", "llama3_json"),
        ("mistral_medium_3_5", "mistral"),
    ],
)
def test_parser_of_tool_calls_follows_from_the_template(template, parser):
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    assert vllm.tool_parser_for((templates / f"{template}.jinja").read_text()) == parser


def test_gateway_imports_neither_torch_nor_transformers():
    script = "import sys; sys.modules.update(torch=None, transformers=None); import workloads.serving.gateway"
    subprocess.run([sys.executable, "-c", script], check=True)
