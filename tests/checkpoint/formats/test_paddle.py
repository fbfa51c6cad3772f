"""paddle.save and Paddle's distributed checkpoints, as Paddle writes them."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from hyperinit import open_checkpoint
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.checkpoint.stored.tensors import chunking_of, recipe_of, saver_of
from hyperinit.core.dtypes import BFLOAT16
from hyperinit.core.recipes.base import Context
from tests.checkpoint.checks import assert_holds, assert_notices_bad_file, assert_refused
from tests.checkpoint.fuzzing import fuzz
from tests.platforms.paddle.launch import run_paddle_ranks

pytestmark = pytest.mark.backend("paddle")


@pytest.fixture(scope="module")
def paddle():
    import paddle

    paddle.seed(0)
    return paddle


def arrays(tensors):
    found = {name: tensor.numpy() for name, tensor in tensors.items()}
    return {n: a.view(BFLOAT16) if a.dtype == np.uint16 else a for n, a in found.items()}


def assorted(paddle):
    base = paddle.randn([6, 8])
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64"
    return {
        **paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.BatchNorm1D(4)).state_dict(),
        "transposed": base.T,
        "scalar": paddle.to_tensor(3.0),
        "empty": paddle.zeros([0, 3]),
        **{name: (base * 3).abs().astype(name) for name in dtypes.split()},
    }


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_state_dict(paddle, tmp_path, protocol):
    tensors = {**assorted(paddle), "large": paddle.randn([300, 70])}
    paddle.save(tensors, str(tmp_path / "weights"), protocol=protocol)
    checkpoint = open_checkpoint(tmp_path / "weights")
    assert_holds(checkpoint, arrays(tensors))
    assert {saver_of(tensor) for tensor in checkpoint.values()} == {"paddle"}
    context = Context()
    recipe_of(checkpoint["large"][:10]).compute(context)
    assert (sum(context.reads) == 10 * 70 * 4) == (protocol > 2)


@pytest.mark.parametrize("protocol", [2, 4])
def test_training_checkpoint(paddle, tmp_path, protocol):
    tensors, moment = assorted(paddle), paddle.randn([2, 3])
    state = {"model": tensors, "moments": [moment.value().get_tensor()], "epoch": 3}
    paddle.save(state, str(tmp_path / "state"), protocol=protocol)
    assert b"eval" in (tmp_path / "state").read_bytes()
    checkpoint = open_checkpoint(tmp_path / "state")
    assert_holds(weights_of(checkpoint), arrays(tensors))
    np.testing.assert_array_equal(checkpoint["moments.0"], moment.numpy())
    assert {saver_of(tensor) for tensor in checkpoint.values()} == {"paddle"}


def test_arrays_in_fortran_order(paddle, tmp_path):
    expected = {"weight": np.asfortranarray(np.random.default_rng(0).random((3, 4, 5)))}
    paddle.save(expected, str(tmp_path / "converted.pdparams"))
    (tmp_path / "converted.pdopt").write_bytes(pickle.dumps({}))
    assert_holds(open_checkpoint(tmp_path), expected)
    assert saver_of(open_checkpoint(tmp_path)["weight"]) == "paddle"


def test_array_saved_in_slices(paddle, tmp_path, monkeypatch):
    from paddle.framework import io_utils

    # Paddle slices at 1 GiB. Its module takes that limit from a call to `int`.
    monkeypatch.setattr(io_utils, "int", lambda x: 7 if x > 1e6 else int(x), raising=False)
    tensors = {"weight": paddle.randn([4, 5]), "bias": paddle.randn([5])}
    paddle.save(tensors, str(tmp_path / "sliced"), protocol=3)
    assert b"weight@@.2" in (tmp_path / "sliced").read_bytes()
    assert_holds(open_checkpoint(tmp_path / "sliced"), arrays(tensors))


def test_float8_is_never_taken_for_other_numbers(paddle, tmp_path):
    values = paddle.to_tensor([0.5, -2.0])
    tensors = {"weight": values.astype("float8_e4m3fn")}
    paddle.distributed.save_state_dict(tensors, str(tmp_path))
    weight = open_checkpoint(tmp_path)["weight"]
    assert weight.dtype.name == "float8_e4m3fn"
    np.testing.assert_array_equal(np.asarray(weight, np.float32), values.numpy())
    # Without the metadata, the file says only that these are bytes.
    assert open_checkpoint(tmp_path / "0_0.distcp")["weight"].dtype == np.int8


def test_bad_files(paddle, tmp_path):
    file = tmp_path / "model.pdparams"
    paddle.save({"weight": paddle.randn([40, 40])}, str(file))
    assert_notices_bad_file(tmp_path, file)
    file.write_bytes(file.read_bytes().replace(b"K(K(", b"K)K(", 1))
    assert_refused(file, file, "(41, 40)")


@pytest.fixture(scope="module")
def saved_by_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    random = np.random.default_rng(0)
    shapes = {"rows": (5, 3), "columns": (3, 6), "replicated": (4,), "plain": (2, 2), "scalar": ()}
    whole = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    np.savez(folder / "whole.npz", **whole)
    run_paddle_ranks(Path(__file__).with_name("paddle_ranks.py"), 2, folder)
    return folder, whole


@pytest.mark.parametrize("place", ["pickled", "pickled/0.metadata", "safetensors"])
def test_distributed(saved_by_ranks, place):
    folder, expected = saved_by_ranks
    checkpoint = open_checkpoint(folder / place)
    assert_holds(weights_of(checkpoint), expected)
    assert chunking_of(checkpoint["model.columns"]) == (2, (1,))
    assert {saver_of(tensor) for tensor in checkpoint.values()} == {"paddle"}


def test_flattened_chunks(saved_by_ranks):
    folder, expected = saved_by_ranks
    assert_holds(open_checkpoint(folder / "flattened"), {"rows": expected["rows"]})


def test_the_last_save_into_a_folder_counts(paddle, tmp_path):
    for number in (9, 10):
        tensors = assorted(paddle)
        del tensors["empty"]  # Paddle leaves it out.
        paddle.distributed.save_state_dict(tensors, str(tmp_path), unique_id=number)
    assert_holds(open_checkpoint(tmp_path), arrays(tensors))


def test_bad_distributed_checkpoints(saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "pickled", tmp_path / "copy")
    assert_notices_bad_file(folder, folder / "0.metadata")
    assert_notices_bad_file(folder, folder / "1_0.distcp")
    shutil.copy(folder / "0_0.distcp", folder / "1_0.distcp")
    assert_refused(folder, "1_0.distcp", "lacks the chunk")
    (folder / "1_0.distcp").unlink()
    assert_refused(folder, "1_0.distcp does not exist")


def test_fuzz(paddle, saved_by_ranks, tmp_path):
    tensors = dict(list(assorted(paddle).items())[:9])
    paddle.save(tensors, str(tmp_path / "plain"))
    paddle.save({"model": tensors}, str(tmp_path / "text"), protocol=2)
    for name in ("pickled", "flattened"):
        shutil.copytree(saved_by_ranks[0] / name, tmp_path / name)
    fuzz(*tmp_path.iterdir())
