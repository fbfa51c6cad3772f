"""safetensors files, as that library writes them, and with headers that it would refuse."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import open_checkpoint
from hyperinit.checkpoint.formats.safetensors import DTYPES
from hyperinit.checkpoint.stored.tensors import dtype_name, saver_of
from hyperinit.core.dtypes import BFLOAT16
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import assert_holds, assert_notices_bad_file, assert_refused
from tests.checkpoint.fuzzing import fuzz

ARRAYS = {
    **{name: np.arange(1, 13).reshape(3, 4).astype(name) for name in DTYPES.values()},
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 3), np.float32),
    "naïve": np.ones(1),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "misnamed.pth"


def test_every_dtype(file):
    save_file(ARRAYS, file)
    assert_holds(open_checkpoint(file), ARRAYS)


def test_no_tensors(file):
    save_file({}, file)
    assert dict(open_checkpoint(file)) == {}


@pytest.mark.parametrize(
    ("metadata", "saver"),
    [
        (None, None),
        ({"format": "pt"}, "torch"),
        ({"format": "np"}, None),
        ({"format": "pt", "hyperinit.saved_by": "paddle"}, "paddle"),
        ({"format": "pt", "hyperinit.saved_by": "unknown"}, None),
    ],
)
def test_who_saved_it(file, metadata, saver):
    save_file({"a": np.ones(1)}, file, metadata)
    assert saver_of(open_checkpoint(file)["a"]) == saver


@pytest.mark.parametrize(
    ("config", "saver"), [({"paddlenlp_version": "3.0"}, "paddle"), ({"mindone": 1}, None)]
)
def test_format_np_is_paddles_only_with_a_sign_of_it(file, config, saver):
    tokens = {"tokens": np.arange(3, dtype=np.uint16)}
    save_file(tokens, file, {"format": "np"})
    assert_holds(open_checkpoint(file), tokens)
    weight = np.array([0.5, -3], BFLOAT16)
    save_file({"fc.weight": weight.view(np.uint16)}, file, {"format": "np"})
    assert_holds(open_checkpoint(file), {"fc.weight": weight})
    assert saver_of(open_checkpoint(file)["fc.weight"]) == "paddle"
    save_file({"fc.weight": np.ones(1)}, file, {"format": "np"})
    file.with_name("config.json").write_text(json.dumps(config))
    assert saver_of(open_checkpoint(file)["fc.weight"]) == saver


def test_bad_files(file):
    save_file({"weight": np.ones((40, 40))}, file)
    good = file.read_bytes()
    assert_notices_bad_file(file, file)
    file.write_bytes(good[:-8])
    assert_refused(file, f"has {len(good) - 8} bytes", f"need {len(good)}")
    file.write_bytes(good + good)
    assert_refused(file, file, f"covers {len(good)}")
    file.write_bytes(b"\xff\xff\xff\xff" + good[4:])
    assert_refused(file, file, "cut off")


def write(file, header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    return file


def entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry([3], 0, 12), "b": entry([2], 8, 16)}, "overlap"),
        ({"a": entry([1], 0, 4), "b": entry([2], 8, 16)}, "misplaced"),
        ({"a": entry([3], 0, 16)}, "16 bytes for the shape (3,)"),
        ({"a": entry([-2, -2], 0, 16)}, "impossible shape"),
        ({"a": entry([4.0], 0, 16)}, "impossible shape"),
        ({"a": entry([0, 2**50, 2**50], 0, 0), "b": entry([4], 0, 16)}, "impossible shape"),
        ({"a": entry([1] * 70 + [4], 0, 16)}, "71 dimensions"),
        ({"a": {"shape": [4]}}, "data_offsets"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('{"a": ' + "[" * 200_000, "JSON"),
    ],
    ids=range(10),
)
def test_bad_headers(file, header, cause):
    assert_refused(write(file, header), file, cause)


def test_packed_weights_are_refused_when_used(file):
    tensor = open_checkpoint(write(file, {"a": entry([4, 8], 0, 16, "F4")}))["a"]
    assert (tensor.shape, dtype_name(tensor)) == ((4, 8), "F4")
    with pytest.raises(CheckpointError, match=r"F4 in .*misnamed.*dequantise"):
        np.asarray(tensor)


def test_fuzz(file):
    save_file(dict(list(ARRAYS.items())[-6:]), file, {"format": "pt"})
    fuzz(file)
