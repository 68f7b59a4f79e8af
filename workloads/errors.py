"""The failures that reach a user as a message, each with its exit status."""

import difflib
import importlib.util
import json
import shlex
import sys
from collections.abc import Iterable
from enum import StrEnum, auto
from urllib.parse import unquote, urlsplit


class Reason(StrEnum):
    """Why a job is in its state, or why a command failed. Code and scripts branch on this, and never on a message."""

    # Waiting for admission.
    SUBMITTED = auto()
    WAITING_FOR_QUOTA = auto()
    NEVER_ADMISSIBLE = auto()
    PREEMPTED = auto()
    QUEUE_INACTIVE = auto()
    BUDGET_SPENT = auto()
    SUSPENDED = auto()
    OPERATOR_UNRESPONSIVE = auto()
    # Admitted.
    WAITING_FOR_NODES = auto()
    WAITING_FOR_DRIVER = auto()
    NO_CAPACITY = auto()
    PODS_REFUSED = auto()
    POD_SETUP_FAILED = auto()
    INSTALLING = auto()
    STARTING = auto()
    RUNNING = auto()
    # Something went wrong in a pod. The job's state says whether the cluster is still trying.
    IMAGE_PULL_FAILED = auto()
    IMAGE_UNSUITABLE = auto()
    INSTALL_FAILED = auto()
    CONTAINER_FAILED = auto()
    HEAD_LOST = auto()
    EVICTED = auto()
    # Ended.
    SUCCEEDED = auto()
    NOT_PROMOTED = auto()
    CANCELLED = auto()
    SUPERSEDED = auto()
    NOT_IMPROVED = auto()
    REQUIREMENT_NOT_MET = auto()
    SCORER_FAILED = auto()
    VERIFICATION_FAILED = auto()
    NO_RESULT = auto()
    COMMAND_FAILED = auto()
    OUT_OF_MEMORY = auto()
    DISK_FULL = auto()
    WORKER_LOST = auto()
    TIME_LIMIT = auto()
    STARTUP_TIMEOUT = auto()
    DEACTIVATED = auto()
    JOB_REJECTED = auto()
    INTERRUPTED = auto()
    NO_HEARTBEAT = auto()
    NOT_STARTED = auto()
    UNREADABLE = auto()
    JOB_ERROR = auto()
    # An endpoint with no engine.
    IDLE = auto()
    ENGINE_FAILED = auto()
    # A command was refused, or could not be carried out.
    INVALID_INPUT = auto()
    NAME_IN_USE = auto()
    OBJECT_CONFLICT = auto()
    NOT_OWNER = auto()
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    CANNOT_RESUME = auto()
    NO_LOGPROBS = auto()
    UNAVAILABLE = auto()

    @classmethod
    def parse(cls, code: object) -> "Reason":
        """Returns the reason with a stored or printed code, or JOB_ERROR for a code that this release does not know."""
        return next((reason for reason in cls if reason == code), cls.JOB_ERROR)


class TuneyardError(Exception):
    """Something that the user can act on. The message says where, what, and what to do.

    Args:
        message: The sentence for the user.
        reason: The cause, for programs. By default that of the error's class.
    """

    exit_status = 1
    reason = Reason.JOB_ERROR

    def __init__(self, message: str = "", reason: Reason | None = None) -> None:
        super().__init__(message)
        if reason:
            self.reason = reason


class InputError(TuneyardError):
    """A mistake in what the user gave: a flag, a file, a name, a credential."""

    exit_status = 2
    reason = Reason.INVALID_INPUT


class JobError(TuneyardError):
    """The job or its verification failed, and would fail the same way again."""


class UnavailableError(TuneyardError):
    """A store, hub or cluster stayed out of reach through every retry. A later attempt may work."""

    reason = Reason.UNAVAILABLE


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a suggestion from `choices` to append to a message about an unknown `word`, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def require_extra(extra: str, *modules: str, otherwise: str = "") -> None:
    """Checks that optional modules are installed, without importing them.

    Args:
        extra: The pip extra that provides the modules.
        modules: The names that the caller is about to import.
        otherwise: A sentence on how to do without them.

    Raises:
        InputError: A module is missing. The message has the install command.
    """
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        fault = f"this needs {' and '.join(missing)}, which the base install leaves out."
        fix = f"To install what is missing, run: {_install_command(extra)}"
        raise InputError(" ".join(filter(None, [fault, otherwise, fix])))


def _install_command(extra: str) -> str:
    """Returns the command that adds `extra` to this environment, from wherever Tuneyard itself was installed."""
    from importlib import metadata

    installed = next(iter(metadata.distributions(name="tuneyard")), None)
    origin = json.loads(installed.read_text("direct_url.json") or "{}") if installed else {}
    if not installed:
        wanted = [f".[{extra}]"]
    elif not origin:
        wanted = [f"tuneyard[{extra}]=={installed.version}"]
    elif repository := origin.get("vcs_info"):
        wanted = [f"tuneyard[{extra}] @ {repository['vcs']}+{origin['url']}@{repository['commit_id']}"]
    elif origin.get("dir_info", {}).get("editable"):
        wanted = ["-e", f"{unquote(urlsplit(origin['url']).path)}[{extra}]"]
    else:
        wanted = [f"tuneyard[{extra}] @ {origin['url']}"]
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
