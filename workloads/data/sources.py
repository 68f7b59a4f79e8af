"""Brings data to this disk, from wherever the job says that it is."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from workloads.config.source import Source
from workloads.data import sample
from workloads.data.discovery import DATA_FILE, INFO, TEXT_FILE, discover
from workloads.data.reading import Data
from workloads.errors import InputError, UnavailableError
from workloads.storage.retry import is_transient, retrying
from workloads.storage.schemes import is_url

Result = TypeVar("Result")

SAMPLE = "sample"
RETRY_SECONDS = 30.0
READ_TIMEOUT_SECONDS = 60.0

_HUB_NAME = re.compile(r"(?P<scheme>hf://(datasets/)?)?(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")


def fetch(location: str, folder: Path, environ: Mapping[str, str] | None = None, source: Source | None = None) -> Path:
    """Makes data available on this disk. Of a remote folder, only the files that `source` needs are copied.

    Args:
        location: A path, a URL, the name of a Hugging Face data set, or SAMPLE.
        folder: Takes the copy.
        environ: Variables to add to this process's own, such as credentials.
        source: Says which of a folder's data sets are needed.

    Returns:
        A local path as it is, and for anything else the path of the copy.

    Raises:
        InputError: There is no such data, or access is refused.
        UnavailableError: The server stayed out of reach.
    """
    source, environ = source or Source(), {**os.environ, **(environ or {})}
    if is_local(location):
        return Path(location).expanduser()
    if location == SAMPLE:
        return sample.write(folder / SAMPLE)
    if location.lower().startswith(("http://", "https://")):
        return _from_web(location, folder)
    if named := _on_hub(location):
        return _from_hub(named["name"], named["revision"], folder, environ, source)
    return _from_store(location, folder, environ, source)


def is_local(location: str) -> bool:
    """Returns whether `location` means a path on this machine, existing or not."""
    return location != SAMPLE and not is_url(location) and not _on_hub(location)


def hub_name(location: str) -> str | None:
    """Returns the name of the hub dataset that `location` means, or None if it means something else."""
    return named["name"] if (named := _on_hub(location)) else None


def files_of(path: Path, source: Source) -> list[Path]:
    """Returns the files that reading `path` needs. A copy of a folder with only these reads the same."""
    data = Data.at(path, source)
    return [data.root / file for file in data.discovered.files]


def shown(location: str) -> str:
    """Returns `location` for a message or a record. A URL loses its password and its query, which may be secret."""
    return (
        re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", location)[0])
        if re.match("(?i)https?://", location)
        else location
    )


def _is_file(location: str) -> bool:
    return bool(DATA_FILE.search(location) or TEXT_FILE.search(location))


def _on_hub(location: str) -> re.Match[str] | None:
    """Parses a data set's name. OWNER/NAME is a path if it ends like a data file, or if OWNER is a folder here."""
    named = _HUB_NAME.fullmatch(location)
    if named and not named["scheme"] and (_is_file(location) or Path(location.partition("/")[0]).exists()):
        return None
    return named


