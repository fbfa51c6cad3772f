"""torch.save, Llama's files and torch.distributed.checkpoint, as PyTorch writes them."""

import argparse
import json
import pickle
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from hyperinit import HyperinitWarning, load, open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats import torch_distributed
from hyperinit.checkpoint.io.mapping import Mapper
from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.checkpoint.stored.tensors import chunking_of, dtype_name, recipe_of, saver_of
from hyperinit.core.errors import CheckpointError, UsageError
from hyperinit.core.filling.preparing import prepare_all
from tests.checkpoint.checks import (
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
    assert_same,
)
from tests.checkpoint.formats.torch_arrays import arrays
from tests.checkpoint.fuzzing import fuzz

pytestmark = pytest.mark.backend("torch")
both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old"])


def assorted(torch):
    base = torch.randn(6, 8)
    tagged = torch.nn.Parameter(torch.randn(3))
    tagged.tag = "x"
    with_attribute = torch.randn(2)
    with_attribute.note = 1
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128"
    return {
        "base": base,
        "tied": base,
        "window": base[1:5:2, 3:],
        "transposed": base.T,
        "expanded": base[2].expand(4, 8),
        "overlapping": base.flatten().unfold(0, 5, 2),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "tagged": tagged,
        "with_attribute": with_attribute,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "naïve": torch.ones(1),
        **{name: (base * 3).abs().to(getattr(torch, name)) for name in dtypes.split()},
    }


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_views_and_dtypes(torch, tmp_path, zipped, protocol):
    tensors = assorted(torch)
    for name in ("float8_e4m3fn", "float8_e5m2", "uint16"):
        tensors[name] = torch.rand(3, 4).mul(9).to(getattr(torch, name))
    file = tmp_path / "misnamed.safetensors"
    torch.save(tensors, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    checkpoint = open_checkpoint(file)
    assert_holds(checkpoint, arrays(tensors))
    assert {saver_of(tensor) for tensor in checkpoint.values()} == {"torch"}


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@both_containers
def test_training_checkpoint_runs_no_code(torch, tmp_path, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "by_parameter": dict(optimizer.state),
        "args": argparse.Namespace(lr=0.1, tags={"a"}, notes="x" * 10_000, big=1 << 200),
        "rng": np.random.get_state(),
        "trap": Trap(tmp_path / "sprung"),
    }
    torch.save(state, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    checkpoint = open_checkpoint(tmp_path)
    moment = state["optimizer"]["state"][0]["exp_avg"].numpy()
    assert_same(checkpoint["optimizer.state.0.exp_avg"], moment)
    assert_holds(weights_of(checkpoint), arrays(model.state_dict()))
    assert not (tmp_path / "sprung").exists()
    torch.load(tmp_path / "last.ckpt", weights_only=False)
    assert (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_cannot_be_cast_is_refused_when_used(torch, tmp_path):
    plain = torch.randn(4, 4)
    odd = {
        "qint8": torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8),
        "float4_e2m1fn_x2": torch.zeros(4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "a sparse tensor": plain.to_sparse(),
        "a meta tensor": plain.to("meta"),
        "a conjugated or negated view": plain.to(torch.complex64).conj(),
    }
    torch.save({"plain": plain, **odd}, tmp_path / "odd.pt")
    checkpoint = open_checkpoint(tmp_path / "odd.pt")
    assert_same(checkpoint["plain"], plain.numpy())
    for kind in odd:
        assert (checkpoint[kind].shape, dtype_name(checkpoint[kind])) == ((4, 4), kind)
        with pytest.raises(CheckpointError, match=f"{kind} in .*odd.pt"):
            np.asarray(checkpoint[kind][1:])


@both_containers
def test_bad_files(torch, tmp_path, zipped):
    file = tmp_path / "model.pth"
    torch.save({"weight": torch.randn(40, 40)}, file, _use_new_zipfile_serialization=zipped)
    assert_notices_bad_file(file, file)
    good = file.read_bytes()
    file.write_bytes(good[:-8])
    assert_refused(file, f"has {len(good) - 8} bytes", f"need {len(good)}")
    # One more row than the storage has: it would be read from whatever follows.
    file.write_bytes(good.replace(b"K(K(", b"K)K(", 1))
    assert_refused(file, file, "checksum" if zipped else "outside its storage")
    torch.save(torch.zeros(1).expand(1 << 20, 1 << 20), file, _use_new_zipfile_serialization=zipped)
    assert_refused(file, file, "limit")


def test_archives_that_others_packed(torch, tmp_path):
    tensors = {"weight": torch.randn(5, 3)}
    torch.save(tensors, tmp_path / "good.pt")

    def repacked(compression=zipfile.ZIP_STORED, **changes):
        file = tmp_path / "repacked.pt"
        with zipfile.ZipFile(tmp_path / "good.pt") as old, zipfile.ZipFile(file, "w") as new:
            for name in sorted(old.namelist()):
                if (data := changes.get(Path(name).name, old.read(name))) is not None:
                    new.writestr(name, data, compression)
        return file

    assert_holds(open_checkpoint(repacked()), arrays(tensors))
    assert_refused(repacked(zipfile.ZIP_BZIP2), "another method than deflate")
    assert_refused(repacked(byteorder=b"big"), "big-endian")
    assert_refused(repacked(**{"0": None}), "storage of a tensor is missing")


def test_index_of_bin_files(torch, tmp_path):
    shards = {f"pytorch_model-0000{n}-of-00002.bin": {f"w{n}": torch.randn(2, n)} for n in (1, 2)}
    for file, tensors in shards.items():
        torch.save(tensors, tmp_path / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    expected = arrays({name: shards[file][name] for name, file in weight_map.items()})
    assert_holds(open_checkpoint(tmp_path), expected)

    from safetensors.torch import save_file

    save_file({"other": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(open_checkpoint(tmp_path)) == ["other"]
    assert_holds(open_checkpoint(tmp_path, format="torch"), expected)


def llama(torch, embedding_dim):
    """By name: a whole tensor, and the dimension that tensor parallelism splits."""
    shapes = {
        "tok_embeddings.weight": ((12, 8), embedding_dim),
        **{f"layers.0.attention.w{x}.weight": ((8, 8), int(x == "o")) for x in "qkvo"},
        "layers.0.feed_forward.w1.weight": ((16, 8), 0),
        "layers.0.feed_forward.w2.weight": ((8, 16), 1),
        "layers.0.feed_forward.w3.weight": ((16, 8), 0),
        "layers.0.attention_norm.weight": ((8,), None),
        "layers.0.ffn_norm.weight": ((8,), None),
        "norm.weight": ((8,), None),
        "output.weight": ((12, 8), 0),
        "rope.freqs": ((2,), None),
    }
    return {name: (torch.randn(shape).bfloat16(), dim) for name, (shape, dim) in shapes.items()}


def save_llama(torch, model, folder, count, name="consolidated.{:02}.pth", wrap=lambda part: part):
    for rank in range(count):
        part = {
            key: tensor if dim is None else tensor.chunk(count, dim)[rank].clone()
            for key, (tensor, dim) in model.items()
        }
        torch.save(wrap(part), folder / name.format(rank, count))
    (folder / "params.json").write_text('{"dim": 8}')
    return arrays({key: tensor for key, (tensor, _) in model.items()})


@pytest.mark.parametrize("embedding_dim", [1, 0], ids=["llama2", "llama3"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_llama(torch, tmp_path, count, embedding_dim):
    expected = save_llama(torch, llama(torch, embedding_dim), tmp_path, count)
    assert_holds(open_checkpoint(tmp_path), expected)
    assert len(open_contents(tmp_path).files) == count


@pytest.mark.parametrize("suffix", ["model", "model-diff"])
def test_llama2_accessory(torch, tmp_path, suffix):
    model = {f"llma.{name}": entry for name, entry in llama(torch, 1).items()}
    model["llma.adapter.weight"] = (torch.randn(3, 4), 1)
    name = f"consolidated.{{:02}}-of-{{:02}}.{suffix}.pth"
    expected = save_llama(torch, model, tmp_path, 2, name, lambda part: {"model": part})
    torch.save({"step": torch.tensor(1)}, tmp_path / "consolidated.00-of-02.optimizer.pth")
    with pytest.raises(UsageError, match=r"adapter\.weight.*split="):
        open_checkpoint(tmp_path)
    assert_holds(weights_of(open_checkpoint(tmp_path, split={"adapter.*": -1})), expected)
    with pytest.warns(HyperinitWarning, match="typo"):
        open_checkpoint(tmp_path, split={"*.adapter.weight": 1, "typo": 0})
    contents = open_contents(tmp_path)
    assert contents.is_difference == (suffix == "model-diff")
    parts = weights_of(contents)["llma.adapter.weight"]
    assert parts.shapes() == {(3, 2): None, (6, 2): 0, (3, 4): 1}
    (tmp_path / name.format(1, 2)).unlink()
    assert_refused(tmp_path, f"{name.format(1, 2)} is missing")


def test_llama_norms_that_differ(torch, tmp_path):
    expected = save_llama(torch, llama(torch, 0), tmp_path, 2)
    second = torch.load(tmp_path / "consolidated.01.pth")
    second["norm.weight"] += 0.01
    torch.save(second, tmp_path / "consolidated.01.pth")
    with pytest.warns(HyperinitWarning, match=r"copies of 'norm\.weight'\. .*consolidated\.00"):
        assert_holds(open_checkpoint(tmp_path), expected)


def test_llama_shards_missing_or_repeated(torch, tmp_path):
    save_llama(torch, llama(torch, 0), tmp_path, 4)
    files = sorted(tmp_path.glob("*.pth"))
    assert_notices_bad_file(tmp_path, files[1])
    files[3].unlink()
    assert_refused(tmp_path, "consolidated.03.pth is missing")
    shutil.copy(files[0], files[3])
    assert_refused(tmp_path, files[3], "copy of", files[0])
    torch.save({"other": torch.ones(1)}, files[3])
    assert_refused(tmp_path, files[3], "not parts of one checkpoint")
    files[1].unlink()
    assert_refused(tmp_path, "consolidated.01.pth is missing")


@pytest.mark.parametrize("text", ["", '{"dim": 8,}', "8"])
def test_llama_beside_broken_params(torch, tmp_path, text):
    expected = save_llama(torch, llama(torch, 0), tmp_path, 2)
    (tmp_path / "params.json").write_text(text)
    with pytest.warns(HyperinitWarning, match=r"params\.json is not a JSON object"):
        assert_holds(open_checkpoint(tmp_path), expected)


@pytest.mark.parametrize("place", ["together", "together/.metadata", "apart"])
def test_distributed(saved_by_ranks, place):
    folder, expected = saved_by_ranks
    checkpoint = open_checkpoint(folder / place)
    assert_holds(weights_of(checkpoint), expected)
    assert_same(checkpoint["optimizer.state.0.exp_avg"], expected["grid"])
    assert_same(pickle.loads(pickle.dumps(checkpoint))["model.grid"], expected["grid"])
    assert chunking_of(checkpoint["model.grid"]) == (4, (0, 1))
    assert chunking_of(checkpoint["model.six_rows"]) == (3, (0,))


def test_over_http(torch, saved_by_ranks, server):
    shutil.copytree(saved_by_ranks[0] / "together", server.folder / "dcp")
    expected = save_llama(torch, llama(torch, 1), server.folder, 2)
    assert_same(open_checkpoint(server.url)["output.weight"], expected["output.weight"])
    server.lists_folders = False
    assert_same(open_checkpoint(f"{server.url}/dcp")["model.grid"], saved_by_ranks[1]["grid"])


def test_chunks_in_safetensors_are_named(saved_by_ranks):
    assert_refused(saved_by_ranks[0] / "st", "SerializationFormat.SAFETENSORS")


def test_metadata_of_two_saves_or_of_too_few_ranks(saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "apart", tmp_path / "copy")
    shutil.copy(saved_by_ranks[0] / "together" / ".metadata", folder)
    assert_refused(folder, "two saves")
    for name in (".metadata", "__3.metadata"):
        (folder / name).unlink()
    assert_refused(folder, "__3.metadata is missing")


def test_a_rank_checks_only_its_own_chunks(saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "together", tmp_path / "copy")
    file = folder / "__3_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"_rebuild_tensor", b"_rebuild_tensoR"))
    rows = open_checkpoint(folder)["model.ten_rows"]
    prepare_all([recipe_of(rows[:9].T)])
    assert_same(rows[:9], saved_by_ranks[1]["ten_rows"][:9])
    with pytest.raises(CheckpointError, match=r"__3_0.distcp is damaged: the checksum"):
        prepare_all([recipe_of(rows[9:].T)])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_chunk_can_be_mapped(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    weight = torch.randn(6, 3)
    dcp.save({"weight": weight}, checkpoint_id=tmp_path, no_dist=True)
    rows = Mapper().map(recipe_of(open_checkpoint(tmp_path)["weight"][4:6]), np.dtype("float32"))
    assert_same(rows, weight[4:6].numpy())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_chunk_s_header_takes_two_reads(torch, tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    weights = {"small": torch.randn(6, 3), "large": torch.randn(300, 300)}
    dcp.save(weights, checkpoint_id=tmp_path, no_dist=True)
    stored, reads, read_into = open_checkpoint(tmp_path), [], LocalPath._read_into
    monkeypatch.setattr(LocalPath, "_local", None)
    monkeypatch.setattr(LocalPath, "_read_into", lambda *each: reads.append(read_into(*each)))
    prepare_all(map(recipe_of, stored.values()))
    assert len(reads) == 3
    assert_holds(stored, {name: each.numpy() for name, each in weights.items()})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_server_is_asked_for_several_chunks_headers_at_once(torch, tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    saved, both = torch.nn.Linear(3, 2), threading.Barrier(2)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    read = torch_distributed._read_chunk

    def together(*arguments):
        both.wait(20)
        return read(*arguments)

    monkeypatch.setattr(torch_distributed, "_read_chunk", together)
    monkeypatch.setattr(LocalPath, "_local", None)
    load(model := torch.nn.Linear(3, 2), tmp_path)
    assert torch.equal(model.weight, saved.weight)


def test_bad_distributed_checkpoints(torch, saved_by_ranks, tmp_path):
    folder = shutil.copytree(saved_by_ranks[0] / "together", tmp_path / "copy")
    file = folder / ".metadata"
    good = file.read_bytes()
    assert_notices_bad_file(folder, file)
    for data_file in folder.glob("*.distcp"):
        assert_notices_bad_file(folder, data_file)

    def refused_after(change, *words):
        metadata = pickle.loads(good)
        places = [p for i, p in metadata.storage_data.items() if i.fqn == "model.ten_rows"]
        change(metadata.state_dict_metadata["model.ten_rows"].chunks, places)
        file.write_bytes(pickle.dumps(metadata))
        assert_refused(folder, *words)

    refused_after(lambda chunks, _: chunks.pop(), file, "model.ten_rows", "missing")
    refused_after(lambda chunks, _: chunks.append(chunks[0]), file, "repeated")
    refused_after(lambda chunks, _: setattr(chunks[0], "sizes", torch.Size([4, 3])), "overlap")
    refused_after(lambda _, places: vars(places[0]).update(vars(places[1])), file, "overlap")
    refused_after(lambda _, places: setattr(places[0], "relative_path", "../x"), "inside")
    file.write_bytes(good)
    (folder / "__2_0.distcp").unlink()
    assert_refused(folder, "__2_0.distcp does not exist")
    file.unlink()
    assert_refused(folder, "no checkpoint", ".metadata file is missing")


def test_fuzz(torch, saved_by_ranks, tmp_path):
    tensors = {"model": dict(list(assorted(torch).items())[:11])}
    torch.save(tensors, tmp_path / "old", _use_new_zipfile_serialization=False)
    # Without checksums, mutations reach the pickle.
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "zip", pickle_protocol=4)
    finally:
        torch.serialization.set_crc32_options(True)
    (tmp_path / "llama").mkdir()
    save_llama(torch, llama(torch, 1), tmp_path / "llama", 2)
    shutil.copytree(saved_by_ranks[0] / "together", tmp_path / "dcp")
    fuzz(*(tmp_path / name for name in ("old", "zip", "llama", "dcp", "dcp/.metadata")))
