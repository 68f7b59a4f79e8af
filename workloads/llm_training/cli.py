"""The command line of jobs: parses a verb, calls the client, and prints."""

import logging
import os
import sys
import tempfile
from pathlib import Path

from cyclopts import CycloptsError, UnknownCommandError, UnknownOptionError

from workloads.config.job import ELSEWHERE
from workloads.errors import InputError, TuneyardError
from workloads.llm_training import display
from workloads.llm_training.app import INTERRUPTED, app
from workloads.llm_training.verbs import (  # noqa: F401
    aliases,
    compare,
    export,
    jobs,
    platform,
    programs,
    prune,
    results,
    serving,
    training,
    usage,
)
from workloads.storage import disk


def main(arguments: list[str]) -> int:
    """Runs the verb in `arguments`, prints any error, and returns the exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or a client without torch is told to get it
    logging.getLogger("workloads").handlers = [display.Notices()]
    logging.getLogger("workloads").setLevel(logging.INFO)
    arguments, command = _split(arguments)
    try:
        verb, parsed, unparsed = app.parse_args(arguments, exit_on_error=False, print_error=False)
        with disk.writing_to(_places_written()):
            return verb(*parsed.args, **parsed.kwargs, **({"command": command} if "command" in unparsed else {})) or 0
    except CycloptsError as error:
        lacks_command = arguments[:1] == ["run"] and not command
        hint = " Your own command goes after --, as in: run -- python train.py" if lacks_command else ""
        failure: TuneyardError = InputError(_described(error) + hint)
    except TuneyardError as error:
        failure = error
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `convert | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    display.console(as_json=True).print(f"error: {failure}", style="red")
    if "--json" in arguments:
        display.print_json({"error": str(failure), "reason": failure.reason})
    return failure.exit_status


def _places_written() -> dict[Path, str]:
    return {
        Path.cwd(): "Free some space, or work in a folder on a larger disk.",
        Path(tempfile.gettempdir()): "Free some space, or set TMPDIR to a larger disk.",
    }


def _described(error: CycloptsError) -> str:
    if isinstance(error, UnknownOptionError):
        typed = (error.token.keyword or error.token.value).partition("=")[0]
        meant = "--" + ELSEWHERE.get(typed.lstrip("-").replace("-", "_"), "").replace("_", "-")
        if any(meant in argument.names for argument in error.argument_collection):
            return f"Unknown option: {typed}. Did you mean {meant}?"
    if isinstance(error, UnknownCommandError):  # the parser's own list is cut short, and lacks the platform's verbs
        return f"{str(error).partition(' Available commands')[0]} `submit` fine-tunes, and `--help` lists the verbs."
    return str(error)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns Tuneyard's own arguments, and the command after `run`'s first --, which no parser may see."""
    end = arguments.index("--") if arguments[:1] == ["run"] and "--" in arguments else len(arguments)
    return arguments[:end], arguments[end + 1 :]
