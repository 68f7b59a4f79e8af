"""Makes a write outlast a power cut, and reports a full disk as the place that is full."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from workloads.errors import JobError, Reason, TuneyardError


def flush(root: Path, name: str) -> None:
    """Waits until the file `name` under `root` is on the disk, with the folders that lead to it from there."""
    for part in (Path(name), *Path(name).parents):
        try:
            descriptor = os.open(root / part, os.O_RDONLY)
        except (FileNotFoundError, PermissionError):  # it has been deleted since, or may be written but not listed
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # some network file systems have no fsync
                raise
        finally:
            os.close(descriptor)


def is_full(error: BaseException) -> bool:
    """Returns whether `error` reports a full disk. Libraries in Rust and C++ pass on only the system's text."""
    return bool(re.search("No space left|Disk quota exceeded", str(error)))


@contextlib.contextmanager
def writing_to(places: Mapping[Path, str]) -> Iterator[None]:
    """Names the fullest of `places` if the block fails for want of disk space. A failed write seldom names its file.

    Args:
        places: The paths that the block may write under, each with what the user can do if its disk is full.

    Raises:
        JobError: With `Reason.DISK_FULL`.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, TuneyardError) or not is_full(error):
            raise
        place = min(places, key=_free_bytes)
        raise JobError(f"the disk that holds {place} is full. {places[place]}", Reason.DISK_FULL) from error


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in [path, *path.absolute().parents] if each.exists())).free
