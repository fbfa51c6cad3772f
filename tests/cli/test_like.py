"""``convert --like`` writes the very bytes of ``save_pretrained``."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.ranks import run_ranks


def files_in(folder):
    return {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A mixture of experts, trained on two ranks. Its base was saved in another dtype."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    folder = tmp_path_factory.mktemp("run")
    config = Qwen3MoeConfig(
        vocab_size=257,
        hidden_size=16,
        moe_intermediate_size=8,
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        num_experts=11,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
    )
    Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder / "base")
    run_ranks(Path(__file__).with_name("moe_ranks.py"), 2, folder, "50GB", "10KB")
    return folder


@pytest.mark.backend("torch")
@pytest.mark.parametrize("source", ["actor", "dcp", "saved-10KB"])
@pytest.mark.parametrize("options", [[], ["--max-shard-size", "10KB"]], ids=["whole", "sharded"])
def test_a_trained_mixture_of_experts(cli, run, source, options):
    assert cli("convert", run / source, "out", "--like", run / "base", *options)[::2] == (0, "")
    expected = files_in(run / ("saved-10KB" if options else "saved-50GB"))
    assert len(expected) > (6 if options else 2)
    assert files_in("out") == expected


@pytest.mark.backend("torch")
def test_with_a_cast_and_the_models_tokenizer(cli, run):
    import torch
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(run / "saved-50GB").to(torch.float16).save_pretrained("b")
    shutil.copytree(run / "base", "base")
    for folder in ("base", "b"):
        Path(folder, "tokenizer.json").write_text("{}")
    assert cli("convert", run / "dcp", "out", "--like", "base", "--dtype", "float16").status == 0
    assert files_in("out") == files_in("b")


@pytest.mark.backend("torch")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_spares_the_routers_as_from_pretrained_does(cli, dtype):
    from safetensors.torch import load_file
    from transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = Ernie4_5_MoeConfig(
        **sizes, **heads, vocab_size=16, num_hidden_layers=2, moe_num_experts=6
    )
    Ernie4_5_MoeForCausalLM(config).save_pretrained("wide")
    Ernie4_5_MoeForCausalLM.from_pretrained("wide", dtype=dtype).save_pretrained("narrow")
    assert cli("convert", "wide", "out", "--like", "wide", "--dtype", dtype).status == 0
    assert files_in("out") == files_in("narrow")
    assert {each.itemsize for each in load_file("out/model.safetensors").values()} == {2, 4}


@pytest.mark.backend("torch")
def test_refusals(cli, run, save):
    save("other", {"fc.weight": np.eye(2)})
    assert "does not fit" in cli("convert", "other", "out", "--like", run / "base").err
    assert "config.json" in cli("convert", "other", "out", "--like", run / "dcp").err
    onto_the_model = cli("convert", run / "dcp", run / "base", "--like", run / "base", "--force")
    assert "would disturb" in onto_the_model.err
    assert os.listdir() == ["other"]
    save("fp8", {"fc.weight": np.eye(2, dtype=ml_dtypes.float8_e4m3fn), "fc.weight_scale": 2.0})
    assert "needs --dequantize" in cli("convert", "fp8", "out", "--like", run / "base").err


def test_what_it_needs(cli, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "hyperinit.libraries.transformers.saving", None)
    save("a", {"w": np.eye(2)})
    save("b", {"w": np.eye(2)}, format="paddle")
    assert "pip install torch transformers" in cli("convert", "a", "out", "--like", ".").err
    assert "takes the folder" in cli("convert", "a", "out", "--like", "Qwen3").err
    assert "write hf://Qwen/Qwen3." in cli("convert", "a", "out", "--like", "Qwen/Qwen3").err
    assert "paddle's layout" in cli("convert", "b", "out", "--like", ".").err
