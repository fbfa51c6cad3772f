"""paddleformers' models, against its own loader."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddleformers.transformers.gemma3_text.modeling import Gemma3ForCausalLM
from paddleformers.transformers.llama.modeling import LlamaForCausalLM
from paddleformers.transformers.phi3.modeling import Phi3ForCausalLM

from tests.libraries.other_frameworks import assert_same, loaded, saved_by_transformers
from tests.platforms.paddle.launch import run_paddle_ranks
from tests.ranks import results

pytestmark = pytest.mark.backend("paddle")

# Nothing fused, fused in the files too, and fused on loading. Its mixtures of experts need CUDA.
KINDS = {"llama": LlamaForCausalLM, "phi3": Phi3ForCausalLM, "gemma3": Gemma3ForCausalLM}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return saved_by_transformers(tmp_path_factory.mktemp("saved"), *KINDS)


def build(kind, folder, **options):
    return lambda: kind(kind.config_class.from_pretrained(str(folder), **options))


@pytest.mark.parametrize("name", KINDS)
def test_transformers_files_its_own_and_a_plain_state(folders, name, tmp_path):
    kind, folder = KINDS[name], folders / name
    expected = kind.from_pretrained(str(shutil.copytree(folder, tmp_path / "copy")))
    expected.save_pretrained(str(tmp_path / "own"))
    paddle.save(expected.state_dict(), str(tmp_path / "state.pdparams"))
    for source in (folder, tmp_path / "own", tmp_path / "state.pdparams"):
        assert_same(loaded(build(kind, folder), source, "paddle", unexpected="ignore"), expected)


def on_a_rank(folders, rank):
    options = {"tensor_model_parallel_size": 2, "tensor_parallel_rank": rank}
    folder = folders / "phi3"
    model = loaded(build(Phi3ForCausalLM, folder, **options), folder, "paddle")
    with mock.patch.object(paddle.Tensor, "cuda", lambda tensor: tensor):  # before it broadcasts
        assert_same(model, Phi3ForCausalLM.from_pretrained(str(folders / "copy"), **options))
    return model.model.layers[0].mlp.gate_up_proj.weight.numpy()[0].tolist()


def test_fused_weights_on_two_ranks(folders):
    from safetensors.numpy import load_file

    shutil.copytree(folders / "phi3", folders / "copy")  # The library writes into the folder.
    script = Path(__file__).with_name("paddle_ranks.py")
    rows = results(run_paddle_ranks(script, 2, "paddleformers", folders), "tensor parallel")
    stored = load_file(folders / "phi3/model.safetensors")["model.layers.0.mlp.gate_up_proj.weight"]
    gate, up = stored[:, 0].reshape(2, 2, -1)
    np.testing.assert_array_equal(rows, np.concatenate([gate, up], axis=1))
