"""One interface over every storage scheme, with one policy for retries and one voice for errors."""

import contextlib
import functools
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import ObjectStore

from workloads.errors import InputError, JobError, Reason, TuneyardError, UnavailableError
from workloads.storage import disk, folder, keys, retry
from workloads.storage.backend import Backend
from workloads.storage.schemes import FORMS, scheme_of

Result = TypeVar("Result")
log = logging.getLogger(__name__)

_CONFLICTS = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
# In seconds. Azure says that a new role assignment can take ten minutes to reach the data plane.
OUTAGE_TIMEOUT, ROLE_TIMEOUT = 120.0, 600.0
# A store that has never answered is more likely mistyped than down.
FIRST_CONTACT_TIMEOUT = 15.0
# The kubelet takes up to two minutes to bring a changed Secret to a pod.
NEW_KEY_TIMEOUT = 300.0
# S3 takes 10,000 parts of at least 5 MiB, and Azure 50,000.
SMALLEST_PART, MOST_PARTS = 5 << 20, 10_000
# Sending a part counts against the timeout for its answer, so after a failure fewer parts share the line.
PARTS_AT_ONCE, PARTS_AFTER_A_FAILURE = 12, 2


def is_store_url(location: str) -> bool:
    """Returns whether `location` is the URL of a store, or of a place in one."""
    return scheme_of(location) is not None


def open_store(url: str, environ: Mapping[str, str] | None = None, *, wait_out_outages: bool = True) -> "Store":
    """Returns the store, or the place in one, at `url`. Nothing is contacted yet.

    Args:
        url: A store's URL, or a folder's path.
        environ: Environment variables, which override this process's own.
        wait_out_outages: With False, an outage or a missing role is reported at once.

    Raises:
        InputError: If `url` names no store.
    """
    if re.search(r"://[^/]*:[^@]*@", url):
        raise InputError("a store's URL cannot hold a key. docs/storage.md lists the variables that can.")
    if not re.match(r"\w+:/|[^/]*\.blob\.core\.", url):  # a URL that lacks a slash or its scheme is still no folder
        path = str(Path(url).expanduser().resolve())
        return Store(path, folder.backend(path))
    if not (scheme := scheme_of(url)) or "?" in url:
        raise InputError(f"{url.partition('?')[0]} is not a store. Give {FORMS} or a folder, with no query string.")
    backend = scheme.backend(url, {**os.environ, **(environ or {})})
    return Store(url.rstrip("/"), backend, wait_out_outages, environ)


