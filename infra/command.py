"""The `tuneyard` command: the verbs for jobs and the verbs for the platform under one name.

It imports only the command line that has the verb. A verb that needs an optional dependency imports it itself.
"""

import difflib
import sys
from importlib import metadata

from cyclopts import App, Group

from infra import __main__ as platform


def main(arguments: list[str] | None = None) -> int:
    """Runs one verb of either command line.

    Args:
        arguments: The words after `tuneyard`. By default those of this process.

    Returns:
        The exit status: 0 on success, 1 on a failure and 2 on bad input.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    first = arguments[0] if arguments else "--help"
    if first == "--version":
        print(f"tuneyard {metadata.version('tuneyard')}")
        return 0
    if first in _verbs(platform.app):
        return platform.main(arguments)

    from workloads.llm_training import cli as jobs

    if first in ("--help", "-h"):
        _print_help({"Jobs": jobs.app, "Platform": platform.app})
        return 0
    closest = difflib.get_close_matches(first, [*_verbs(jobs.app), *_verbs(platform.app)], n=1)
    # A misspelt verb goes to the command line that can suggest the right one.
    return platform.main(arguments) if closest and closest[0] in _verbs(platform.app) else jobs.main(arguments)


def _verbs(app: App) -> list[str]:
    return [name for name in app if not name.startswith("-")]


def _print_help(apps: dict[str, App]) -> None:
    overview = App(
        name="tuneyard",
        help="Fine-tunes and verifies language models, and builds the platform that they run on. "
        "`tuneyard VERB --help` lists a verb's options.",
        help_format="plaintext",
    )
    for title, app in apps.items():
        group = Group.create_ordered(title)
        for verb in _verbs(app):
            own = app[verb]
            overview.command(App(name=verb, help=own.help, group=group, show=own.show, sort_key=own.sort_key))
    overview.help_print([])
