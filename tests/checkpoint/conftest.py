import pytest

from tests.checkpoint.server import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``server.folder``."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("hyperinit.checkpoint.io.remote.RETRY_SECONDS", (0, 0, 0))
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as server:
        yield server
