import pytest

from tests.checkpoint.server import serving


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``server.folder``."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("hyperinit.checkpoint.io.web.BACKOFF", lambda attempts: 0)
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as server:
        yield server


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The server, as the hub that has ``hf://org/name``. ``hub.cache`` starts empty."""
    from huggingface_hub import constants

    server.cache = tmp_path / "cache"
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("hyperinit.checkpoint.io.hub.BACKOFF", {"base_wait_time": 0})
    return server
