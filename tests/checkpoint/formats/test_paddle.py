"""paddle.save and Paddle's distributed checkpoints, as Paddle writes them."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from hyperinit import HyperinitWarning, load, open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats.plain_values import plain_values
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.checkpoint.stored.tensors import chunking_of, recipe_of, saver_of
from hyperinit.core.dtypes import BFLOAT16
from hyperinit.core.errors import CheckpointError, UsageError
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


def test_binary_files_are_named(paddle, tmp_path):
    paddle.save(paddle.ones([2, 3]), str(tmp_path / "weight.pdtensor"), use_binary_format=True)
    assert_refused(tmp_path / "weight.pdtensor", "Paddle's binary format")


def test_plain_values_of_an_optimizer(paddle, tmp_path):
    layer, schedule = paddle.nn.Linear(2, 2), paddle.optimizer.lr.StepDecay(0.1, 5)
    optimizer = paddle.optimizer.Adam(schedule, parameters=layer.parameters())
    layer(paddle.ones([2])).sum().backward()
    optimizer.step()
    paddle.save(optimizer.state_dict(), str(tmp_path / "adam.pdopt"))
    values = plain_values(open_contents(tmp_path / "adam.pdopt"))
    expected = {("LR_Scheduler", name): value for name, value in schedule.state_dict().items()}
    assert {keys: read() for keys, read in values.items()} == expected != {}


SHAPES = {
    "embedding.weight": (6, 4),
    "up.weight": (4, 8),
    "gate_up_fused_proj.weight": (4, 12),
    "down.weight": (8, 4),
    "down.bias": (4,),
}
LAYERS = {
    **{
        name: np.random.default_rng(shape).random(shape, np.float32)
        for name, shape in SHAPES.items()
    },
    # Every rank holds the same of these, but only the norm's are copies.
    "up.bias": np.zeros(8, np.float32),
    "norm.weight": np.ones(4, np.float32),
    "norm.bias": np.zeros(4, np.float32),
}
SPLIT = {"embedding.*": 0, "*up*": -1, "down.weight": 0, "norm.*": None}


@pytest.fixture(scope="module")
def saved_by_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    random = np.random.default_rng(0)
    shapes = {"rows": (5, 3), "columns": (3, 6), "replicated": (4,), "plain": (2, 2), "scalar": ()}
    whole = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    np.savez(folder / "whole.npz", **whole)
    np.savez(folder / "layers.npz", **LAYERS)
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
    with pytest.warns(HyperinitWarning, match=r"2 saves.*10\.metadata"):
        assert_holds(open_checkpoint(tmp_path), arrays(tensors))


def test_bad_distributed_checkpoints(saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "pickled", tmp_path / "copy")
    assert_notices_bad_file(folder, folder / "0.metadata")
    assert_notices_bad_file(folder, folder / "1_0.distcp")
    shutil.copy(folder / "0_0.distcp", folder / "1_0.distcp")
    assert_refused(folder, "1_0.distcp", "lacks the chunk")
    (folder / "1_0.distcp").unlink()
    assert_refused(folder, "1_0.distcp does not exist")


@pytest.mark.parametrize("place", ["tp", "tp_pp"])
def test_a_file_for_each_rank(paddle, saved_by_ranks, place):
    folder = saved_by_ranks[0] / place
    with pytest.raises(UsageError, match=r"split 'norm\.weight', 'norm\.bias'\. Pass split="):
        open_checkpoint(folder, split={k: dim for k, dim in SPLIT.items() if dim is not None})
    assert_holds(open_checkpoint(folder, split=SPLIT), LAYERS)
    nn = paddle.nn
    layers = {
        "embedding": nn.Embedding(6, 4),
        "up": nn.Linear(4, 8),
        "gate_up_fused_proj": nn.Linear(4, 12, bias_attr=False),
        "down": nn.Linear(8, 4),
        "norm": nn.LayerNorm(4),
    }
    load(model := nn.LayerDict(layers), folder)
    assert_holds(arrays(model.state_dict()), LAYERS)


def test_ranks_safetensors_in_numbered_files(saved_by_ranks, tmp_path):
    from safetensors.numpy import save_file

    for rank in range(2):
        held = open_checkpoint(saved_by_ranks[0] / "tp" / f"model_state.tp{rank:02}.pdparams")
        for number, name in enumerate(["up.weight", "down.bias"], 1):
            file = tmp_path / f"model.tp{rank:02}-{number:05}-of-00002.safetensors"
            save_file({name: np.asarray(held[name])}, file, {"format": "np"})
    checkpoint = open_checkpoint(tmp_path, split={"up.*": 1})
    assert_holds(checkpoint, {name: LAYERS[name] for name in ("up.weight", "down.bias")})
    assert saver_of(checkpoint["up.weight"]) == "paddle"
    file.unlink()
    assert_refused(tmp_path, f"{file.name} is missing")


def test_a_missing_ranks_file_is_named(paddle, saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "tp_pp", tmp_path / "copy")
    file = folder / "model_state.tp01_pp01.pdparams"
    assert_notices_bad_file(folder, file)
    (folder / "config.json").write_text('{"tensor_parallel_degree": 4}')
    assert_refused(folder, "model_state.tp02_pp00.pdparams is missing")
    (folder / "config.json").unlink()
    file.unlink()
    assert_refused(folder, f"{file.name} is missing")
    (folder / "model_state.tp01_pp00.pdparams").unlink()
    assert_refused(folder, "model_state.tp01_pp00.pdparams is missing")


def test_stages_that_use_one_name_for_two_tensors(paddle, tmp_path):
    for stage in range(2):
        paddle.save({"0.weight": paddle.randn([2])}, str(tmp_path / f"model.pp{stage:02}.pdparams"))
    with pytest.raises(CheckpointError, match="one of several tensors"):
        np.asarray(open_checkpoint(tmp_path)["0.weight"])


def test_fuzz(paddle, saved_by_ranks, tmp_path):
    tensors = dict(list(assorted(paddle).items())[:9])
    paddle.save(tensors, str(tmp_path / "plain"))
    paddle.save({"model": tensors}, str(tmp_path / "text"), protocol=2)
    for name in ("pickled", "flattened", "tp_pp"):
        shutil.copytree(saved_by_ranks[0] / name, tmp_path / name)
    fuzz(*tmp_path.iterdir(), split=SPLIT)
