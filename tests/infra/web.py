"""A folder, served on loopback."""

from tests.proxy import serving


def served(folder):
    return serving(lambda _method, path, _headers, _body: (200, {}, (folder / path.lstrip("/")).read_bytes()))
