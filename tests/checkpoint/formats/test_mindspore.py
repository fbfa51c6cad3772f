"""MindSpore's files, as it writes them.

It does not shard on the CPU, so the rank folders come from its offline resharding tool.
"""

import json
import shutil

import numpy as np
import pytest

from hyperinit import HyperinitWarning, open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats.checksums import check_all
from hyperinit.checkpoint.formats.plain_values import plain_values
from hyperinit.checkpoint.stored.tensors import chunking_of, saver_of
from hyperinit.core.dtypes import BFLOAT16
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import (
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
    assert_same,
    overwrite,
)
from tests.checkpoint.fuzzing import fuzz

pytestmark = pytest.mark.backend("mindspore")


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def save(arrays, file, **options):
    import mindspore as ms

    def parameter(name, array):
        if array.dtype == BFLOAT16:
            return ms.Parameter(ms.Tensor(array.astype(np.float32), ms.bfloat16), name)
        return ms.Parameter(ms.Tensor(array), name)

    file.parent.mkdir(parents=True, exist_ok=True)
    entries = [{"name": name, "data": parameter(name, array)} for name, array in arrays.items()]
    ms.save_checkpoint(entries, str(file), **options)
    return file


def assorted():
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 bool"
    return {
        "dense.weight": random(3, 4),
        "scalar": np.array(2.5, np.float32),
        "naïve" + "g" * 200: random(1),
        **{name: (random(3, 2) * 3 // 0.25 / 4).astype(name) for name in dtypes.split()},
    }


@pytest.mark.parametrize("crc_check", [False, True])
def test_file(tmp_path, crc_check):
    extra = {"epoch": 3, "note": "text"}
    save(assorted(), tmp_path / "net.ckpt", crc_check=crc_check, append_dict=extra)
    checkpoint = open_checkpoint(tmp_path)
    assert_holds(checkpoint, {**assorted(), "epoch": np.array(3)})
    assert {saver_of(tensor) for tensor in checkpoint.values()} == {"mindspore"}
    contents = open_contents(tmp_path)
    assert {keys: read() for keys, read in plain_values(contents).items()} == {("note",): "text"}
    assert check_all(contents) == crc_check


def test_any_tensor_can_come_first(tmp_path):
    for name, array in assorted().items():
        assert_same(open_checkpoint(save({name: array}, tmp_path / "net.ckpt"))[name], array)


def test_safetensors(tmp_path):
    file = save({"weight": random(3, 4)}, tmp_path / "net.safetensors", format="safetensors")
    assert_holds(open_checkpoint(file), {"weight": random(3, 4)})
    assert saver_of(open_checkpoint(file)["weight"]) == "mindspore"


def test_the_checksum_of_safetensors(tmp_path):
    tensors = {"weight": random(3, 4), "bias": random(3), "scalar": np.array(2.5, np.float32)}
    options = {"format": "safetensors", "crc_check": True, "append_dict": {"epoch": 3}}
    file = save(tensors, tmp_path / "net.safetensors", **options)
    assert check_all(open_contents(file)) == 1
    overwrite(file, file.read_bytes().replace(random(3).tobytes(), bytes(12)))
    with pytest.raises(CheckpointError, match="checksum"):
        check_all(open_contents(file))


@pytest.mark.parametrize("mode", ["AES-GCM", "AES-CBC", "SM4-CBC"])
def test_encrypted_files_are_named(tmp_path, mode):
    file = save({"weight": random(3)}, tmp_path / "net.ckpt", enc_key=b"0" * 16, enc_mode=mode)
    assert_refused(file, file, "encrypted")


def test_a_hash_table_is_listed_and_refused(tmp_path):
    from mindspore.train.checkpoint_pb2 import Checkpoint

    file, table = save({"weight": random(3)}, tmp_path / "net.ckpt"), Checkpoint()
    table.value.add(tag="table").maptensor.tensor.add(tensor_type="Int32", tensor_content=b"")
    overwrite(file, file.read_bytes() + table.SerializeToString())
    with pytest.raises(CheckpointError, match="a hash table"):
        np.asarray(open_checkpoint(file)["table"])


def test_large_tensors_come_in_records(tmp_path, monkeypatch):
    monkeypatch.setattr("mindspore.train.serialization.SLICE_SIZE", 1)  # in KiB
    expected = {"bias": random(3), "weight": random(7, 11, 13)}
    file = save(expected, tmp_path / "net.ckpt")
    assert chunking_of(open_checkpoint(file)["weight"])[0] > 3
    assert_holds(open_checkpoint(file), expected)
    data = file.read_bytes()
    overwrite(file, data[: data.rindex(b"\x0a\x06weight") - 3])
    assert_refused(file, file, "cut off", "'weight'")


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_packed_weights_are_refused_when_used(tmp_path, format):
    import mindspore as ms

    packed = ms.Parameter(ms.Tensor(np.ones((2, 4), np.int8), ms.qint4x2), "weight")
    file = tmp_path / f"net.{format}"
    ms.save_checkpoint([{"name": "weight", "data": packed}], str(file), format=format)
    tensor = open_checkpoint(file)["weight"]
    with pytest.raises(CheckpointError, match=r"(?i)int4.*dequantise"):
        np.asarray(tensor)


def test_bad_files(tmp_path):
    file = save({"weight": random(40, 40)}, tmp_path / "net.ckpt", crc_check=True)
    data = bytearray(file.read_bytes())
    assert_notices_bad_file(tmp_path, file)
    data[1000] ^= 1
    overwrite(file, data)
    assert_refused(file, file, "checksum")


# By name: the device matrix, the tensor map, and the optimizer's step and number of parts.
LAYOUTS = {
    "rows": ([2, 4], [0, -1], 0, 0),
    "columns": ([2, 4], [-1, 1], 0, 0),
    "grid": ([2, 4], [1, 0], 0, 0),
    "crossed": ([2, 2, 2], [0, 2], 0, 0),
    "replicated": ([8], [-1, -1], 0, 0),
    "optimizer": ([4, 2], [0, -1], 2, 4),
    "some_replicas": ([4, 2], [-1, 0], 2, 2),
    "inner_replicas": ([2, 2, 2], [2, -1], 1, 4),
}


def write_strategy(file, layouts, stage=0):
    from mindspore.train.node_strategy_pb2 import ParallelStrategyMap

    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".json":
        keys = ("dev_matrix", "tensor_map", "opt_weight_shard_step", "opt_weight_shard_size")
        items = {n: dict(zip(keys, layout, strict=True), field=0) for n, layout in layouts.items()}
        file.write_text(json.dumps({"current_stage": 1, "parallel_layout_item": items}))
        return file
    strategy = ParallelStrategyMap(current_stage=1)
    strategy.parallel_strategy_item.add(node_name="MatMul-op0").parallel_strategys.stage = stage
    for name, (mesh, tensor_map, step, parts) in layouts.items():
        layout = strategy.parallel_layout_item.add(param_name=name).parallel_layouts
        layout.dev_matrix.add(dim=mesh)
        for entry in tensor_map if isinstance(tensor_map[0], list) else [tensor_map]:
            layout.tensor_map.add(dim=entry)
        layout.param_split_shape.add()
        layout.indices_offset.add()
        layout.field, layout.opt_weight_shard_step, layout.opt_weight_shard_size = 0, step, parts
    file.write_bytes(strategy.SerializeToString())
    return file


def shard(whole, strategy, tmp_path):
    import mindspore as ms

    save(whole, tmp_path / "whole" / "rank_0" / "net.ckpt")
    folder = str(strategy.parent)
    ms.parallel.transform_checkpoints(str(tmp_path / "whole"), folder, "net", None, str(strategy))
    return strategy.parent


def whole_model(names):
    return {name: random(16, 8) + number for number, name in enumerate(names)}


@pytest.fixture
def sharded(tmp_path):
    strategy = write_strategy(tmp_path / "sharded" / "layout.ckpt", LAYOUTS)
    return shard(whole_model([*LAYOUTS, "unlisted"]), strategy, tmp_path)


def test_rank_folders(sharded):
    expected = whole_model([*LAYOUTS, "unlisted"])
    checkpoint = open_checkpoint(sharded)
    assert_holds(checkpoint, expected)
    assert chunking_of(checkpoint["grid"]) == (8, (0, 1))
    assert chunking_of(checkpoint["optimizer"]) == (8, (0,))
    (sharded / "layout.ckpt").unlink()
    assert_refused(sharded, "no strategy file")
    write_strategy(sharded / "strategy" / "layout.json", LAYOUTS)
    assert_holds(open_checkpoint(sharded), expected)
    write_strategy(sharded / "stale.ckpt", {"rows": LAYOUTS["columns"]})
    assert_refused(sharded, "stale.ckpt", "'rows' differently")


def test_several_mesh_axes_on_one_dimension(tmp_path):
    layouts = {"weight": ([2, 2, 2], [[0, 2], [1]], 0, 0)}
    strategy = write_strategy(tmp_path / "sharded" / "layout.ckpt", layouts)
    whole = whole_model(layouts)
    assert_holds(open_checkpoint(shard(whole, strategy, tmp_path)), whole)


def test_pipeline_stages(tmp_path):
    import mindspore as ms

    rows, columns = ([2], [0, -1], 0, 0), ([2], [-1, 0], 0, 0)
    write_strategy(tmp_path / "stages" / "0.ckpt", {"first": rows, "tied": rows}, 0)
    write_strategy(tmp_path / "stages" / "1.ckpt", {"last": rows, "tied": columns}, 1)
    strategy = tmp_path / "sharded" / "merged.ckpt"
    strategy.parent.mkdir()
    ms.parallel.merge_pipeline_strategys(str(tmp_path / "stages"), str(strategy))
    whole = whole_model(["first", "last", "tied"])
    folder = shard(whole, strategy, tmp_path)
    assert_holds(open_checkpoint(folder), whole)
    strategy.unlink()
    shutil.copytree(tmp_path / "stages", folder / "strategy")
    assert_holds(open_checkpoint(folder), whole)


def test_ranks_that_each_saved_whole_tensors(tmp_path):
    """That is MindSpore's default, integrated_save=True."""
    layouts = {"weight": ([2], [0, -1], 0, 0), "bias": ([2], [0], 0, 0)}
    write_strategy(tmp_path / "strategy.ckpt", layouts)
    whole = {"bias": np.zeros(8, np.float32), "weight": random(8, 4)}
    for rank in range(2):
        save(whole, tmp_path / f"rank_{rank}" / "net.ckpt", append_dict={"note": "text"})
    assert_holds(open_checkpoint(tmp_path), whole)
    assert plain_values(open_contents(tmp_path))["note",]() == "text"
    for rank in range(2):
        save({"bias": whole["bias"]}, tmp_path / f"rank_{rank}" / "net.ckpt")
    assert_refused(tmp_path, "slices or whole tensors")


@pytest.fixture
def unified(tmp_path):
    import mindspore as ms

    strategy = write_strategy(tmp_path / "strategy.ckpt", {"weight": ([2], [0, -1], 0, 0)})
    whole = whole_model(["weight", "frozen"])
    for rank, rows in enumerate(np.split(whole["weight"], 2)):
        file = tmp_path / "ranks" / f"rank_{rank}" / "net.safetensors"
        save({**whole, "weight": rows}, file, format="safetensors", crc_check=True)
    folder = tmp_path / "unified"
    ms.unified_safetensors(str(tmp_path / "ranks"), str(strategy), str(folder), max_process_num=1)
    return folder, whole


def test_unified_safetensors(unified):
    folder, whole = unified
    assert_holds(open_checkpoint(folder), whole)
    assert check_all(open_contents(folder)) == 0
    assert_notices_bad_file(folder, folder / "part0.safetensors")
    (folder / "part0.safetensors").unlink()
    assert_refused(folder, "part0.safetensors is missing")


def test_the_last_step_of_training_counts(tmp_path):
    write_strategy(tmp_path / "strategy.ckpt", {"weight": ([2], [0], 0, 0)})
    for rank, step in [(0, 9), (1, 9), (0, 10), (1, 10)]:
        file = tmp_path / f"rank_{rank}" / f"net_rank_{rank}-1_{step}.ckpt"
        save({"weight": np.float32([step + rank])}, file)
    with pytest.warns(HyperinitWarning, match="1_10"):
        assert_same(open_checkpoint(tmp_path)["weight"], np.float32([10, 11]))
    file.unlink()
    assert_refused(tmp_path, "different steps")


def test_bad_rank_folders(sharded):
    assert_notices_bad_file(sharded, sharded / "rank_3" / "net3.ckpt")
    shutil.copytree(sharded / "rank_0", sharded / "rank_00")
    assert_refused(sharded, "repeated")
    shutil.rmtree(sharded / "rank_7")
    assert_refused(sharded, "rank_7 is missing")


def test_fuzz(tmp_path, unified):
    paths = [save(assorted(), tmp_path / "net.ckpt", append_dict={"note": "text"}), unified[0]]
    paths.append(tmp_path / "ranks" / "rank_0" / "net.safetensors")
    for strategy in ("strategy.ckpt", "strategy.json"):
        paths.append(tmp_path / strategy.replace(".", "_"))
        write_strategy(paths[-1] / strategy, {"a": ([2], [0, -1], 0, 0), "b": ([2], [-1], 1, 2)})
        for rank in range(2):
            save({"a": random(1, 2), "b": random(2)}, paths[-1] / f"rank_{rank}" / "net.ckpt")
    fuzz(*paths)
