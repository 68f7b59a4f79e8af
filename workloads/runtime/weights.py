"""Downloads a base model's weights in the background, while a worker does other things."""

import threading
from concurrent.futures import Future

from workloads.artifacts import hub

_downloads: list[Future[hub.Model]] = []


def start_download(model: str, revision: str | None) -> Future[hub.Model]:
    """Starts fetching `model` at `revision`, on a thread that a failing worker does not wait for."""
    download = Future[hub.Model]()

    def fetch() -> None:
        try:
            download.set_result(hub.fetch(model, revision, weights=True))
        except BaseException as error:
            download.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    _downloads.append(download)
    return download


def is_downloading() -> bool:
    """Returns whether a download that this process started is still running."""
    return not all(download.done() for download in _downloads)
