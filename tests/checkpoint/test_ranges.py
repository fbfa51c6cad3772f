"""How boxes are read from a file, or mapped."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import concat, open_checkpoint
from hyperinit.checkpoint.io import ranges
from hyperinit.checkpoint.io.mapping import Mapper
from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.checkpoint.stored.tensors import recipe_of, stored_at
from hyperinit.core.dtypes import BFLOAT16, FLOAT32
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context
from tests.checkpoint.checks import assert_same

MATRIX = np.random.default_rng(0).random((2048, 2048), np.float32)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("ranges") / "model.safetensors"
    save_file({"matrix": MATRIX}, file)
    return file


@pytest.fixture
def matrix(file):
    return open_checkpoint(file)["matrix"]


class Far(LocalPath):
    """A local file that is read as a remote one is."""

    _local = None


@settings(max_examples=400)
@given(st.data())
def test_any_strides_into_any_strides(file, data):
    ndim = data.draw(st.integers(0, 4))
    shape = data.draw(st.tuples(*[st.integers(1, 6)] * ndim))
    order = data.draw(st.permutations(range(ndim)))
    dense = tuple(np.empty(shape, np.uint8).strides)
    strides = data.draw(st.just(dense) | st.tuples(*[st.integers(0, 50)] * ndim))
    path = data.draw(st.sampled_from([LocalPath, Far]))(str(file))
    start = path.size - MATRIX.nbytes
    source = recipe_of(stored_at(path, start, shape, FLOAT32, strides=strides))
    whole = np.ndarray(shape, FLOAT32, MATRIX, 0, [stride * 4 for stride in strides])
    box = tuple(
        range(data.draw(st.integers(0, n - 1)), n, data.draw(st.integers(1, 2))) for n in shape
    )
    dtype = data.draw(st.sampled_from([FLOAT32, BFLOAT16, np.float64]))
    out = np.empty([len(box[dim]) for dim in order], dtype).transpose(np.argsort(order))
    with pytest.MonkeyPatch.context() as patch:  # Small limits bring every way of reading in.
        for limit in ("_SCRATCH", "_LONG_RUN", "_WINDOW", "REQUEST", "REQUEST_GAP"):
            patch.setattr(ranges, f"{limit}_BYTES", data.draw(st.sampled_from([8, 50, 300])))
        source.fill(box, out, Context())
    assert_same(out, whole[boxes.index_of(box)].astype(dtype))


def reads_of(tensor, expected, dtype=FLOAT32):
    context = Context()
    assert_same(recipe_of(tensor).compute(context, dtype=dtype), expected.astype(dtype))
    return context.reads


def test_rows_take_one_read_and_columns_a_few(matrix):
    assert reads_of(matrix[256:512], MATRIX[256:512]) == [MATRIX.nbytes // 8]
    reads = reads_of(matrix[:, 256:512], MATRIX[:, 256:512])
    assert sum(reads) == MATRIX.nbytes // 8
    assert len(reads) <= 4


def test_columns_are_read_where_files_cannot_be_mapped(matrix, monkeypatch):
    def refuse(*args, **options):
        raise OSError("No such device")

    monkeypatch.setattr("mmap.mmap", refuse)
    assert sum(reads_of(matrix[:, 256:512], MATRIX[:, 256:512])) <= MATRIX.nbytes
    assert Mapper().map(recipe_of(matrix), FLOAT32) is None


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("transposed", [False, True])
def test_little_memory_beside_the_result(matrix, dtype, transposed):
    source = recipe_of(matrix.T if transposed else matrix)
    out = np.empty(source.shape, dtype)
    tracemalloc.start()
    try:
        source.fill(boxes.whole(source.shape), out, Context())
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert_same(out, (MATRIX.T if transposed else MATRIX).astype(dtype))


@pytest.mark.parametrize("change", ["replace", "rewrite", "shrink", "delete"])
def test_a_file_that_changes_after_opening(tmp_path, change):
    file = tmp_path / "model.safetensors"
    save_file({"matrix": MATRIX[:64]}, file)
    os.utime(file, ns=(1, 1))
    matrix = open_checkpoint(file)["matrix"]
    if change == "replace":  # with the same size and time
        save_file({"matrix": -MATRIX[:64]}, tmp_path / "new")
        os.utime(tmp_path / "new", ns=(1, 1))
        os.replace(tmp_path / "new", file)
    elif change == "rewrite":
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    elif change == "shrink":
        os.truncate(file, 100)
    else:
        file.unlink()
    for part in (matrix, matrix[:, :8]):
        with pytest.raises(
            CheckpointError, match=r"model.safetensors (was changed|does not exist)"
        ):
            np.asarray(part)


def test_no_descriptor_stays_open(tmp_path):
    for number in range(1, 21):
        save_file({f"w{number}": MATRIX[:16]}, tmp_path / f"model-{number:05}-of-00020.safetensors")
    before = len(os.listdir("/dev/fd"))
    checkpoint = open_checkpoint(tmp_path)
    for tensor in checkpoint.values():
        assert_same(tensor[:, :8], MATRIX[:16, :8])
    assert len(os.listdir("/dev/fd")) <= before


def test_bytes_from_a_file_never_become_pointers(file):
    with pytest.raises(CheckpointError, match="not a type of number"):
        stored_at(LocalPath(str(file)), 0, (4,), np.dtype(object))


def test_mapping_is_copy_on_write(matrix):
    mapper = Mapper()
    rows = mapper.map(recipe_of(concat([matrix, matrix], 0)[None, 2050:2060]), FLOAT32)
    assert_same(rows, MATRIX[None, 2:12])
    rows[...] = 0
    assert_same(matrix[2:12], MATRIX[2:12])
    assert_same(Mapper().map(recipe_of(matrix[2:12]), FLOAT32), MATRIX[2:12])
    assert mapper.map(recipe_of(matrix[11:13]), FLOAT32) is None
    assert_same(mapper.map(recipe_of(matrix[12:13]), FLOAT32), MATRIX[12:13])


def test_what_cannot_be_mapped(matrix, file):
    unaligned = stored_at(LocalPath(str(file)), 1, (4,), FLOAT32)
    remote = stored_at(Far(str(file)), 0, (4,), FLOAT32)
    across = concat([matrix, matrix], 0)[2040:2050]
    for tensor in (matrix.T, matrix[:, :8], matrix[::2], matrix[:0], across, unaligned, remote):
        assert Mapper().map(recipe_of(tensor), FLOAT32) is None
    assert Mapper().map(recipe_of(matrix), np.dtype("int32")) is None
