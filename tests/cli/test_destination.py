"""`convert` overwrites nothing unasked, and leaves nothing half-written."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hyperinit.cli import main

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, limits and /proc")


def tree(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture
def earlier(cli, save):
    """The source ``new``, and in ``out`` a result in two shards beside a file of the user's."""
    save("old/model.safetensors", {"x": np.zeros(4), "y": np.zeros(4)})
    save("new/model.safetensors", {"x": np.ones(1 << 15)})
    Path("old/config.json").write_text("old")
    Path("new/config.json").write_text("new")
    assert cli("convert", "old", "out", "--max-shard-size", 32).status == 0
    Path("out/notes.txt").write_text("mine")
    return tree()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("new out", "pass --force to replace 'config.json'"),
        ("new old/model.safetensors", "exists"),
        ("new out/notes.txt --force", "is not a folder"),
        ("new out/notes.txt/inside --force", "Not a directory"),
        ("new new --force", "would disturb the source"),
        ("new new/../new/model.safetensors --force", "would disturb the source"),
        ("out/model-00001-of-00002.safetensors out --force", "would disturb the source"),
        ("new s3://bucket/out", "must be a local path"),
    ],
)
def test_refusals_change_nothing(cli, earlier, line, message):
    status, out, err = cli("convert", *line.split())
    assert (status, out) == (1, "")
    assert message in err
    assert tree() == earlier


def test_a_source_that_links_into_the_destination_is_safe(cli, earlier):
    Path("linked").mkdir()
    Path("linked/model.safetensors").symlink_to("../old/model.safetensors")
    Path("alias").symlink_to("old")
    assert "would disturb the source" in cli("convert", "linked", "alias", "--force").err
    assert tree("old").items() <= earlier.items()


def test_force_replaces_the_earlier_result_and_nothing_else(cli, earlier):
    Path("out/model.safetensors").symlink_to("../old/model.safetensors")
    assert cli("convert", "new", "out", "--force").status == 0
    kept = ["config.json", "model.safetensors", "model.safetensors.index.json", "notes.txt"]
    assert sorted(os.listdir("out")) == kept
    assert [Path("out", name).read_text() for name in kept[::3]] == ["new", "mine"]
    assert tree("old").items() <= earlier.items()
    assert cli("diff", "new", "out").status == 0


def test_an_empty_folder_is_used_where_it_is(cli, save, monkeypatch):
    source = save("a", {"w": np.eye(2)})
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert cli("convert", source, ".").status == 0
    assert sorted(os.listdir()) == ["model.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", range(7))
def test_a_failure_at_any_step_of_replacing_is_undone(cli, earlier, monkeypatch, step, error):
    calls, rename = iter(range(99)), os.rename

    def failing(*paths):
        if next(calls) == step:
            raise error
        rename(*paths)

    monkeypatch.setattr(os, "rename", failing)
    assert cli("convert", "new", "out", "--force").status in (1, 130)
    assert tree() == earlier


def test_too_little_room_is_noticed_beforehand(cli, earlier, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (4096, 3072, 1024))
    assert "needs 256 KiB" in cli("convert", "new", "other").err
    assert tree() == earlier


@on_linux
@pytest.mark.parametrize("destination", ["deep/other", "out"])
def test_a_full_disk_leaves_all_as_it_was(start, earlier, destination):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    process = start("convert", "new", destination, "--force", before=limit)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (1, "")
    assert err.startswith(f"hyperinit: error: Cannot write '{destination}': File too large.")
    assert tree() == earlier


@pytest.fixture
def halfway(start, save_sparse, tmp_path):
    """Starts a long conversion, and stops it in the middle of a file."""

    def run(*options):
        heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        process = start("convert", save_sparse("large", 1 << 30), *options, before=heed)
        deadline = time.monotonic() + 60
        while not any(file.stat().st_size for file in tmp_path.glob("**/.*/new/*.safetensors")):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        return process

    return run


@on_linux
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("SIGINT", ["other"], "hyperinit: interrupted\n"), ("SIGTERM", ["out", "--force"], "")],
)
def test_an_interruption_leaves_all_as_it_was(halfway, earlier, name, options, message):
    process = halfway(*options)
    process.send_signal(number := getattr(signal, name))
    process.send_signal(signal.SIGCONT)
    assert process.communicate(timeout=60) == ("", message)
    assert process.returncode == 128 + number
    os.remove("large")
    assert tree() == earlier


