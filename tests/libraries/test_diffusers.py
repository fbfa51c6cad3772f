"""diffusers' models, against its own loader."""

import pytest
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

import hyperinit
from tests.libraries.small_models import assert_same, deferred
from zoo.pretrained.compare import moved

pytestmark = pytest.mark.backend("torch")


def autoencoder():
    return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)


def test_the_old_names_of_attention_blocks(tmp_path):
    """Stable Diffusion's autoencoders have them."""
    moved(autoencoder()).save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    tensors = load_file(file)
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    assert any("proj_attn" in key for key in tensors)
    save_file(tensors, file, {"format": "pt"})
    hyperinit.load(model := deferred(autoencoder), tmp_path)
    assert_same(model, AutoencoderKL.from_pretrained(tmp_path))


def test_what_the_library_keeps_in_float32(monkeypatch):
    monkeypatch.setattr(AutoencoderKL, "_keep_in_fp32_modules", ["quant_conv"])
    with pytest.warns(hyperinit.HyperinitWarning, match="quant_conv"):
        hyperinit.materialize(deferred(autoencoder), dtype="bfloat16", seed=0)