class Store:
    """Files by key. Each write is atomic: a reader sees the whole file or none of it.

    The key "" is the URL itself, for one that names a file. A prefix is a folder: "a" covers "a/b", and not "ab".
    Every request raises InputError if it is refused, UnavailableError if the store stays out of reach, and JobError
    if a disk is full.
    """

    def __init__(
        self, url: str, backend: Backend, wait_out_outages: bool = True, environ: Mapping[str, str] | None = None
    ) -> None:
        self.url = url
        self.environ = environ
        """What it was opened with, which also opens the places that its documents name."""
        self._backend, self._wait_out_outages = backend, wait_out_outages
        self._has_answered, self._variables = False, {**os.environ, **(environ or {})}

    @property
    def on_disk(self) -> bool:
        """Whether its files are on this machine's disk."""
        return self._backend.folder is not None

    @property
    def folder(self) -> Path | None:
        """Where it is on this machine's disk, if it is."""
        return self._backend.folder and self._backend.folder / self._backend.prefix

    def url_of(self, key: str) -> str:
        """Returns the URL or path of the file or folder at `key`."""
        return f"{self.url}/{key.lstrip('/')}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        """Returns the content of the file at `key`, or None if there is none."""
        try:
            return self._call("read", lambda objects: bytes(objects.get(self._path(key)).bytes()))
        except FileNotFoundError:
            return None

    def read_part(self, key: str, start: int, length: int) -> bytes:
        """Returns `length` bytes from `start` of the file at `key`. Raises FileNotFoundError if there is none."""
        return self._call("read", lambda objects: bytes(objects.get_range(self._path(key), start=start, length=length)))

    def write(self, key: str, content: bytes | Path) -> None:
        """Stores `content`, which is bytes or a local file, at `key`, in place of any file that is there."""
        first = iter([PARTS_AT_ONCE])

        def put(objects: ObjectStore) -> None:
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            part = max(SMALLEST_PART, math.ceil(size / MOST_PARTS))
            objects.put(self._path(key), content, chunk_size=part, max_concurrency=next(first, PARTS_AFTER_A_FAILURE))
            self._flush(key)

        self._call("write to", put)

    def create(self, key: str, content: bytes) -> bool:
        """Stores `content` at `key` unless that is taken. Returns False if the key holds something else."""

        def put(objects: ObjectStore) -> bool:
            try:
                objects.put(self._path(key), content, mode="create")
            except _CONFLICTS:
                return False
            self._flush(key)
            return True

        return self._call("write to", put) or self.read(key) == content  # a retry may have met its own first attempt

    def download(self, key: str, path: Path) -> None:
        """Copies the file at `key` to `path`, whole or not at all. Raises FileNotFoundError if there is none."""

        def copy(objects: ObjectStore) -> None:
            found = objects.get(self._path(key))
            try:
                with disk.writing_to({path.parent: "Free some space there, and try again."}):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        file.writelines(found)
            except BaseException:
                with contextlib.suppress(OSError):
                    path.unlink()
                raise

        self._call("read", copy)

    def list(self, prefix: str = "", limit: int | None = None) -> dict[str, int]:
        """Returns the size of each file under `prefix`, by its name from there. `limit` keeps the first names only."""
        return {name: item["size"] for name, item in self._listing(prefix, limit).items()}

    def modified(self, prefix: str) -> dict[str, datetime]:
        """Returns when each file under `prefix` was last written, by its name from there."""
        return {name: item["last_modified"] for name, item in self._listing(prefix, None).items()}

    def file_names(self) -> Sequence[str]:
        """Returns the names of the files under the store's own URL, or one empty name if that URL is a file.

        Raises:
            InputError: If there is nothing at the URL.
        """
        if self.folder and self.folder.is_file():
            return [""]
        if names := self.list():
            return [*names]
        with contextlib.suppress(FileNotFoundError):
            if not self.folder and self.read_part("", 0, 1):
                return [""]
        raise InputError(f"there is nothing at {self.url}. Check the path.", Reason.NOT_FOUND)

    def folders(self, prefix: str) -> tuple[str, ...]:
        """Returns the names of the folders directly under `prefix`."""
        try:
            found = self._call("list", lambda objects: objects.list_with_delimiter(self._path(prefix) or None))
        except FileNotFoundError:
            return ()
        return tuple(sorted(path.rpartition("/")[2] for path in found["common_prefixes"]))

    def delete(self, key: str) -> None:
        """Deletes the file at `key`, if there is one."""

        def remove_one(objects: ObjectStore) -> None:
            with contextlib.suppress(FileNotFoundError):
                objects.delete(self._path(key))

        self._call("write to", remove_one)

    def remove(self, prefix: str) -> None:
        """Deletes every file under `prefix`."""
        for name in self.list(prefix):
            self.delete(f"{prefix}/{name}")
        if self.folder:
            # A write that was killed leaves a staging file, NAME#1, which obstore neither lists nor deletes.
            shutil.rmtree(self.folder / prefix, ignore_errors=True)

    @functools.cached_property
    def _objects(self) -> ObjectStore:
        return self._backend.connect()

    def _listing(self, prefix: str, limit: int | None) -> dict[str, Any]:
        path = self._path(prefix)

        def fetch(objects: ObjectStore) -> Sequence[Any]:
            # A server lists in the order of names, a page at a time. A folder lists in no order.
            if limit and not self.on_disk:
                return next(objects.list(path or None, chunk_size=limit), [])
            return objects.list(path or None).collect()

        try:
            found = sorted(self._call("list", fetch), key=lambda item: item["path"])
        except FileNotFoundError:
            return {}
        return {item["path"].removeprefix(path).lstrip("/"): item for item in found[:limit]}

    def _flush(self, key: str) -> None:
        """obstore leaves a folder's file in the page cache, so a power cut could lose a published result."""
        if self._backend.folder:
            disk.flush(self._backend.folder, self._path(key))

    def _path(self, key: str) -> str:
        return "/".join(part for part in f"{self._backend.prefix}/{key}".split("/") if part)

    def _call(self, verb: str, request: Callable[[ObjectStore], Result]) -> Result:
        """Raises FileNotFoundError as it is, and any other failure as a TuneyardError."""

        def attempt() -> Result:
            objects = self._objects
            try:
                return request(objects)
            except exceptions.BaseError as error:
                self._take_new_keys(error)
                if self._objects is objects:
                    raise
            return request(self._objects)

        since = None if self._has_answered else time.monotonic()
        try:
            self._find_folder(create=verb == "write to")
            result = retry.retrying(attempt, self._retry_timeout, self._say_why_waiting, since)
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise self._explain(verb, error) from error
        self._has_answered = True
        return result

    def _take_new_keys(self, error: BaseException) -> None:
        """Connects anew if the keys have changed. A server that refuses an upload may hang up without saying why."""
        if not (scheme := scheme_of(self.url)):
            return
        current = dict(self._variables)
        if isinstance(self.environ, keys.Renewable) and _key_is_wrong(error):
            self.environ.renew()
            current |= self.environ
        current |= keys.mounted(scheme, current)
        if current != self._variables:
            self._backend = scheme.backend(self.url, current)
            self._objects, self._variables = self._backend.connect(), current

    def _find_folder(self, create: bool) -> None:
        if self._backend.folder and create:
            self._backend.folder.mkdir(parents=True, exist_ok=True)
        elif self._backend.folder:
            self._backend.folder.stat()

    def _retry_timeout(self, error: BaseException) -> float:
        """For how many seconds a request that failed with `error` is worth repeating."""
        if not self._wait_out_outages:
            return 0
        if _role_is_missing(error):
            return ROLE_TIMEOUT
        if _key_is_wrong(error) and (scheme := scheme_of(self.url)) and keys.mounted(scheme, self._variables):
            return NEW_KEY_TIMEOUT
        if self.on_disk or not _may_pass(error):
            return 0
        return OUTAGE_TIMEOUT if self._has_answered else FIRST_CONTACT_TIMEOUT

    def _say_why_waiting(self, error: BaseException, failures: int) -> None:
        if _role_is_missing(error) and failures == 1:
            log.warning(
                "%s refuses access. %s Waiting up to ten minutes, which a new role can take.",
                self.url,
                self._backend.access_fix,
            )
        elif failures == 3:
            log.warning("Still waiting for %s", self.url)

    def _explain(self, verb: str, error: Exception) -> TuneyardError | FileNotFoundError:
        text, start = str(error), f"cannot {verb} {self.url}"
        if cause := _failed_renewal(error):
            return UnavailableError(f"{start}: its sign-in could not be renewed ({cause}). Sign in again.")
        if re.search("ContainerNotFound|NoSuchBucket", text):
            return InputError(f"{start}: there is no such container or bucket. Create it, or correct the name.")
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError) and verb != "write to":
            return FileNotFoundError(self.url)
        if disk.is_full(error):
            return JobError(f"{start}: the store's disk is full. Free some space, and try again.", Reason.DISK_FULL)
        if self.on_disk:
            return InputError(f"{start}: {_gist(error)}. {self._backend.access_fix}")
        if "redirect without LOCATION" in text:
            return InputError(f"{start}: the bucket is in another region. Set AWS_REGION.")
        if isinstance(error, _CONFLICTS):
            return InputError(f"{start}: {_gist(error)}. Check for an archive tier, a lease or a retention policy.")
        if _is_refusal(error):
            return InputError(f"{start}: access is refused ({_gist(error)}). {self._backend.access_fix}")
        return UnavailableError(f"{start}: {_gist(error)}. Check the address and the network, then try again.")