@on_linux
def test_a_kill_leaves_no_result_and_the_next_run_tidies_up(cli, halfway, earlier):
    process = halfway("other")
    assert not os.path.exists("other")
    [work] = Path().glob(".other.partial-*")
    assert cli("convert", "new", "other").status == 0
    assert work.exists()  # Its process is still alive.
    shutil.rmtree("other")
    process.kill()
    process.wait()
    assert not os.path.exists("other")
    assert cli("convert", "new", "other").status == 0
    assert sorted(os.listdir()) == ["large", "new", "old", "other", "out"]


def test_old_shards_that_an_interruption_left_are_removed(cli, earlier, monkeypatch):
    def interrupted(work, **options):
        os.remove(work / "lock")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", interrupted)
        assert cli("convert", "new", "out", "--force").status == 130
    assert list(Path("out").glob(".*/old/*.safetensors"))
    assert cli("convert", "new", "out", "--force").status == 0
    assert not list(Path("out").glob(".*"))


def convert_forked(source, *options, rename):
    """Starts ``convert`` in a copy of this process, in which ``rename`` moves the files."""

    def run():
        os.rename = partial(rename, os.rename)
        sys.exit(main(["convert", source, "out", "--force", *options]))

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("exists", [False, True])
def test_runs_at_the_same_time_leave_one_whole_result(cli, save, exists):
    def slowly(rename, *paths):
        time.sleep(0.02)
        rename(*paths)

    for run in range(4):
        save(f"{run}/model.safetensors", {name: np.full(4, run) for name in "wxyz"})
        Path(f"{run}/config.json").write_text(str(run))
    if exists:
        os.mkdir("out")
    processes = [convert_forked(run, "--max-shard-size", "32", rename=slowly) for run in "0123"]
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 4
    assert cli("diff", Path("out/config.json").read_text(), "out").status == 0
    assert (len(os.listdir("out")), len(os.listdir())) == (6, 5)


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("step", range(8))
def test_a_kill_at_any_step_of_replacing_leaves_one_result_or_none(cli, save, earlier, step):
    calls = iter(range(99))

    def fatally(rename, *paths):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        rename(*paths)

    save("new/model.safetensors", {"x": np.ones(4), "y": np.ones(4)})
    (process := convert_forked("new", "--max-shard-size", "32", rename=fatally)).join(120)
    assert process.exitcode == -signal.SIGKILL
    if cli("inspect", "out").status == 0:
        assert cli("diff", Path("out/config.json").read_text(), "out").status == 0
    assert cli("convert", "new", "out", "--force").status == 0
    assert not list(Path("out").glob(".*"))
    assert cli("diff", "new", "out").status == 0


@on_linux
def test_a_tensor_larger_than_the_memory_bound_is_streamed(start, save_sparse, tmp_path):
    def run(*arguments):
        report = "print(open('/proc/self/status').read(), file=sys.stderr)"
        process = start(*arguments, before=f"import atexit, sys; atexit.register(lambda: {report})")
        out, err = process.communicate(timeout=120)
        assert int(err.partition("VmHWM:")[2].split()[0]) < 256 << 10
        return process.returncode, out

    save_sparse("a", 520 << 20, last=1 + 2**-10)
    assert run("convert", "a", "out", "--dtype", "bfloat16")[0] == 0
    status, out = run("diff", "a", "out")
    shutil.rmtree(tmp_path / "out")
    assert status == 1
    assert "1 of 136,314,880 elements  0.000976562" in out


def test_a_folder_that_version_0_1_wrote_opens_and_can_be_replaced(cli, save):
    """Its bytes, with what a killed run of it left."""
    header = (
        '{"__metadata__":{"format":"pt","hyperinit.saved_by":"torch"},'
        '"%s":{"dtype":"F32","shape":[16],"data_offsets":[0,64]}}'
    )
    files = {"a": "model-00001-of-00002.safetensors", "é": "model-00002-of-00002.safetensors"}
    os.makedirs("out/.out.partial-k2_x9abc/new")
    Path("out/.out.partial-k2_x9abc/lock").touch()
    for name, file in files.items():
        text = (header % json.dumps(name)[1:-1]).ljust(128).encode()
        Path("out", file).write_bytes((128).to_bytes(8, "little") + text + bytes(64))
    index = {"metadata": {"total_size": 128}, "weight_map": files}
    Path("out/model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    save("same", dict.fromkeys(files, np.zeros(16, "float32")))
    assert cli("diff", "same", "out")[::2] == (0, "")
    assert cli("convert", save("other", {"w": np.eye(2)}), "out", "--force").status == 0
    assert sorted(os.listdir("out")) == ["model.safetensors", "model.safetensors.index.json"]