def _from_web(url: str, folder: Path) -> Path:
    import httpx2

    def download() -> Path:
        name = PurePosixPath(unquote(urlsplit(url).path)).name
        path = folder / (name if _is_file(name) and name != INFO else "download")
        with (
            httpx2.stream("GET", url, follow_redirects=True, timeout=READ_TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
        ):
            file.writelines(response.raise_for_status().iter_bytes())
        return path

    def quiet(_: logging.LogRecord) -> bool:
        return False

    folder.mkdir(parents=True, exist_ok=True)
    # httpx2 puts the whole URL in its log and its errors, so the one is silenced and the others are not chained.
    logging.getLogger("httpx2").addFilter(quiet)
    try:
        return _with_retries(download, httpx2.TransportError)
    except (httpx2.InvalidURL, ValueError):
        raise InputError(f"{shown(url)} is not a valid URL") from None
    except httpx2.HTTPError as error:
        status = _status(error)
        start = f"cannot download {shown(url)} ({status or type(error).__name__})"
        if status and not is_transient(status):
            fix = "The link may have expired, or need a sign-in." if status in (401, 403) else "Check the address."
            raise InputError(f"{start}. {fix}") from None
        raise UnavailableError(f"{start}. Check the address and the network, then try again.") from None
    finally:
        logging.getLogger("httpx2").removeFilter(quiet)


def _from_hub(name: str, revision: str | None, folder: Path, environ: Mapping[str, str], source: Source) -> Path:
    import httpx2
    from huggingface_hub import HfApi, errors

    hub = HfApi(endpoint=environ.get("HF_ENDPOINT"), token=environ.get("HF_TOKEN"))
    unreachable = (httpx2.TransportError, errors.LocalEntryNotFoundError)

    def download(file: str, path: Path) -> None:
        # Through the hub's cache, so that `check` and the run that follows it download once.
        cached = _with_retries(
            lambda: hub.hf_hub_download(name, file, repo_type="dataset", revision=info.sha), unreachable
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(str(cached))

    try:
        info = _with_retries(
            lambda: hub.dataset_info(name, revision=revision, timeout=READ_TIMEOUT_SECONDS), unreachable
        )
        files = [sibling.rfilename for sibling in info.siblings or []]
        return _copy_needed(files, download, name, folder / name.replace("/", "--"), source)
    except errors.GatedRepoError:
        raise InputError(
            f'the data set "{name}" is gated. Accept its terms at https://huggingface.co/datasets/{name}, '
            "then set HF_TOKEN or run: hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f'the data set "{name}" has no branch, tag or commit "{revision}"') from None
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
        status = _status(error)
        if isinstance(error, errors.HFValidationError) or (status and not is_transient(status)):
            raise InputError(
                f"there is no file or folder {name}, and the hub shows you no data set of that name. "
                "Check the spelling; for a private data set, set HF_TOKEN."
            ) from None
        raise UnavailableError(
            f"there is no file or folder {name}, and it cannot be fetched from the hub "
            f"({status or type(error).__name__}). Try again, or set HF_ENDPOINT to a mirror."
        ) from None


def _from_store(url: str, folder: Path, environ: Mapping[str, str], source: Source) -> Path:
    from workloads.storage.store import open_store

    url = url.removesuffix(f"/{INFO}")
    store = open_store(url, environ)
    path = folder / store.url.rpartition("/")[2]
    if not _is_file(url) and (files := store.list()):
        return _copy_needed(files, store.download, store.url, path, source)
    try:
        store.download("", path)
    except FileNotFoundError:
        if files := store.list():  # Spark writes a folder named like a file
            return _copy_needed(files, store.download, store.url, path, source)
        raise InputError(f"there is nothing at {store.url}. Upload the data there, or pass --data.") from None
    except InputError as error:
        if _is_file(url):
            raise
        # A team's key opens the platform's data folder, and no file of that name.
        message = f"there is nothing at {store.url} that you may read. Upload the data there, or pass --data."
        raise InputError(message) from error
    return path


def _copy_needed(
    files: Collection[str], download: Callable[[str, Path], None], where: str, folder: Path, source: Source
) -> Path:
    def read(file: str) -> bytes:
        download(file, folder / file)
        return (folder / file).read_bytes()

    inside = {file for file in files if not file.startswith("/") and ".." not in file.split("/")}
    folder.mkdir(parents=True, exist_ok=True)
    for file in discover(inside, read, where, source).files:
        if file != INFO:
            download(file, folder / file)
    return folder


def _with_retries(request: Callable[[], Result], unreachable: type[Exception] | tuple[type[Exception], ...]) -> Result:
    def timeout(error: BaseException) -> float:
        may_pass = is_transient(status) if (status := _status(error)) else isinstance(error, unreachable)
        return RETRY_SECONDS if may_pass else 0

    return retrying(request, timeout)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
