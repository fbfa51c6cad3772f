import pytest

from tests import toy


@pytest.fixture
def _toy(monkeypatch):
    toy.register(monkeypatch)
