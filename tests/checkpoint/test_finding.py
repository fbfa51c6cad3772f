"""Paths, folders, indexes, and a plugin's format."""

import gc
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.stored.tensors import saver_of
from hyperinit.plugins import CheckpointFormat, stored_at
from hyperinit.plugins.registry import registry
from tests.checkpoint.checks import (
    LFS_POINTER,
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
)
from tests.checkpoint.fuzzing import fuzz

ARRAYS = {"a": np.eye(30), "é": np.ones((20, 3), np.float32)}
FILES = {"a": "model-00001-of-00002.safetensors", "é": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my model [v1]"
    folder.mkdir()
    for name, file in FILES.items():
        save_file({name: ARRAYS[name]}, folder / file)
    write_index(folder, FILES)
    (folder / "config.json").write_text("{}")
    return folder


def write_index(folder, weight_map, encoding="utf-8"):
    text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2, ensure_ascii=False)
    (folder / INDEX).write_text(text, encoding, newline="\r\n")


def test_spellings_of_a_path(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    paths = [folder, f"{folder}/", f"~/{folder.name}", ".", INDEX, f"../{folder.name}"]
    opened = [open_checkpoint(path) for path in paths]
    monkeypatch.chdir("/")
    for checkpoint in opened:
        assert_holds(checkpoint, ARRAYS)
    contents = open_contents(folder)
    assert contents.format == "safetensors"
    assert contents.files == {str(f): f.stat().st_size for f in folder.glob("*.safetensors")}


def test_opening_is_logged(folder, caplog):
    with caplog.at_level("DEBUG", "hyperinit"):
        open_checkpoint(folder)
    [message] = caplog.messages
    assert message.startswith(f"Opened {folder} as safetensors in ")
    assert all(file in message for file in FILES.values())


def test_links_as_in_the_hugging_face_cache(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_holds(open_checkpoint(folder), ARRAYS)
    assert_holds(open_checkpoint(folder / INDEX), ARRAYS)
    (folder / INDEX).resolve().unlink()
    assert_refused(folder, INDEX, "link to a file that is gone")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_index_saved_on_windows(folder, encoding):
    (folder / "shards").mkdir()
    (folder / FILES["a"]).rename(folder / "shards" / "one")
    write_index(folder, {"a": ".\\shards\\one", "é": FILES["é"]}, encoding)
    assert_holds(open_checkpoint(folder), ARRAYS)


def test_choice_within_a_folder(folder):
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_bytes(LFS_POINTER)
    assert_holds(open_checkpoint(folder), ARRAYS)
    assert_refused(folder, "pytorch_model.bin", "LFS", format="torch")
    assert_refused(folder, "no mindspore checkpoint", format="mindspore")
    assert_refused(folder / FILES["a"], "none of the formats ['torch']", format="torch")
    assert_refused(folder / "config.json", "not the index")


def test_folders_without_usual_names(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        open_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        open_checkpoint(tmp_path / "absent")
    for name in ("README", "._weights", "training_args.bin"):
        (tmp_path / name).write_text("other")
    assert_refused(tmp_path, "no checkpoint in", "README")
    save_file(ARRAYS, tmp_path / "weights")
    assert_holds(open_checkpoint(tmp_path), ARRAYS)
    save_file(ARRAYS, tmp_path / "older")
    assert_refused(tmp_path, "several", "'older', 'weights'")


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    assert_refused(tmp_path, "not a regular file")


@pytest.mark.parametrize("indexed", [True, False])
def test_bad_shards(folder, indexed):
    first, second = (folder / file for file in FILES.values())
    if not indexed:
        (folder / INDEX).unlink()
    assert_holds(open_checkpoint(folder), ARRAYS)
    assert_notices_bad_file(folder, second)
    shutil.copy(first, second)
    assert_refused(folder, second, "but it is not" if indexed else "repeated")
    second.unlink()
    assert_refused(folder, "missing", second.name if indexed else "number 2 of 2")


def test_an_index_with_nan(folder):
    (folder / INDEX).write_text(json.dumps({"metadata": {"loss": np.nan}, "weight_map": FILES}))
    assert_holds(open_checkpoint(folder), ARRAYS)


def test_the_index_decides_between_files_that_hold_one_name(folder):
    save_file({"a": -ARRAYS["a"], "é": ARRAYS["é"]}, folder / FILES["é"])
    assert_holds(open_checkpoint(folder), ARRAYS)


@pytest.mark.parametrize(
    "path", ["../outside", "..\\outside", "{}/outside", "C:\\x", "s3://b/x", ""]
)
def test_an_index_cannot_lead_outside(folder, path):
    save_file(ARRAYS, folder.parent / "outside")
    write_index(folder, {"a": path.format(folder.parent)})
    assert_refused(folder, "not a path inside")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "mod', "JSON"),
        ('{"weight_map": {"a": 1}}', "names to files"),
        ('{"weight_map": []}', "names to files"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "twice"),
        ('// shards\n{"weight_map": {}}', "an index is a JSON object"),
        (LFS_POINTER.decode(), "LFS"),
    ],
    ids=range(6),
)
def test_bad_indexes(folder, text, cause):
    (folder / INDEX).write_text(text)
    assert_refused(folder, INDEX, cause)


class Squares(CheckpointFormat):
    """A magic word, the length of a side in one byte, and one square matrix."""

    name = "squares"

    def recognizes(self, path):
        return path.head.startswith(b"SQUARE")

    def read(self, path):
        return {"net": {"a": stored_at(path, 7, [path.head[6]] * 2, "float64", saved_by="toy")}}


def test_a_plugins_format(tmp_path, monkeypatch):
    monkeypatch.setattr(registry(), "formats", [*registry().formats, Squares()])
    file = tmp_path / "model.sq"
    file.write_bytes(b"SQUARE\x1e" + ARRAYS["a"].tobytes())
    assert saver_of(open_checkpoint(tmp_path)["net.a"]) == "toy"
    write_index(tmp_path, {"net.a": "model.sq"})
    assert_holds(open_checkpoint(tmp_path), {"net.a": ARRAYS["a"]})
    assert_notices_bad_file(tmp_path, file)
    file.write_bytes(b"SQUARE")
    assert_refused(file, file, "cannot be read as squares")


def test_formats_are_imported_only_to_open_a_checkpoint():
    code = "import sys, hyperinit.plugins.registry as r; r.registry(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hyperinit.checkpoint.formats" in modules
    heavy = [name for name in modules if name.startswith(("hyperinit.checkpoint.formats.", "fss"))]
    assert heavy == ["hyperinit.checkpoint.formats.interface"]


def test_fuzz(folder):
    fuzz(folder / INDEX)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        assert_refused(tmp_path, "no checkpoint")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
