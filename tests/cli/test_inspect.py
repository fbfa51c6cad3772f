from pathlib import Path

import numpy as np
import pytest


def test_the_json_schema(cli, save):
    path = save("m/model.safetensors", {"w": np.zeros((3, 4), "float16"), "n": 7}, format="pt")
    whole = {"chunks": 1, "split_dims": []}
    assert cli("inspect", "m", "--json").json == {
        "path": str(path),
        "format": "safetensors",
        "saved_by": "torch",
        "files": [{"path": str(path), "bytes": path.stat().st_size}],
        "tensors": [
            {"name": "n", "shape": [], "dtype": "int64", "bytes": 8, **whole},
            {"name": "w", "shape": [3, 4], "dtype": "float16", "bytes": 24, **whole},
        ],
    }


def test_the_table_lists_layers_in_order(cli, save):
    path = save("a", {f"layers.{n}.w": np.zeros((16, 32), "float32") for n in (10, 2)})
    assert cli("inspect", path).out.splitlines() == [
        "tensor       shape     dtype     size",
        "-----------  --------  -------  -----",
        "layers.2.w   [16, 32]  float32  2 KiB",
        "layers.10.w  [16, 32]  float32  2 KiB",
        "",
        f"Path:    {path}",
        "Format:  safetensors",
        f"Files:   1 ({path.stat().st_size / 1024:.2f} KiB)",
        "Tensors: 2 (1,024 elements, 4 KiB of float32)",
    ]


def test_layers_are_folded_at_a_terminal(cli, save, monkeypatch):
    tensors = {f"layers.{n}.w": np.zeros((16, 32), "float32") for n in range(12)}
    save("a", {**tensors, "layers.4.w": np.zeros(2, "float32"), "head": np.zeros(2, "float32")})
    piped = cli("inspect", "a", "--json").out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli("inspect", "a").out.splitlines()[:6] == [
        "tensor               shape     dtype    size of each",
        "-------------------  --------  -------  ------------",
        "head                 [2]       float32           8 B",
        "layers.{0-3,5-11}.w  [16, 32]  float32         2 KiB",
        "layers.4.w           [2]       float32           8 B",
        "",
    ]
    assert cli("inspect", "a", "--json").out == piped


def test_it_reads_only_the_header(cli, save_sparse, monkeypatch):
    from hyperinit.checkpoint.io.paths import LocalPath

    sizes, read_into = [], LocalPath._read_into

    def counting(self, offset, buffer):
        sizes.append(len(buffer))
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalPath, "_read_into", counting)
    assert "64 MiB of float32" in cli("inspect", save_sparse("a", 64 << 20)).out
    assert 0 < sum(sizes) < 1 << 16


def test_a_checkpoint_without_tensors(cli, save):
    assert "Tensors: 0 (0 elements)" in cli("inspect", save("a", {}, format="pt")).out


@pytest.mark.backend("torch")
def test_verify_finds_a_flipped_bit(cli):
    import torch

    torch.save({"a": torch.zeros(4), "b": torch.full([4096], 7, dtype=torch.uint8)}, "a.pt")
    assert cli("inspect", "a.pt", "--verify", "--json").json["checksums"] == 2
    assert "Checked: 2 checksums" in cli("inspect", "a.pt", "--verify").out
    Path("a.pt").write_bytes(Path("a.pt").read_bytes().replace(b"\7" * 9, b"\7" * 8 + b"\6", 1))
    assert cli("inspect", "a.pt").status == 0
    status, out, err = cli("inspect", "a.pt", "--verify")
    assert (status, out) == (1, "")
    assert "a.pt is damaged: the checksum" in err


def test_verify_says_when_there_is_nothing_to_check(cli, save):
    status, _, err = cli("inspect", save("a", {"w": np.eye(2)}), "--verify")
    assert status == 0
    assert "Nothing was verified" in err
