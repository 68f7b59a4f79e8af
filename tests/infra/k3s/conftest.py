import pytest

from tests.bed import fixtures


@pytest.fixture(scope="package")
def bed(tmp_path_factory):
    """One cluster for all of these modules."""
    yield from fixtures.bed.__wrapped__(tmp_path_factory)
