"""What `convert` writes. The safetensors library is the judge."""

import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hyperinit.checkpoint.formats.safetensors import DTYPES

INDEX = "model.safetensors.index.json"


def stored(*paths):
    """By name: the dtype's code, the shape and the bytes."""
    from safetensors import deserialize

    return {
        name: (entry["dtype"], entry["shape"], bytes(entry["data"]))
        for path in paths
        for name, entry in deserialize(Path(path).read_bytes())
    }


def header(path):
    content = Path(path).read_bytes()
    size = int.from_bytes(content[:8], "little")
    return 8 + size, json.loads(content[8 : 8 + size])


def test_every_dtype_and_shape_keeps_its_bits_and_is_aligned(cli, save):
    noise = np.random.default_rng(0).integers(0, 256, 120, "uint8")
    tensors = {name: noise.view(name)[:15].reshape(3, 5) for name in DTYPES.values()}
    tensors |= {"bool": noise > 9, "scalar": np.float32(3), "empty": np.zeros((0, 4)), "": [1]}
    source = save("a", tensors)
    assert cli("convert", source, "out").status == 0
    assert stored("out/model.safetensors") == stored(source)
    assert list(header("out/model.safetensors")[1])[1:] == list(header(source)[1])
    start, entries = header("out/model.safetensors")
    for name, array in tensors.items():
        assert (start + entries[name]["data_offsets"][0]) % np.asarray(array).itemsize == 0


def test_shards_and_their_index(cli, save, tmp_path):
    sizes = {"t.1": 400, "t.2": 600, "t.3": 1, "t.10": 3000, "t.11": 1000}
    source = save("a", {name: np.full(size, size % 251, "uint8") for name, size in sizes.items()})
    report = cli("convert", source, "deep/out", "--max-shard-size", "1kB", "--json").json
    files = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
    assert report == {
        "path": str(tmp_path / "deep/out"),
        "saved_by": None,
        "tensors": 5,
        "bytes": 5001,
        "files": [*files, INDEX],
        "left_out": [],
    }
    assert json.loads(Path("deep/out", INDEX).read_text()) == {
        "metadata": {"total_size": 5001},
        "weight_map": dict(zip(sizes, [files[0], *files], strict=True)),
    }
    assert stored(*Path("deep/out").glob("*.safetensors")) == stored(source)
    assert sorted(os.listdir()) == ["a", "deep"]
    assert cli("diff", source, "deep/out").status == 0


@pytest.mark.parametrize(("size", "count"), [("2KiB", 1), ("2KB", 2), ("2048", 1), ("1.5k", 2)])
def test_sizes_are_decimal_unless_binary(cli, save, size, count):
    save("a", {"x": np.zeros(128), "y": np.zeros(128)})
    cli("convert", "a", "out", "--max-shard-size", size)
    assert len(list(Path("out").glob("*.safetensors"))) == count


def test_one_file(cli, save):
    source = save("a", {"w": np.eye(3)})
    assert "name a folder" in cli("convert", "a", "b.safetensors", "--max-shard-size", "1GB").err
    assert cli("convert", "a", "b.safetensors").status == 0
    assert sorted(os.listdir()) == ["a", "b.safetensors"]
    assert stored("b.safetensors") == stored(source)
    assert cli("convert", "a", "OUT.SAFETENSORS").status == 0
    assert stored("OUT.SAFETENSORS") == stored(source)


@pytest.mark.parametrize(
    ("metadata", "saver"),
    [({"format": "pt"}, "torch"), ({"hyperinit.saved_by": "paddle"}, "paddle"), ({}, None)],
)
def test_the_saving_framework_survives_any_number_of_conversions(cli, save, metadata, saver):
    save("a", {"w": np.eye(3)}, **metadata)
    cli("convert", "a", "b")
    assert cli("convert", "b", "c", "--json").json["saved_by"] == saver
    recorded = header("c/model.safetensors")[1]["__metadata__"]
    assert recorded == {"format": "pt", "hyperinit.saved_by": saver or "unknown"}


def test_other_metadata_is_kept_where_the_files_agree(cli, save):
    for n in (1, 2):
        notes = {"format": "mlx", "packing": "int4", "part": str(n)}
        save(f"a/m-0000{n}-of-00002.safetensors", {f"w{n}": np.eye(2)}, **notes)
    assert "differ in the metadata 'part'" in cli("convert", "a", "b").err
    recorded = header("b/model.safetensors")[1]["__metadata__"]
    assert recorded == {"format": "mlx", "packing": "int4", "hyperinit.saved_by": "unknown"}


