"""URLs and the hub, on a loopback server."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import open_checkpoint
from hyperinit.checkpoint.io.ranges import is_remote
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import (
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
    assert_same,
)
from tests.checkpoint.server import COMMIT

ARRAYS = {"a": np.random.default_rng(0).random((512, 256), np.float32), "b": np.arange(5)}


@pytest.fixture
def url(server):
    """A folder with an index and its two files."""
    folder = server.folder / "my model"
    folder.mkdir()
    files = {name: f"part #{name}.safetensors" for name in ARRAYS}
    for name, file in files.items():
        save_file({name: ARRAYS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return f"{server.url}/my%20model"


@pytest.mark.parametrize("lists_folders", [True, False])
@pytest.mark.parametrize("end", ["", "/", "/model.safetensors.index.json?signature=a%2Fb"])
def test_folders_and_indexes(server, url, end, lists_folders):
    server.lists_folders = lists_folders
    checkpoint = open_checkpoint(url + end)
    assert_holds(checkpoint, ARRAYS)
    assert server.requests[-1][1].partition("?")[2] == end.partition("?")[2]


def test_a_listed_folder_with_other_names(server):
    save_file(ARRAYS, server.folder / "weights")
    assert_holds(open_checkpoint(server.url), ARRAYS)


def test_only_the_shard_travels_and_small_gaps_are_merged(server, url):
    tensor = open_checkpoint(url)["a"]
    assert is_remote(recipe_of(tensor.T))
    assert server.bytes_sent < 16 << 10
    server.requests, server.bytes_sent = [], 0
    assert_same(tensor[64:128], ARRAYS["a"][64:128])
    assert (len(server.requests), server.bytes_sent) == (1, ARRAYS["a"].nbytes // 8)
    assert_same(tensor[:, :32], ARRAYS["a"][:, :32])
    assert len(server.requests) == 2
    server.bytes_sent = 0
    assert_same(tensor[::500], ARRAYS["a"][::500])
    assert server.bytes_sent == 2 * 256 * 4


def test_long_reads_are_cut_into_requests(server, url, monkeypatch):
    tensor = open_checkpoint(url)["a"]
    monkeypatch.setattr("hyperinit.checkpoint.io.remote.REQUEST_BYTES", 200_000)
    server.requests = []
    assert_same(tensor, ARRAYS["a"])
    assert len(server.requests) == 3


def test_retries_are_bounded(server, url):
    server.faults = [503, 429]
    tensor = open_checkpoint(url)["a"]
    server.faults = [500, "hang up", 503]
    assert_same(tensor, ARRAYS["a"])
    for status, attempts in [(503, 4), (403, 1)]:
        server.faults, server.requests = [status] * 9, []
        with pytest.raises(CheckpointError, match=f"part #a.safetensors cannot be read.*{status}"):
            np.asarray(tensor)
        assert len(server.requests) == attempts


def test_a_server_that_ignores_ranges(server, url, monkeypatch):
    server.serves_ranges = False
    assert_holds(open_checkpoint(url), ARRAYS)
    monkeypatch.setattr("hyperinit.checkpoint.io.remote.REQUEST_BYTES", 1000)
    assert_refused(url, "part #a.safetensors", "ignores range requests")


def test_a_file_that_is_replaced_on_the_server(server, url):
    tensor = open_checkpoint(url)["a"]
    save_file({"a": -ARRAYS["a"]}, server.folder / "my model" / "part #a.safetensors")
    with pytest.raises(CheckpointError, match="was changed"):
        np.asarray(tensor)


def test_bad_files(server):
    file = server.folder / "model.safetensors"
    save_file(ARRAYS, file)
    assert_notices_bad_file(f"{server.url}/model.safetensors", file)
    with pytest.raises(FileNotFoundError, match="absent"):
        open_checkpoint(f"{server.url}/absent")


def test_messages_hold_no_secrets(server):
    server.faults = [403]
    with pytest.raises(CheckpointError, match="403") as caught:
        open_checkpoint(server.url.replace("//", "//user:secret@") + "/file?token=secret")
    assert "secret" not in str(caught.value)


def test_other_file_systems(server, url, tmp_path):
    import fsspec

    folder = server.folder / "my model"
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, f"inner/{file.name}")
            fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{file.name}", file.read_bytes())
    for each in (f"memory://{tmp_path.name}", f"zip://inner::{tmp_path}/all.zip", folder.as_uri()):
        assert_holds(open_checkpoint(each), ARRAYS)
    assert_refused("memory://absent", "does not exist")
    assert_refused("nosuchscheme://bucket/file", "nosuchscheme")


def test_missing_packages_are_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused(server.url, "pip install fsspec aiohttp")
    assert_refused("hf://org/name", "pip install huggingface_hub")


OPEN_EACH = """
import sys, numpy, hyperinit
for url in sys.argv[1:]:
    try:
        print(numpy.asarray(hyperinit.open_checkpoint(url)["b"]))
    except hyperinit.HyperinitError as error:
        print(type(error).__name__)
"""


@pytest.fixture
def python(server, tmp_path):
    """Runs Python with the server as its hub: huggingface_hub reads its settings on import."""

    def run(*arguments, **settings):
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **settings,
        }
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=120)

    return run


def test_hub(server, url, python, tmp_path):
    save_file({"b": -ARRAYS["b"]}, server.folder / "model.safetensors")
    (server.folder / "pytorch_model.bin").write_bytes(b"not needed")

    def opened(*urls, **settings):
        return python("-c", OPEN_EACH, *urls, **settings).splitlines()

    good = {"hf://org/name": str(-ARRAYS["b"]), "hf://org/name@v1/my model": str(ARRAYS["b"])}
    absent = ["hf://org/other", "hf://org/name@v2", "hf://org/name/absent"]
    assert opened(*good, *good, *absent) == [*good.values()] * 2 + ["CheckpointNotFoundError"] * 3
    downloads = [
        path for method, path in server.requests if method == "GET" and "/resolve/" in path
    ]
    assert len(downloads) == 4
    assert (
        tmp_path / "home/hub/models--org--name/snapshots" / COMMIT / "model.safetensors"
    ).exists()
    server.requests = []
    assert opened(*good, absent[0], HF_HUB_OFFLINE="1") == [*good.values(), "CheckpointError"]
    assert not server.requests


def test_inspect_fetches_only_headers_from_the_hub_and_none_that_are_cached(server, url, python):
    inspect = ("-m", "hyperinit", "inspect", "hf://org/name/my model", "--json")
    server.token = "hf_private"
    uncached = json.loads(python(*inspect, HF_TOKEN=server.token))
    assert [each["bytes"] for each in uncached["tensors"]] == [a.nbytes for a in ARRAYS.values()]
    assert server.bytes_sent < 16 << 10
    python("-c", OPEN_EACH, "hf://org/name/my model", HF_TOKEN=server.token)
    server.requests = []
    assert json.loads(python(*inspect, HF_TOKEN=server.token)) == uncached
    assert not [path for _, path in server.requests if "/resolve/" in path]
