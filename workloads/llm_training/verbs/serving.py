"""serve and chat."""

import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from workloads.errors import InputError
from workloads.llm_training import display
from workloads.llm_training.app import PROGRAM, DryRun, Json, app, client_at
from workloads.llm_training.flags import ChatFlags, ServeFlags
from workloads.llm_training.terminal import printable
from workloads.serving.settings import DEFAULT_IDLE_MINUTES, DEFAULT_PORT, KEY_VARIABLE

if TYPE_CHECKING:
    from workloads.client.connection import Connection
    from workloads.client.serving import Conversation

STATUS_INTERVAL = 2.0
MAX_NEW_TOKENS_OF_RAW_TEXT = 128


@app.command(sort_key=15)
def serve(
    *results: Annotated[str, Parameter(help="Names or @aliases, all of one base model. Default: the latest result.")],
    port: Annotated[int, Parameter(help=f"The port on this machine. 0 takes a free one. [default: {DEFAULT_PORT}]")] = (
        DEFAULT_PORT
    ),
    idle_minutes: Annotated[
        float,
        Parameter(help=f"Give the GPU back after this long unused. 0 never does. [default: {DEFAULT_IDLE_MINUTES:g}]"),
    ] = DEFAULT_IDLE_MINUTES,
    name: Annotated[
        str | None, Parameter(help="On a cluster: the endpoint's name. With no result, reach the one that has it.")
    ] = None,
    gpus: Annotated[int, Parameter(help="On a cluster: how many GPUs share the model. [default: 1]")] = 1,
    engine_image: Annotated[str | None, Parameter(help="On a cluster: a mirror of vLLM's image.")] = None,
    flags: ServeFlags = None,
    detach: Annotated[bool, Parameter(help="On a cluster: return once it answers.", negative=())] = False,
    dry_run: DryRun = False,
    force: Annotated[
        bool, Parameter(help="On a cluster: restart it, replace its key, or take another user's name.", negative=())
    ] = False,
    json: Json = False,
) -> int:
    """Give results an OpenAI-compatible endpoint. Each answers only once it has passed its fingerprint check."""
    client, out = client_at(flags), display.console(as_json=json)
    on_cluster = client.job.launcher.on_cluster
    if detach and not on_cluster:
        raise InputError("on this machine an endpoint lasts as long as `serve` runs. Leave --detach out.")
    if name and not on_cluster:
        raise InputError(f"only an endpoint on a cluster has a --name. To serve a result here: serve {name}")
    options: dict[str, Any] = {"name": name, "idle_minutes": idle_minutes, "gpus": gpus, "image": engine_image}
    if dry_run:
        manifests = client.endpoint_manifests(*results, **options)
        if manifests or json:
            display.print_manifests(manifests, json)
        else:
            out.print("It can be served. An endpoint on this machine has no manifests.")
        return 0
    out.print(f"Serving on {client.where}", style="bold")
    with (
        _stopping_on_sigterm(),
        client.serve(*results, port=0 if detach else port, force=force, **options) as connection,
    ):
        status = connection.status()
        if json:
            reach = {"url": None if detach else connection.url, "key_file": connection.key_file}
            document = {"name": connection.name, **{key: value and str(value) for key, value in reach.items()}}
            display.print_json(document | status.model_dump(mode="json", include={"state", "models"}))
            sys.stdout.flush()
        if detach:
            out.print(f"To reach it from this machine: serve --name {connection.name}")
            return int(any(model.reason or not model.last_checked for model in status.models))
        out.print(_how_to_call(connection, [model.name for model in status.models]))
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(STATUS_INTERVAL)
                connection.status()
    out.print(
        f"Disconnected; the endpoint goes on. End it with: cancel {connection.name}" if on_cluster else "Stopped."
    )
    return 0


@app.command(sort_key=16)
def chat(
    result: Annotated[str | None, Parameter(help="A job's name, an @alias, or a folder. Default: the latest.")] = None,
    /,
    *,
    system: Annotated[
        str | None, Parameter(help="The system message. Default: that of its training rows.", allow_leading_hyphen=True)
    ] = None,
    temperature: Annotated[float, Parameter(help="With 0 it takes the likeliest token. [default: 0]")] = 0,
    max_new_tokens: Annotated[int | None, Parameter(help="The most tokens in an answer.")] = None,
    flags: ChatFlags = None,
) -> None:
    """Talk to a result. Each line of standard input is a message, and an empty line starts a new conversation."""
    if result and " " in result and "/" not in result and not Path(result).exists():
        raise InputError(f"a message goes to standard input: echo {shlex.quote(result)} | {PROGRAM} chat")
    if not 0 <= temperature <= 2:
        raise InputError("--temperature must be from 0 to 2.")
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError("--max-new-tokens must be at least 1.")
    notes, is_typed = display.console(as_json=True), sys.stdin.isatty()
    with _stopping_on_sigterm(), client_at(flags).chat(result, system=system) as conversation:
        if conversation.continues_text:
            notes.print("It was trained on raw text, so it continues each line.")
            max_new_tokens = max_new_tokens or MAX_NEW_TOKENS_OF_RAW_TEXT
        elif conversation.system:
            notes.print(f"system: {conversation.system}")
        if is_typed:
            notes.print("An empty line starts a new conversation. Ctrl-D ends.")
        for line in _lines(is_typed):
            if line.strip():
                _answer(conversation, line, is_typed, temperature=temperature, max_tokens=max_new_tokens)
            else:
                conversation.clear()


def _how_to_call(connection: "Connection", names: list[str]) -> str:
    key = f"$(cat {shlex.quote(str(connection.key_file))})" if connection.key_file else f"${KEY_VARIABLE}"
    ending = "closes the tunnel" if connection.name else "stops it"
    return (
        f"Models: {', '.join(names)}. For any OpenAI client:\n"
        f'  export OPENAI_BASE_URL={connection.url} OPENAI_API_KEY="{key}"\n'
        f"Ctrl-C {ending}."
    )


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and history
        with contextlib.suppress(EOFError):
            while True:
                yield input("> ")
        print()
        return
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"line {number} of standard input is not UTF-8. Save it as UTF-8.") from None


def _answer(conversation: "Conversation", line: str, is_typed: bool, **fields: float | None) -> None:
    """Prints the answer to `line`. At a terminal, Ctrl-C or a refusal ends that answer alone."""
    try:
        for piece in conversation.ask(line, **fields):
            print(printable(piece), end="", flush=True)
    except (KeyboardInterrupt, InputError) as error:
        if not is_typed:
            raise
        if isinstance(error, InputError):
            display.console(as_json=True).print(f"error: {error}", style="red", end="")
    print(flush=True)


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Makes `kill` clean up as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
