"""Release 0.1's source, against which tests and benchmarks hold the present one."""

import io
import subprocess
import tarfile
from pathlib import Path

COMMIT = "a143631"


def unpack(folder: Path) -> Path:
    """Writes the release's files into a new folder under `folder`, and returns it.

    Raises:
        subprocess.CalledProcessError: If the checkout lacks the repository's history.
    """
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[1], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / COMMIT, filter="data")
    return folder / COMMIT
