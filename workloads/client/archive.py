"""Freezes a user's folder into a zip, without what Git would leave out."""

import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from workloads.errors import InputError

# Ray carries the zip to its workers in the head's memory.
LARGEST = 100_000_000

# A job's code can be read by all who share its namespace or its store. A .gitignore can let one through, with a !.
_KEYS = GitIgnoreSpec.from_lines(
    ["*.env", "*.tfstate", "*.tfstate.*", "kubeconfig", "*.kubeconfig", "id_rsa", "id_ecdsa", "id_ed25519"]
)

Rules = Mapping[Path, GitIgnoreSpec]
"""By the folder that they apply from, outermost first."""


def contents(folder: Path, without: Collection[Path] = ()) -> dict[str, Path]:
    """Returns the files that travel with a command, by their names from `folder`.

    Args:
        folder: The command's folder, as a resolved path.
        without: Resolved paths that stay behind.

    Raises:
        InputError: If the folder is missing, unreadable or too large.
    """
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    files, sizes = {}, Counter[str]()
    try:
        for path in _walk(folder, _rules_above(folder), without):
            name = path.relative_to(folder).as_posix()
            files[name], sizes[name] = path, path.stat().st_size
    except OSError as error:
        raise _unreadable(error) from error
    if sizes.total() > LARGEST:
        largest = ", ".join(f"{name} ({size / 1e6:,.0f} MB)" for name, size in sizes.most_common(3))
        raise InputError(
            f"{folder} holds {sizes.total() / 1e6:,.0f} MB, and {LARGEST // 10**6} MB may travel with a command. "
            f"The largest files are {largest}. List them in .gitignore and keep them in the store, or use --folder."
        )
    return files


def pack(files: Mapping[str, Path], archive: Path) -> None:
    """Writes `files`, by their names, into a zip at `archive`. Raises InputError for a file that cannot be read."""
    try:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
            for name, path in files.items():
                packed.write(path, name)
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object!r} is not UTF-8. Rename it, or list it in .gitignore.") from None
    except OSError as error:
        raise _unreadable(error) from error


def _walk(folder: Path, rules: Rules, without: Collection[Path]) -> Iterator[Path]:
    rules = {**rules, **_rules_in(folder)}
    for path in sorted(folder.iterdir()):
        # Hidden files are where keys are kept: .env, .git, .tuneyard.
        if path.name.startswith((".", "__pycache__")) or path in without or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_an_environment(path) and not _loops(path):
            yield from _walk(path, rules, without)


def _is_ignored(path: Path, rules: Rules) -> bool:
    """As in Git, the nearest rule that speaks of it decides."""
    for home, spec in reversed(list(rules.items())):
        name = path.relative_to(home).as_posix() + ("/" if path.is_dir() else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return path.is_file() and _KEYS.match_file(path.name)


def _rules_above(folder: Path) -> Rules:
    """The repository's, unless they leave out the very folder that was asked for."""
    root = next((each for each in [folder, *folder.parents] if (each / ".git").exists()), folder)
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(root)]
    rules = {home: spec for parent in above for home, spec in _rules_in(parent).items()}
    return {} if _is_ignored(folder, rules) else rules


def _rules_in(folder: Path) -> Rules:
    patterns: list[Any] = []
    for path in filter(Path.is_file, [folder / ".git/info/exclude", folder / ".gitignore"]):
        try:
            patterns += GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", errors="replace").splitlines()).patterns
        except ValueError as error:
            raise InputError(f"{path}: {error}. Correct that line, which decides what leaves this machine.") from None
    return {folder: GitIgnoreSpec(patterns)}


def _is_an_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _loops(folder: Path) -> bool:
    return any(parent.resolve() == folder.resolve() for parent in folder.parents)


def _unreadable(error: OSError) -> InputError:
    return InputError(f"cannot read {error.filename}: {error.strerror}. Mend that, or list it in .gitignore.")