def _role_is_missing(error: BaseException | None) -> bool:
    return "AuthorizationPermissionMismatch" in str(error)


def _key_is_wrong(error: BaseException) -> bool:
    return bool(re.search("SignatureDoesNotMatch|InvalidAccessKey", str(error)))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, UnavailableError) or _failed_renewal(error):
        return True
    return isinstance(error, exceptions.GenericError) and not _is_refusal(error)


def _failed_renewal(error: BaseException) -> str:
    """Why a sign-in that has worked gave no new token. obstore calls that a refusal, whatever the cause."""
    found = re.search(r"External \w+ credential provider: (.+)", str(error))
    return found[1].rstrip(".") if found else ""


def _is_refusal(error: BaseException) -> bool:
    """Whether the same request would fail again. A refused listing or deletion arrives as a generic error."""
    if "<Code>RequestTimeout</Code>" in str(error):  # S3's 400 for an upload that stalled
        return False
    lasting = re.search(r"status code: 40[0134]|redirect without LOCATION|InvalidAccessKey|AccessDenied", str(error))
    return bool(lasting) or isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)


def _gist(error: Exception) -> str:
    """The server's code, or else the last words of obstore's message. The rest holds URLs, which may be signed."""
    text = str(error).partition("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>|status code: (\d+[\w ]*)$", text)
    return code[1] or code[2] if code else re.sub(r"\?\S+", "", text.splitlines()[0]).rpartition(" - ")[2]
