import functools

import pytest

from workloads.data import tokenizer

_load = functools.cache(tokenizer.load)


@pytest.fixture(autouse=True)
def each_tokenizer_is_built_once(monkeypatch):
    monkeypatch.setattr(tokenizer, "load", _load)
