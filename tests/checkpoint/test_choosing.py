"""Which of a folder's files is read, and what a file is called that is no checkpoint."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

from hyperinit import HyperinitWarning, open_checkpoint
from hyperinit.core.errors import CheckpointError
from tests.checkpoint.checks import assert_holds, assert_refused

RIGHT, WRONG = {"w": np.arange(3.0)}, {"w": np.zeros(3)}


def write(folder, name, arrays):
    """A format is told by content, so safetensors stands in for all. An index gets its shard."""
    if ".index." in name.lower():
        shard = name.replace(".safetensors.index", "").replace(".json", "-1-of-1.safetensors")
        (folder / name).write_text(json.dumps({"weight_map": dict.fromkeys(arrays, shard)}))
        name = shard
    (folder / name).write_bytes(save(arrays))


def filled(folder, right, *wrong):
    write(folder, right, RIGHT)
    for name in wrong:
        write(folder, name, WRONG)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        "unet.bin unet.fp16.safetensors unet.non_ema.safetensors",
        "unet.safetensors unet.fp16.safetensors unet.fp16.bin",
        "unet.safetensors unet.safetensors.index.fp16.json",
        "unet.safetensors.index.json unet.fp16.safetensors",
        "unet.fp16.safetensors",
        "unet.safetensors.index.fp16.json",
        "run_2024-01-01_10:30:00.pt",
        "model_best.pth.tar",
        "BEST.PTH",
        "best.pt optimizer.pt optimizer.safetensors random_states_0.pkl ._best.pt",
        "model.safetensors flex-ckpt.auto_generated.metadata",
        "optimizer.safetensors",
    ],
)
def test_the_only_weights(tmp_path, names):
    right, *others = names.split()
    (tmp_path / "arguments.pkl").write_bytes(pickle.dumps({"rate": 0.1}) if others else b"")
    assert_holds(open_checkpoint(filled(tmp_path, right, *others)), RIGHT)
    for name in others:
        assert_holds(open_checkpoint(tmp_path / name), WRONG)


@pytest.mark.parametrize(
    "other",
    ["run_2024-01-01_10:30:00.pt", "model_best.pth.tar", "BEST.PTH", "init.2.pt", "optimized.pt"],
)
def test_equal_claims(tmp_path, other):
    assert_refused(filled(tmp_path, "init.pt", other), "several checkpoints", "init.pt", other)


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors model_state.pdparams",
        "pytorch_model.bin pytorch_model.bin.index.json",
        "model.safetensors model.safetensors.index.json",
        "model.safetensors adapter_model.safetensors",
        "model.safetensors.index.json model-1-of-2.safetensors",
        "pytorch_model.bin best.safetensors",
        "a.safetensors b.pt",
        "unet.bin unet.pruned.safetensors",
        "init.pt model.pt-1000",
    ],
)
def test_a_weaker_claim_is_named(tmp_path, names):
    right, wrong = names.split()
    with pytest.warns(HyperinitWarning, match=f"Reading '{right}', and not '{wrong}'\\."):
        assert_holds(open_checkpoint(filled(tmp_path, right, wrong)), RIGHT)
    assert_holds(open_checkpoint(tmp_path / right), RIGHT)


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors pytorch_model.bin rust_model.ot",
        "model.safetensors.index.json pytorch_model-1-of-1.bin",
        "pytorch_model.bin rust_model.ot",
    ],
)
def test_the_hubs_twins_are_only_logged(tmp_path, caplog, names):
    right, *twins = names.split()
    with caplog.at_level("DEBUG", "hyperinit"):
        assert_holds(open_checkpoint(filled(tmp_path, right, *twins)), RIGHT)
    assert all(twin in caplog.text for twin in twins)
    write(tmp_path, "best.pt", WRONG)
    with pytest.warns(HyperinitWarning, match=r"and not 'best\.pt'\."):
        open_checkpoint(tmp_path)


def test_an_index_of_the_one_file_is_no_rival(tmp_path):
    index = {"weight_map": {"w": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_holds(open_checkpoint(filled(tmp_path, "model.safetensors")), RIGHT)


def test_the_files_of_ranks_beside_a_usual_name(tmp_path):
    filled(tmp_path, "model.safetensors", "consolidated.00.pth")
    with pytest.warns(HyperinitWarning, match="not .*llama files"):
        assert_holds(open_checkpoint(tmp_path), RIGHT)


def archived(kind):
    file, data = io.BytesIO(), save(RIGHT)
    if kind == "npz":
        np.savez(file, **RIGHT)
    elif kind == "npy":
        np.save(file, RIGHT["w"])
    elif kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("run/model.safetensors", data)
    else:
        with tarfile.open(fileobj=file, mode="w") as archive:
            (entry := tarfile.TarInfo("model.safetensors")).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


KINDS = {
    ".npz": archived("npz"),
    "one NumPy array": archived("npy"),
    "a zip archive": archived("zip"),
    "a tar archive": archived("tar"),
    "gzip": gzip.compress(save(RIGHT)),
    "bzip2": bz2.compress(save(RIGHT)),
    "xz": lzma.compress(save(RIGHT)),
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(88),
    "macOS": b"\0\5\x16\7\0\2\0\0Mac OS X        ",
    "none of the formats": b"just some words",
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_damaged_file_is_called_so(tmp_path_factory, kind):
    file = tmp_path_factory.mktemp("kinds") / "model.pt"
    file.write_bytes(KINDS[kind])
    with pytest.raises(CheckpointError, match=kind) as caught:
        open_checkpoint(file)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("tracker", ["latest", "latest_checkpointed_iteration.txt"])
@pytest.mark.parametrize("step", ["7", ""])
def test_a_tracker_that_names_an_absent_step(tmp_path, tracker, step):
    (tmp_path / "iter_0000005").mkdir()
    (tmp_path / tracker).write_text(f"{step}\n")
    assert_refused(tmp_path, f"{tracker!r} names {step!r} as the last step")


def test_a_folder_with_only_a_foreign_file(tmp_path):
    (tmp_path / "model.gguf").write_bytes(KINDS["GGUF"])
    assert_refused(tmp_path, "no checkpoint", "is a GGUF file")


@pytest.mark.backend("torch")
def test_a_file_of_torch_save_that_was_unzipped(tmp_path):
    import torch

    torch.save({"w": torch.ones(3)}, tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        archive.extractall(tmp_path)
    assert_refused(tmp_path / "model", "unzipped")
    assert_refused(tmp_path / "model" / "data.pkl", "unzipped")


def test_a_files_name_cannot_control_the_terminal(tmp_path):
    (tmp_path / "a\x1b[2J\n.pt").touch()
    assert_refused(tmp_path, "a\\x1b[2J\\n.pt is empty")


def test_nor_can_what_a_file_holds(tmp_path):
    header = json.dumps({"w": {"dtype": "\x1b[2J", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + b"0")
    with pytest.raises(CheckpointError, match=r"stored as \\x1b\[2J"):
        np.asarray(open_checkpoint(tmp_path / "a")["w"])