def test_only_floats_are_cast(cli, save):
    weight = np.random.default_rng(0).normal(size=(5, 7)).astype("float32")
    others = {"ids": [2**60 + 1], "mask": [True], "phase": np.complex64([1j])}
    save("a", {"norm.scale": weight, **others})
    expected = save("b", {"norm.scale": weight.astype(ml_dtypes.bfloat16), **others})
    assert cli("convert", "a", "out", "--dtype", "bf16")[::2] == (0, "")
    assert stored("out/model.safetensors") == stored(expected)


@pytest.mark.parametrize(
    ("weight", "dtype", "scale"),
    [
        ("weight", "float8_e4m3fn", "weight_scale_inv"),
        ("qweight", "int32", "scales"),
        ("weight", "uint8", "weight.absmax"),
        ("weight", "int8", "SCB"),
    ],
)
def test_quantised_weights_and_their_scales_stay_as_they_are(cli, save, weight, dtype, scale):
    layer = {f"fc.{weight}": np.ones((2, 2), dtype), f"fc.{scale}": np.float32([1e-9])}
    save("a", {**layer, "norm.weight": np.ones(2, "float32")})
    expected = save("b", {**layer, "norm.weight": np.ones(2, "float16")})
    [line] = cli("convert", "a", "out", "--dtype", "float16").err.splitlines()
    assert line.startswith("hyperinit: warning: Not cast to float16")
    assert f"'fc.{scale}'" in line
    assert stored("out/model.safetensors") == stored(expected)


@pytest.mark.parametrize(
    ("saved", "value", "asked"),
    [("float32", 7e4, "float16"), ("bfloat16", 7e4, "float16"), ("float32", 3.4e38, "bfloat16")],
)
def test_overflow_is_reported(cli, save, saved, value, asked):
    save("a", {"large": np.array([1, -value], saved), "mask": np.array([-np.inf, np.nan], saved)})
    assert "Values of 'large' are too large" in cli("convert", "a", "out", "--dtype", asked).err


def test_config_and_tokenizer_come_along(cli, save):
    folder = save("a/model.safetensors", {"w": np.eye(2)}).parent
    quantization = {"dtype": "int4"}
    config = {"torch_dtype": "float32", "text": {"model_type": "t", "dtype": "float32"}}
    (folder / "config.json").write_text(json.dumps({**config, "quantization": quantization}))
    (folder.parent / "blob").write_bytes(b"\xff pieces")
    (folder / "tokenizer.model").symlink_to("../blob")  # as in the Hugging Face cache
    for name in ("generation_config.json", "optimizer.pt", "notes.txt"):
        (folder / name).write_text("{}")
    assert "Copied config.json" in cli("convert", "a", "out", "--dtype", "float16").out
    copied = ["config.json", "generation_config.json", "tokenizer.model"]
    assert set(os.listdir("out")) == {*copied, INDEX, "model.safetensors"}
    assert not Path("out/tokenizer.model").is_symlink()
    assert Path("out/tokenizer.model").read_bytes() == b"\xff pieces"
    assert json.loads(Path("out/config.json").read_text()) == {
        "torch_dtype": "float16",
        "text": {"model_type": "t", "dtype": "float16"},
        "quantization": quantization,
    }


def test_a_plain_array_beside_paddles_tensors_keeps_the_record(cli, tmp_path):
    class PaddleTensor:
        def __reduce__(self):
            return tuple, (("linear_0.w_0", np.eye(2, dtype="float32")),)

    (tmp_path / "mixed").write_bytes(pickle.dumps({"w": PaddleTensor(), "n": np.ones(2)}))
    assert cli("convert", "mixed", "out", "--json").json["saved_by"] == "paddle"


def test_a_checksum_of_the_source_is_not_kept(cli, save):
    save("a", {"w": np.eye(2)}, format="ms", crc_num="12345")
    assert cli("convert", "a", "out", "--dtype", "float16").status == 0
    assert "crc_num" not in header("out/model.safetensors")[1]["__metadata__"]


