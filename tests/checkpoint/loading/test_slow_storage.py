"""How one process reads a server, or a local file that is not in the page cache."""

import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import Mesh, Shard, ShardPlan, load, open_checkpoint
from hyperinit.checkpoint.io.paths import LocalPath
from tests.checkpoint.loading.toys import assert_holds, model_for, numbers

pytestmark = pytest.mark.usefixtures("_toy")

MIB = 1 << 20


class Far(LocalPath):
    """A local file that is read as a remote one is. ``reads`` has each request's run."""

    _local = None

    def __init__(self, path, on_read=lambda: None):
        super().__init__(str(path))
        self.reads, self.on_read = [], on_read

    def _read_into(self, offset, buffer):
        self.reads.append((offset, offset + len(buffer)))
        self.on_read()
        super()._read_into(offset, buffer)


@pytest.fixture
def opened(tmp_path):
    def save_and_open(weights):
        save_file(weights, tmp_path / "model.safetensors")
        stored = open_checkpoint(file := Far(tmp_path / "model.safetensors"))
        file.reads.clear()
        return stored, file

    return save_and_open


def test_small_tensors_travel_together_in_file_order(opened, monkeypatch):
    weights = {f"layer{n}": numbers(64, 64, start=n) for n in range(200, 0, -1)}
    stored, file = opened(weights)
    monkeypatch.setenv("HYPERINIT_READS", "1")
    report = load(model := model_for(weights), stored)
    assert report.bytes_read == 200 * 64 * 64 * 4
    assert_holds(model, weights)
    assert len(file.reads) == 4
    assert file.reads == sorted(file.reads)


def test_reads_are_in_flight_together_on_one_thread(opened, monkeypatch):
    stored, file = opened(weights := {"a": numbers(2048, 1024)})
    monkeypatch.setenv("HYPERINIT_THREADS", "1")
    monkeypatch.setenv("HYPERINIT_READS", "4")
    readers, together = set(), threading.Barrier(4)
    file.on_read = lambda: (readers.add(threading.get_ident()), together.wait(60))
    load(model := model_for(weights), stored)
    assert_holds(model, weights)
    assert len(readers) == 4


def test_wide_gaps_inside_a_tensor_are_not_fetched(opened):
    stored, _ = opened(weights := {"experts": numbers(4, 512, 512)})
    plan = ShardPlan(Mesh(tp=4), {"*": Shard(1)}, 1)
    report = load(model := model_for(weights), stored, plan=plan)
    assert report.bytes_read == MIB
    assert_holds(model, {"experts": weights["experts"][:, 128:256]})


def test_scales_that_lie_far_from_their_values_cost_no_requests(opened, monkeypatch):
    monkeypatch.setattr("hyperinit.checkpoint.loading.sharing.scheduling.WINDOW_BYTES", 3 * MIB)
    values = np.ones((512, 512), ml_dtypes.float8_e4m3fn)
    scales = {f"{n}.weight": numbers(512, 1, start=n) for n in range(20)}
    stored, file = opened(
        dict.fromkeys(scales, values) | {f"{k}_scale": v for k, v in scales.items()}
    )
    weights = {name: np.repeat(scale, 512, 1) for name, scale in scales.items()}
    load(model := model_for(weights), stored)
    assert_holds(model, weights)
    assert len(file.reads) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of page faults")
@pytest.mark.parametrize("dim", [0, 1])
def test_only_what_is_in_the_page_cache_is_mapped(tmp_path, monkeypatch, dim):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("Files in memory cannot leave the page cache.")
    save_file(weights := {"a": numbers(8192, 1024)}, path := tmp_path / "model.safetensors")
    stored, mapped, map_range = open_checkpoint(path), [], LocalPath.map

    def noted(self, offset, size):
        mapped.append(size)
        return map_range(self, offset, size)

    def longest_mapping(dtype):
        mapped.clear()
        plan = ShardPlan(Mesh(tp=2), {"*": Shard(dim)}, 1)
        load(model := model_for(weights), stored, plan=plan, dtype=dtype)
        assert_holds(model, {"a": np.split(weights["a"], 2, dim)[1].astype(dtype)})
        return max(mapped)

    monkeypatch.setattr(LocalPath, "map", noted)
    assert longest_mapping("float64") > MIB
    for dtype in ("float32", "float64"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert longest_mapping(dtype) == 1
