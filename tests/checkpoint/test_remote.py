"""URLs: a loopback web server, and fsspec's other file systems."""

import gzip
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from hyperinit import open_checkpoint
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import (
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
    assert_same,
)
from tests.ranks import ROOT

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
    assert recipe_of(tensor.T).remote
    assert server.bytes_sent < 16 << 10
    server.requests, server.bytes_sent = [], 0
    assert_same(tensor[64:128], ARRAYS["a"][64:128])
    assert (len(server.requests), server.bytes_sent) == (1, ARRAYS["a"].nbytes // 8)
    assert_same(tensor[:, :32], ARRAYS["a"][:, :32])
    assert len(server.requests) == 2
    server.bytes_sent = 0
    assert_same(tensor[8::500], ARRAYS["a"][8::500])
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
    monkeypatch.setattr("hyperinit.checkpoint.io.web.MAX_HELD_BYTES", 1000)
    assert_refused(url, "part #a.safetensors", "ignores range requests")


@pytest.mark.parametrize("sends_tags", [True, False])
def test_a_file_that_is_replaced_on_the_server(server, url, sends_tags):
    server.sends_tags = sends_tags
    os.utime(server.folder / "my model" / "part #a.safetensors", (1, 1))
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
    assert_holds(open_checkpoint(folder.as_uri().replace("://", "://localhost")), ARRAYS)
    assert_holds(open_checkpoint(f"simplecache::{folder.as_uri()}".replace("%20", " ")), ARRAYS)
    assert_refused("memory://absent", "does not exist")
    assert_refused("nosuchscheme://bucket/file", "nosuchscheme")


def test_missing_packages_are_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.delitem(sys.modules, "hyperinit.checkpoint.io.web")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused(server.url, "pip install fsspec aiohttp")
    assert_refused("hf://org/name", "pip install huggingface_hub")


@pytest.mark.parametrize(("asked", "wait"), [("10", 10), ("soon", 0), ("9999999", 300)])
def test_a_server_says_how_long_to_wait(server, url, monkeypatch, asked, wait):
    tensor, waits = open_checkpoint(url)["a"], []
    monkeypatch.setattr("time.sleep", waits.append)
    server.faults = [(429, b"", {"Retry-After": asked})]
    assert_same(tensor, ARRAYS["a"])
    assert waits == [wait]


def test_a_redirect_keeps_the_spelling_of_a_signed_url(server):
    save_file(ARRAYS, server.folder / "blob")
    signed = "/blob?policy=a%2Fb%3Dc%7E&key=%3a"

    def redirect(request):
        if request.path == "/model.safetensors":
            return 302, b"", {"Location": signed}
        return None if request.path == signed else (403,)

    server.special = redirect
    assert_holds(open_checkpoint(f"{server.url}/model.safetensors"), ARRAYS)


def test_answers_that_are_shorter_than_asked(server, url):
    server.longest_range = 50_000
    assert_holds(open_checkpoint(url), ARRAYS)


@pytest.mark.parametrize("encoding", ["chunked", "gzip", "gzip by range"])
def test_an_index_that_is_not_sent_as_it_is(server, url, encoding):
    index = (server.folder / "my model" / "model.safetensors.index.json").read_bytes()
    packed, gzipped = gzip.compress(index), {"Content-Encoding": "gzip"}

    def answer(request):
        if not request.path.endswith(".json"):
            return None
        if encoding == "chunked":
            request.protocol_version = "HTTP/1.1"
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(index), index)
            headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
            return 200, body, {**headers, "Connection": "close"}
        if encoding == "gzip" or "Range" not in request.headers:
            return 200, packed, gzipped
        return 206, packed, {**gzipped, "Content-Range": f"bytes 0-{len(packed) - 1}/{len(packed)}"}

    server.special = answer
    assert_holds(open_checkpoint(url), ARRAYS)


@pytest.mark.parametrize("link", ["'my%20weights'", '"/run/my%20weights"', '"{}/run/my%20weights"'])
def test_listings_of_other_servers(server, link):
    (server.folder / "run").mkdir()
    save_file(ARRAYS, server.folder / "run" / "my weights")
    links = ['"../"', '"?C=N;O=D"', '"/elsewhere/x.pt"', link.format(server.url)]
    page = "".join(f"<a href={each}>x</a>" for each in links).encode()
    server.special = lambda request: request.path == "/run/" and (200, page)
    assert_holds(open_checkpoint(f"{server.url}/run"), ARRAYS)


@pytest.mark.parametrize("path", ["run", "run/", "run/model.safetensors"])
def test_a_redirect_to_a_page_for_signing_in(server, path):
    def redirect(request):
        if request.path == "/signin/":
            return 200, b'<html><a href="help">Help</a></html>'
        return 302, b"", {"Location": "/signin/"}

    server.special = redirect
    assert_refused(f"{server.url}/{path}", "denied", "/signin/")


def test_a_tar_archive_is_read_exactly_by_many_threads(tmp_path):
    save_file(ARRAYS, tmp_path / "model.safetensors")
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "model.safetensors", "inner/model.safetensors")
    tensor = open_checkpoint(f"tar://inner::{tmp_path}/all.tar")["a"]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(np.asarray, [tensor[row] for row in range(512)] * 4))
    assert_same(np.stack(rows), np.tile(ARRAYS["a"], (4, 1)))


def test_a_file_that_is_replaced_in_another_file_system(tmp_path):
    import fsspec

    memory, path = fsspec.filesystem("memory"), f"/{tmp_path.name}/model.safetensors"
    memory.pipe(path, save(ARRAYS))
    tensor = open_checkpoint(f"memory://{path}")["a"]
    memory.pipe(path, save({**ARRAYS, "a": -ARRAYS["a"]}))
    with pytest.raises(CheckpointError, match="was changed"):
        np.asarray(tensor)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("store", ["web", "zip"])
def test_an_opened_checkpoint_in_another_process(server, url, tmp_path, store):
    if store == "zip":
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr("model.safetensors", save(ARRAYS))
        url = f"zip://model.safetensors::{tmp_path}/all.zip"
    tensor = open_checkpoint(url)["a"]
    child = multiprocessing.get_context("fork").Process(
        target=assert_same, args=(tensor, ARRAYS["a"]), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_same(tensor, ARRAYS["a"])
    assert_same(pickle.loads(pickle.dumps(tensor)), ARRAYS["a"])


LOAD = """
import signal, sys, numpy, pytest, hyperinit
from tests import toy
signal.signal(signal.SIGINT, signal.default_int_handler)
toy.register(pytest.MonkeyPatch())
stored = hyperinit.open_checkpoint(sys.argv[1])
print(flush=True), input()
hyperinit.load(toy.Model({"a": numpy.zeros((64, 256), "float32")}), {"a": stored["a"][:64]})
"""


@pytest.mark.parametrize("store", ["web", "hub"])
def test_ctrl_c_while_a_server_stalls(server, url, tmp_path, store):
    stalled, released = threading.Event(), threading.Event()

    def stall(request):
        stalled.set()
        released.wait()

    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings
    command = [sys.executable, "-c", LOAD, url if store == "web" else "hf://org/name/my model"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            process.stdout.readline()
            server.special = stall
            print(file=process.stdin, flush=True)
            assert stalled.wait(60)
            process.send_signal(signal.SIGINT)
            # Sooner than the first request would time out.
            assert "KeyboardInterrupt" in process.communicate(timeout=50)[1]
        finally:
            process.kill()
            released.set()
