"""mindone's models, against its own loaders."""

import sys

import mindspore
import pytest

from tests.libraries.other_frameworks import assert_same, loaded, saved_by_transformers

pytestmark = pytest.mark.backend("mindspore")


@pytest.fixture(scope="module")
def library():
    """It would import timm, which needs a torchvision that the CPU build of PyTorch lacks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "timm", None)
        import mindone.transformers

    return mindone.transformers


def test_transformers_files_and_mindspores_own(library, tmp_path):
    """Its Llama and vision-language models need a kernel that MindSpore lacks on the CPU."""
    kind, folder = library.T5ForConditionalGeneration, saved_by_transformers(tmp_path, "t5") / "t5"
    expected = kind.from_pretrained(folder)
    mindspore.save_checkpoint(expected, str(tmp_path / "own.ckpt"))
    for source in (folder, tmp_path / "own.ckpt"):
        assert_same(loaded(lambda: kind(expected.config), source, "mindspore"), expected)


def test_the_old_names_of_diffusers_attention_blocks(library, tmp_path):
    from mindone.diffusers import AutoencoderKL
    from safetensors.numpy import load_file, save_file

    def build():
        return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)

    build().save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    old = {key.replace("to_q", "query"): each + 1 for key, each in load_file(file).items()}
    assert any("query" in key for key in old)
    save_file(old, file, {"format": "pt"})
    assert_same(loaded(build, tmp_path, "mindspore"), AutoencoderKL.from_pretrained(tmp_path))