def test_a_config_that_cannot_be_updated_draws_a_warning(cli, save):
    save("a/model.safetensors", {"w": np.eye(2)})
    Path("a/config.json").write_text('{"dtype": "float64",}')
    assert "config.json is not JSON" in cli("convert", "a", "b", "--dtype", "float16").err
    os.remove("a/config.json")
    os.symlink("gone", "a/config.json")
    assert "gone: 'config.json'" in cli("convert", "a", "c", "--dtype", "float16").err


@pytest.mark.parametrize(("config", "has_code"), [("{}", False), ('{"auto_map": {}}', True)])
def test_other_tokenizers_and_the_models_own_code_come_along(cli, save, config, has_code):
    save("a/model.safetensors", {"w": np.eye(2)})
    Path("a/config.json").write_text(config)
    for name in ("spm.model", "tekken.json", "net.py", "layers.py"):
        Path("a", name).write_text("x")
    code = {"net.py", "layers.py"} if has_code else set()
    files = cli("convert", "a", "out", "--json").json["files"]
    assert set(files[2:]) == {"config.json", "spm.model", "tekken.json", *code}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("adapter_model.bin", ["adapter_model.safetensors"]),
        (
            "diffusion_pytorch_model.bin",
            [f"diffusion_pytorch_{n}" for n in ("model.safetensors", INDEX)],
        ),
    ],
)
def test_weights_get_the_name_that_their_library_looks_for(cli, save, source, expected):
    save(f"a/{source}", {"w": np.eye(2)})
    save("out/model.safetensors", {"w": np.zeros(2)})  # as earlier releases named them
    assert cli("convert", "a", "out", "--force").status == 0
    assert sorted(os.listdir("out")) == expected
    assert cli("diff", "a", "out")[::2] == (0, "")


def test_an_optimizer_beside_weights_at_the_top_level(cli, tmp_path):
    state = {"fc.weight": np.eye(2), "optimizer": {"state": [np.ones(2)]}}
    (tmp_path / "a").write_bytes(pickle.dumps(state))
    result = cli("convert", "a", "out", "--json")
    assert result.json["left_out"] == ["optimizer.state.0"]
    assert "Left out 1 tensor" in result.err
    assert list(stored("out/model.safetensors")) == ["fc.weight"]
    assert cli("convert", "a", "all", "--all", "--json").json["tensors"] == 2


@pytest.mark.parametrize("asked", [None, "float16"])
def test_dequantize(cli, save, asked):
    random = np.random.default_rng(0)
    weight = random.normal(0, 50, (6, 8)).astype(ml_dtypes.float8_e4m3fn)
    scale = random.random((2, 2), "float32")
    others = {"embed": np.ones((4, 4), ml_dtypes.bfloat16), "bias": np.float32([0.1])}
    save("a/model.safetensors", {"fc.weight": weight, "fc.weight_scale_inv": scale, **others})
    scheme = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    Path("a/config.json").write_text(
        json.dumps({"dtype": "bfloat16", "quantization_config": scheme})
    )
    Path("a/hf_quant_config.json").write_text("{}")

    options = ["--dtype", asked] if asked else []
    assert cli("convert", "a", "out", "--dequantize", *options)[::2] == (0, "")
    product = weight.astype("float32") * np.kron(scale, np.ones((4, 4), "float32"))[:6]
    expected = {name: array.astype(asked or array.dtype) for name, array in others.items()}
    expected["fc.weight"] = product.astype(asked or ml_dtypes.bfloat16)
    assert stored("out/model.safetensors") == stored(save("b", expected))
    assert json.loads(Path("out/config.json").read_text()) == {"dtype": asked or "bfloat16"}
    assert not os.path.exists("out/hf_quant_config.json")
    assert "changes nothing" in cli("convert", "out", "again", "--dequantize").err


def test_what_cannot_be_dequantised_is_refused(cli, save):
    save("a", {"fc.qweight": np.ones((2, 2), "int32"), "fc.scales": np.ones(2, "float16")})
    status, _, err = cli("convert", "a", "out", "--dequantize")
    assert (status, os.listdir()) == (1, ["a"])
    assert "'fc.qweight' is quantised" in err


def test_one_shard_does_not_pass_for_the_model(cli, save):
    for number in (1, 2):
        last = save(f"source/model-0000{number}-of-00002.safetensors", {f"w{number}": np.eye(2)})
    assert "one shard of 2" in cli("convert", last, "part").err
    whole = cli("convert", "source", "whole.pt")
    assert (whole.err, "2 tensors (64 B) to the folder" in whole.out) == ("", True)
