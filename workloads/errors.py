"""The failures that reach a user as a message, each with its exit status."""

import difflib
import importlib.util
from collections.abc import Iterable


class TuneyardError(Exception):
    """Something that the user can act on. The message says where, what, and what to do."""

    exit_status = 1


class InputError(TuneyardError):
    """A mistake in what the user gave: a flag, a file, a name, a credential."""

    exit_status = 2


class JobError(TuneyardError):
    """The job or its verification failed, and would fail the same way again."""


class UnavailableError(TuneyardError):
    """A store, hub or cluster stayed out of reach through every retry. A later attempt may work."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: a suggestion, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def require_extra(extra: str, *modules: str) -> None:
    """Stops with the install command unless `modules` are installed. It imports none of them."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise InputError(
            f"this needs {' and '.join(missing)}, which the base install leaves out. "
            f"In Tuneyard's folder, run: pip install '.[{extra}]'"
        )
