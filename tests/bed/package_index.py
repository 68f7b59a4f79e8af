"""A package index that the bed's pods reach."""

import re
import sys
import zipfile
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from tests.bed.fixtures import HOST


def write_wheel(folder, name, *needs):
    """Writes version 1 of a package with one empty module, and returns its path."""
    with zipfile.ZipFile(path := folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", *(f"Requires-Dist: {n}" for n in needs)]
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return path


def serve(bed, wheels, folder):
    """Serves `wheels` and, like PyPI, their metadata from `folder` until `bed.stop("index")`. Returns the URL."""
    for wheel in wheels:
        (project := folder / parse_wheel_filename(wheel.name)[0]).mkdir(parents=True, exist_ok=True)
        (project / wheel.name).symlink_to(wheel)
        with zipfile.ZipFile(wheel) as files:
            (name,) = (name for name in files.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            (project / f"{wheel.name}.metadata").write_bytes(files.read(name))
        with (project / "index.html").open("a") as page:
            print(f'<a href="{quote(wheel.name)}" data-core-metadata="true">{wheel.name}</a>', file=page)
    server = [sys.executable, "-um", "http.server", "8000", "--bind", HOST, "--directory", folder]
    bed.start("index", server, ready="Serving HTTP")
    return f"http://{HOST}:8000/"
