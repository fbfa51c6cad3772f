"""PaddleNLP's models, against its own loader."""

import shutil
from pathlib import Path

import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from tests.libraries.other_frameworks import assert_same, loaded, saved_by_transformers
from tests.platforms.paddle.launch import run_paddle_ranks
from tests.ranks import results

pytestmark = pytest.mark.backend("paddle")

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A Llama as transformers saves it, and as PaddleNLP does in three ways."""
    root = saved_by_transformers(tmp_path_factory.mktemp("saved"), "llama")
    shutil.copytree(root / "llama", root / "converted")  # The library writes into the folder.
    for name, options in {"plain": {}, "fused": FUSED}.items():
        model = LlamaForCausalLM.from_pretrained(
            str(root / "converted"), convert_from_torch=True, **options
        )
        model.save_pretrained(str(root / name), safe_serialization=name == "plain")
    return root


def build(folder, **options):
    return lambda: LlamaForCausalLM(LlamaConfig.from_pretrained(str(folder), **options))


@pytest.mark.parametrize("source", ["llama", "plain", "fused"])
@pytest.mark.parametrize("options", [dict.fromkeys(FUSED, False), FUSED], ids=["apart", "fused"])
def test_any_files_into_any_model(folders, source, options):
    expected = LlamaForCausalLM.from_pretrained(str(folders / "plain"), **options)
    assert_same(loaded(build(folders / "plain", **options), folders / source, "paddle"), expected)


def test_bfloat16_in_its_safetensors(folders, tmp_path):
    expected = LlamaForCausalLM.from_pretrained(str(folders / "plain"), dtype="bfloat16")
    expected.save_pretrained(str(tmp_path), safe_serialization=True)
    assert_same(loaded(build(tmp_path), tmp_path, "paddle", dtype="bfloat16"), expected)


def test_inside_the_users_own_layer(folders):
    def policy():
        return paddle.nn.LayerDict({"actor": build(folders / "fused", **FUSED)()})

    expected = LlamaForCausalLM.from_pretrained(str(folders / "fused"), **FUSED)
    assert_same(loaded(policy, folders / "llama", "paddle")["actor"], expected)


def on_a_rank(folders, rank):
    options = {"tensor_parallel_degree": 2, "tensor_parallel_rank": rank, **FUSED}
    expected = LlamaForCausalLM.from_pretrained(str(folders / "fused"), **options)
    for source in ("llama", "plain", "fused"):
        model = loaded(build(folders / "fused", **options), folders / source, "paddle")
        assert_same(model, expected)
    return model.llama.layers[0].mlp.gate_up_fused_proj.weight.shape


def test_fused_gate_and_up_on_two_ranks(folders):
    outputs = run_paddle_ranks(Path(__file__).with_name("paddle_ranks.py"), 2, "paddlenlp", folders)
    assert results(outputs, "tensor parallel") == [[32, 48]] * 2
