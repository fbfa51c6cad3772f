"""The commands on files from the frameworks' own writers."""

import os
from pathlib import Path

import numpy as np
import pytest

import hyperinit


def tensors_in(report):
    return {entry.pop("name"): entry for entry in report.json["tensors"]}


@pytest.mark.backend("torch")
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_transformers_opens_a_converted_training_checkpoint(cli, shard_size):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, dtype="float32", **sizes)
    model = LlamaForCausalLM(config)
    config.save_pretrained("run")
    state = {"model": model.state_dict(), "optimizer": {"step": torch.ones(1)}, "epoch": 3}
    torch.save(state, "run/last.pt")

    options = ["--dtype", "bfloat16", "--max-shard-size", shard_size, "--json"]
    result = cli("convert", "run", "out", *options)
    assert result.json["left_out"] == ["optimizer.step"]
    assert "hyperinit: warning: Left out 1 tensor" in result.err
    opened, info = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(opened.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert cli("diff", "run", "out").status == 1
    assert cli("diff", "run", "out", "--rtol", 2**-8).status == 0


@pytest.mark.backend("torch")
def test_all_takes_the_optimizer_too(cli):
    import torch

    for name, step in (("a.pt", 1), ("b.pt", 2)):
        torch.save({"model": {"w": torch.eye(2)}, "optimizer": [torch.tensor(step)]}, name)
    assert cli("diff", "a.pt", "b.pt").status == 0
    assert cli("diff", "a.pt", "b.pt", "--all")[::2] == (1, "")
    assert cli("convert", "a.pt", "out", "--all")[::2] == (0, "")
    assert list(tensors_in(cli("inspect", "out", "--json"))) == ["model.w", "optimizer.0"]


@pytest.mark.backend("torch")
def test_views_are_written_as_they_look(cli):
    import torch
    from safetensors.torch import load_file

    base = torch.arange(24.0).reshape(4, 6)
    state = {"turned": base.T, "strided": base[1::2, ::3], "repeated": base[0].expand(3, 6)}
    torch.save(state, "a.pt")
    assert cli("convert", "a.pt", "b.safetensors").status == 0
    torch.testing.assert_close(load_file("b.safetensors"), state, rtol=0, atol=0)
    assert cli("diff", "a.pt", "b.safetensors").status == 0


@pytest.mark.backend("torch")
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_cannot_be_written_is_listed_and_refused_by_name(cli):
    import torch

    for name, tensor in {
        "qint8": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "complex128": torch.ones(2, dtype=torch.complex128),
    }.items():
        torch.save({"odd": tensor}, "a.pt")
        assert tensors_in(cli("inspect", "a.pt", "--json"))["odd"]["dtype"] == name
        status, _, err = cli("convert", "a.pt", "out")
        assert (status, os.listdir()) == (1, ["a.pt"])
        assert "'odd'" in err
        assert name in err


@pytest.mark.backend("torch")
def test_tensor_parallel_files(cli):
    import torch

    whole = {"wq.weight": torch.randn(4, 6), "mix": torch.randn(4, 6), "gain": torch.randn(6)}
    torch.save(whole, "whole.pt")
    os.mkdir("tp")
    Path("tp/params.json").write_text("{}")
    for rank in range(2):
        wq, mix = whole["wq.weight"].chunk(2, 0)[rank], whole["mix"].chunk(2, 1)[rank]
        torch.save({**whole, "wq.weight": wq, "mix": mix}, f"tp/consolidated.0{rank}.pth")

    found = tensors_in(cli("inspect", "tp", "--json"))
    assert [found["wq.weight"][key] for key in ("shape", "chunks", "split_dims")] == [
        [4, 6],
        2,
        [0],
    ]
    assert [found["mix"][key] for key in ("shape", "chunks", "split_dims")] == [None, 2, None]
    assert "Pass --split" in cli("inspect", "tp").out
    assert "'mix', 'gain'. Pass --split" in cli("convert", "tp", "out").err

    split = ["--split", "mix=1", "--split", "g*=none"]
    table = cli("inspect", "tp", *split).out
    assert "2 copies" in table
    assert "2 chunks along dim 1" in table
    assert cli("convert", "tp", "out", *split).status == 0
    assert cli("diff", "out", "whole.pt").status == cli("diff", "tp", "out", *split).status == 0


@pytest.mark.backend("paddle")
def test_paddle_s_layout_survives_conversion(cli):
    import paddle

    saved = paddle.nn.Linear(3, 3)
    paddle.save(saved.state_dict(), "a.pdparams")
    assert "keep paddle's layout" in cli("convert", "a.pdparams", "out").out
    loaded = paddle.nn.Linear(3, 3)
    hyperinit.load(loaded, "out")
    np.testing.assert_array_equal(loaded.weight.numpy(), saved.weight.numpy())
