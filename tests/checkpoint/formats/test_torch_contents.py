"""Whatever a file of torch.save holds is read, or listed and refused."""

import argparse
import collections
import io
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hyperinit import open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats.checksums import check_all
from hyperinit.checkpoint.formats.plain_values import module_versions, plain_values
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import assert_holds, assert_refused, assert_same
from tests.checkpoint.formats.torch_arrays import arrays
from tests.checkpoint.fuzzing import fuzz

pytestmark = pytest.mark.backend("torch")

Pair = collections.namedtuple("Pair", "first second")


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_numpy_arrays(torch, tmp_path, zipped, protocol):
    cube = np.random.default_rng(0).random((20, 30, 4))
    expected = {
        "large": cube,
        "permuted": cube.transpose(1, 2, 0),
        "fortran": cube.T,
        "bfloat16": cube[0].astype(ml_dtypes.bfloat16),
        "uint16": np.arange(3, dtype=np.uint16),
    }
    rebuild = torch._utils._rebuild_device_tensor_from_numpy
    on_device = Call(rebuild, (cube[0], torch.bfloat16, "cpu", False))
    file = tmp_path / "arrays.pt"
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save({**expected, "on_device": on_device}, file, **options)
    expected |= arrays({"on_device": torch.load(file, weights_only=False)["on_device"]})
    assert_holds(open_checkpoint(file), expected)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|TypedStorage)")
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_no_tensor_vanishes(torch, tmp_path, protocol):
    tensors = [torch.full((2,), float(number)) for number in range(10)]
    objects = np.empty(1, object)
    objects[0] = tensors[7]
    state = {
        "x" * 5000: tensors[0],
        ("a", 1): tensors[1],
        None: tensors[2],
        "args": argparse.Namespace(weights=tensors[3]),
        "pair": Pair(1, tensors[4]),
        "queue": collections.deque([tensors[5]]),
        "by_tensor": {tensors[6]: 1},
        "objects": objects,
        "storage": tensors[8].storage(),
        "a.1": tensors[9],
    }
    refused = {
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "on_npu": Call(print, (torch.ones(2).storage(), 0, (2,), (1,))),
        "masked": np.ma.array([1.0]),
        "int4": np.ones(2, ml_dtypes.int4),
        "records": np.zeros(2, [("a", "f4")]),
    }
    torch.save(state | refused, tmp_path / "odd.pt", pickle_protocol=protocol)
    checkpoint = dict(open_checkpoint(tmp_path / "odd.pt"))
    for name in refused:
        with pytest.raises(CheckpointError, match="cannot read"):
            np.asarray(checkpoint.pop(name))
    firsts = {name: np.asarray(tensor)[0] for name, tensor in checkpoint.items()}
    assert sorted(firsts.values()) == list(range(10))
    assert [firsts[name] for name in ("x" * 80, "args.weights", "pair.1", "queue.0")] == [
        0,
        3,
        4,
        5,
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_tensors_that_a_distributed_checkpoint_saves_as_objects(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(
        {"array": np.eye(2), "pair": Pair(1, torch.ones(2)), "step": 1}, checkpoint_id=tmp_path
    )
    assert_holds(open_checkpoint(tmp_path), {"array": np.eye(2), "pair.1": np.ones(2, np.float32)})


def tied_model(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 4, bias=False))
    model[2].weight = model[0].weight
    model.again = model[1]
    model.register_buffer("cache", torch.ones(1), persistent=False)
    return model


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_pickled_module_is_read_as_its_state_dict(torch, tmp_path, zipped, protocol):
    model, untrained, file = tied_model(torch), tied_model(torch), tmp_path / "model.pt"
    optimizer = {"state": {0: {"exp_avg": torch.ones(1)}}}
    for state in [
        model,
        {"model": model, "optimizer": optimizer},
        {"model": untrained, "model_state_dict": model.state_dict()},
        {"model": model, "step": torch.tensor(1)},
        {"app": {"model": model.state_dict()}, "rng": np.random.get_state()},
    ]:
        torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        assert_holds(weights_of(open_checkpoint(file)), arrays(model.state_dict()))


def save_as_tar(torch, file, values):
    """No PyTorch that writes this container installs any more, so `torch.load` checks our copy."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(value.number) if hasattr(value, "number") else None

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(number, storage, shape, strides, offset):
        numbers = (len(shape), *shape, *strides, offset)
        return dumps((number, storage, None)) + struct.pack(f"<{len(numbers)}q", *numbers)

    references = [argparse.Namespace(number=number) for number in (10, 11, 12)]
    state = (references[1], None, None, True, False)
    weights = {"weight": references[0], "bias": Call(torch.nn.Parameter, (), state)}
    weights["scale"] = Call(torch.nn.Parameter, (references[2],))
    Pickler(main := io.BytesIO(), 2).dump(weights)
    raw = struct.pack("<q", values.size) + values.tobytes()
    members = {
        "sys_info": dumps({"protocol_version": 1000, "little_endian": True}),
        "pickle": main.getvalue(),
        "tensors": dumps(3)
        + tensor(10, 1, (3, 4), (1, 3), 0)
        + tensor(11, 2, (2,), (2,), 1)
        + tensor(12, 1, (1,), (1,), 7),
        "storages": dumps(1, (1, "cpu", torch.FloatStorage)) + raw + dumps([(2, 1, 4, 6)]),
    }
    with tarfile.open(file, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # A fraction makes an extended header.
            archive.addfile(member, io.BytesIO(data))
    return file


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_the_oldest_container(torch, tmp_path):
    file = save_as_tar(torch, tmp_path / "resnet.pth", np.arange(12, dtype=np.float32))
    assert_holds(open_checkpoint(file), arrays(torch.load(file, weights_only=False)))


def zipped_again(file, folder):
    shutil.unpack_archive(file, folder / "unzipped", "zip")
    (folder / "unzipped" / "__MACOSX").mkdir()
    (folder / "unzipped" / "__MACOSX" / "._data.pkl").write_bytes(b"\0\5\x16\7")
    return shutil.make_archive(folder / "again", "zip", folder / "unzipped")


def test_an_archive_that_was_zipped_again(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("hyperinit.checkpoint.formats.deflated._STEP_BYTES", 1000)
    monkeypatch.setattr("hyperinit.checkpoint.formats.deflated._BOOKMARK_BYTES", 5000)
    tensors = {"weight": torch.randn(90, 70), "zeros": torch.zeros(9000), "none": torch.ones(0)}
    torch.save({**tensors, "array": np.eye(40)}, tmp_path / "model.pt", pickle_protocol=4)
    file = zipped_again(tmp_path / "model.pt", tmp_path)
    assert zipfile.ZipFile(file).getinfo("model/data/0").compress_type == zipfile.ZIP_DEFLATED
    assert_holds(open_checkpoint(file), {**arrays(tensors), "array": np.eye(40)})
    assert list(open_contents(file).files) == [file]
    assert check_all(open_contents(file)) == 2
    with zipfile.ZipFile(tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", b"]" * (2 << 20))
    assert_refused(tmp_path / "bomb.pt", "beyond the limit")


def test_every_checksum_can_be_checked(torch, saved_by_ranks, tmp_path):
    folder, expected = saved_by_ranks
    for name in ("verl", "together"):
        copy = shutil.copytree(folder / name, tmp_path / name)
        assert check_all(open_contents(copy)) > len(expected)
        for file in copy.iterdir():
            file.write_bytes(
                file.read_bytes().replace(expected["ten_rows"][4].tobytes(), bytes(12))
            )
        with pytest.raises(CheckpointError, match=r"_1[._].* checksum of its data/\d+ is wrong"):
            check_all(open_contents(copy))


def test_checksums_that_cost_little_are_checked_on_reading(torch, server):
    weights = {
        "small": torch.randn(5, 3).T,
        "medium": torch.randn(9000),
        "large": torch.randn(99_000),
    }
    file = server.folder / "model.pt"
    torch.save(weights, file)
    again = Path(zipped_again(file, server.folder))
    with zipfile.ZipFile(file) as archive:
        for number in range(3):
            crc = archive.getinfo(f"model/data/{number}").CRC.to_bytes(4, "little")
            for each in (file, again):
                each.write_bytes(each.read_bytes().replace(crc, b"1234"))
    for place, names in [
        (file, ["small"]),
        (f"{server.url}/model.pt", ["medium"]),
        (again, weights),
    ]:
        for name in names:
            with pytest.raises(CheckpointError, match=r"checksum of its data/\d is wrong"):
                np.asarray(open_checkpoint(place)[name], np.float64)


def read_values(path):
    return {".".join(keys): read for keys, read in plain_values(open_contents(path)).items()}


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_plain_values(torch, tmp_path, protocol):
    group = {"lr": 0.1, "betas": (0.9, 0.99), "params": [0, 1], "fused": None, "amsgrad": False}
    others = {"text": "é" * 5000, "big": -(1 << 100), "set": {1}, "raw": b"\xff", "empty": {}}
    state = {
        "optimizer": {"state": {0: {"step": torch.tensor(1.0)}}, "param_groups": [group]},
        "milestones": collections.Counter([30]),
        "best": np.float32(0.5),
        "size": torch.Size([2]),
        "args": argparse.Namespace(),
        **others,
    }
    torch.save(state, tmp_path / "state.pt", pickle_protocol=protocol)
    values = read_values(tmp_path / "state.pt")
    with pytest.raises(CheckpointError, match=r"argparse\.Namespace"):
        values.pop("args")()
    expected = {f"optimizer.param_groups.0.{name}": value for name, value in group.items()}
    expected |= {"milestones.30": 1, "best": 0.5, "size": (2,), **others}
    assert repr({name: read() for name, read in values.items()}) == repr(expected)


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_load_hooks_need(torch, tmp_path, protocol):
    weights = tied_model(torch).state_dict()
    weights["_extra_state"] = io.BytesIO(b"\xff scales")
    torch.save({"model": weights}, tmp_path / "model.pt", pickle_protocol=protocol)
    [(keys, read)] = module_versions(open_contents(tmp_path)).items()
    assert (keys, read()) == (("model",), weights._metadata)
    [(name, read)] = read_values(tmp_path).items()
    assert (name, read().getvalue()) == ("model._extra_state", b"\xff scales")


@pytest.mark.parametrize("place", ["together", "apart", "verl/optim_world_size_4_rank_1.pt"])
def test_plain_values_of_ranks(saved_by_ranks, place):
    values = read_values(saved_by_ranks[0] / place)
    assert {name.removeprefix("optimizer."): read() for name, read in values.items()} == {
        "lr": 0.1,
        "param_groups.0.betas": (0.9, 0.99),
        "param_groups.0.params": ["a", "b"],
    }


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_fuzz(torch, tmp_path):
    state = {"model": tied_model(torch), "array": np.eye(2), "args": Pair(torch.ones(1), {1.5})}
    torch.save(state, tmp_path / "first", pickle_protocol=1, _use_new_zipfile_serialization=False)
    torch.save(state, tmp_path / "model.pt")
    tar = save_as_tar(torch, tmp_path / "tar", np.arange(12, dtype=np.float32))
    fuzz(tmp_path / "first", zipped_again(tmp_path / "model.pt", tmp_path), tar)
    assert_same(open_checkpoint(tmp_path / "first")["array"], np.eye(2))
