"""`load` by the rules of transformers 4.57 or 5, against its own loader."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import hyperinit
from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.core.errors import MismatchError
from hyperinit.libraries.transformers.saving import as_saved
from tests.libraries.small_models import (
    SIZES,
    assert_same,
    deferred,
    llama,
    llava,
    mixtral,
    saved,
    since_version_5,
    t5,
)
from zoo.pretrained.compare import RANKS, moved, one_of_several_ranks

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return folder, saved(mixtral(), folder, max_shard_size="300KB")


def changed(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("build", [mixtral, llava])
def test_a_real_model_and_a_sharded_one_with_wrappers(build, tmp_path):
    expected = saved(build(), tmp_path)
    hyperinit.load(real := build(), tmp_path)
    assert_same(real, expected)

    model = deferred(build)
    model.model = checkpoint_wrapper(model.model)
    with one_of_several_ranks():
        for layer in list(model.modules())[::-1]:  # FSDP2 gives each another class.
            if isinstance(layer, transformers.PreTrainedModel):
                fully_shard(layer)
        report = hyperinit.load(model, tmp_path)
        model.model = model.model._checkpoint_wrapped_module
        assert_same(model, expected)
    assert report.bytes_read <= 1.1 * sum(p.nbytes for p in expected.parameters()) / RANKS


def test_a_rank_reads_only_its_part_of_float8_experts_and_their_scales(tmp_path):
    def build():
        return mixtral(num_hidden_layers=1, hidden_size=64, intermediate_size=128)

    def quantise(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = (tensors[key] * 100).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.rand([size // 16 for size in tensors[key].shape])

    def dequantise(tensors):
        for key in [key for key in tensors if key.endswith("_scale_inv")]:
            scales = tensors.pop(key).repeat_interleave(16, 0).repeat_interleave(16, 1)
            weight = key.removesuffix("_scale_inv")
            tensors[weight] = tensors[weight].float() * scales

    saved(build(), tmp_path / "wide")
    changed(tmp_path / "wide", quantise)
    shutil.copytree(tmp_path / "wide", tmp_path / "narrow")
    changed(tmp_path / "wide", dequantise)
    config = json.loads((tmp_path / "wide/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (tmp_path / "narrow/config.json").write_text(json.dumps(config))
    expected, model = type(build()).from_pretrained(tmp_path / "wide"), deferred(build)
    with one_of_several_ranks():
        report = hyperinit.load(fully_shard(model), tmp_path / "narrow")
        assert_same(model, expected)
    assert report.bytes_read <= 1.1 * (tmp_path / "narrow/model.safetensors").stat().st_size / RANKS


class Critic(nn.Module):
    def __init__(self, attribute):
        super().__init__()
        self.add_module(attribute, mixtral())
        self.value = nn.Linear(32, 1)


@pytest.mark.parametrize("attribute", ["backbone", "model"])
def test_a_model_inside_the_users_own(experts, attribute):
    folder, expected = experts
    critic = deferred(lambda: Critic(attribute))
    report = hyperinit.load(critic, folder, missing={"value.*": "init"}, seed=0)
    assert report.missing == ["value.weight", "value.bias"]
    assert_same(getattr(critic, attribute), expected)


def test_the_users_own_checkpoint_with_the_files_names(experts):
    """As one that was saved under transformers 4 has them."""
    folder, expected = experts
    stored = {f"module.backbone.{k}": t for k, t in hyperinit.open_checkpoint(folder).items()}
    stored |= {"module.value.weight": np.ones((1, 32)), "module.value.bias": np.ones(1)}
    hyperinit.load(critic := deferred(lambda: Critic("backbone")), stored)
    assert_same(critic.backbone, expected)


def test_one_models_rules_do_not_take_anothers_tensors(tmp_path):
    def bert():
        return transformers.BertModel(transformers.BertConfig(**SIZES, num_hidden_layers=1))

    def towers():
        vit = transformers.ViTModel(transformers.ViTConfig(**SIZES, num_hidden_layers=1))
        return nn.ModuleDict({"vision": vit, "text": bert()})

    expected = saved(bert(), tmp_path)
    report = hyperinit.load(model := deferred(towers), tmp_path, missing="init", seed=0)
    assert {name.partition(".")[0] for name in report.loaded} == {"text"}
    assert_same(model["text"], expected)


def test_a_base_model_from_the_files_of_one_with_a_head(experts):
    folder, expected = experts
    report = hyperinit.load(model := deferred(mixtral).model, folder, unexpected="ignore")
    assert report.unexpected == ["lm_head.weight"]
    assert_same(model, expected.model)


def test_a_stage_with_renumbered_layers(experts):
    folder, expected = experts
    stage = deferred(mixtral)
    stage.model.layers, stage.model.embed_tokens = stage.model.layers[2:], None
    rename = {"model.layers.0": "model.layers.2", "model.layers.1": "model.layers.3"}
    hyperinit.load(stage, folder, rename=rename, unexpected="ignore")
    assert_same(stage.model.layers, expected.model.layers[2:])


def test_a_stage_of_loose_layers(experts):
    folder, expected = experts
    stage = nn.Sequential(*deferred(mixtral).model.layers[2:])
    rename = {"0": "model.layers.2", "1": "model.layers.3"}
    hyperinit.load(stage, folder, rename=rename, unexpected="ignore")
    assert_same(stage, expected.model.layers[2:])


@pytest.mark.parametrize("build", [mixtral, llava])
def test_a_models_own_state_beside_its_configuration(build, tmp_path):
    expected = moved(build())
    expected.config.save_pretrained(tmp_path)
    torch.save(expected.state_dict(), tmp_path / "pytorch_model.bin")
    hyperinit.load(model := deferred(build), tmp_path)
    assert_same(model, expected)


@since_version_5
def test_a_rule_that_keeps_the_name_is_for_the_librarys_files_only(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    rule = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [rule])
    expected = saved(llama(), tmp_path / "saved")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(
        load_file(tmp_path / "saved/model.safetensors")[name].T, expected.state_dict()[name]
    )
    torch.save(expected.state_dict(), tmp_path / "state.pt")
    for checkpoint in (tmp_path / "saved", tmp_path / "state.pt", expected.state_dict()):
        hyperinit.load(model := deferred(llama), checkpoint)
        assert_same(model, expected)


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.11.w2", ".w3"])
def test_experts_that_are_missing_are_an_error(experts, lost):
    stored = {k: t for k, t in hyperinit.open_checkpoint(experts[0]).items() if lost not in k}
    model = deferred(mixtral)
    with pytest.raises(MismatchError, match="experts"):
        hyperinit.load(model, stored)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_keys_that_the_library_ignores_draw_no_warning(tmp_path):
    saved(llama(), tmp_path)
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4), "other": torch.ones(1)}
    changed(tmp_path, lambda tensors: tensors.update(old))
    assert hyperinit.load(deferred(llama), tmp_path, unexpected="ignore").unexpected == ["other"]


@pytest.fixture
def contradicted(tmp_path):
    """The files have a head of their own, and the configuration ties it."""
    saved(llama(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return tmp_path


def tied():
    return llama(tie_word_embeddings=True)


@since_version_5
@pytest.mark.parametrize("build", [tied, lambda: deferred(tied)], ids=["real", "deferred"])
def test_a_tie_that_the_files_contradict_is_undone(contradicted, build):
    model = build()
    with pytest.warns(hyperinit.HyperinitWarning, match="'lm_head.weight'.*of its own"):
        hyperinit.load(model, contradicted)
    assert_same(model, type(model).from_pretrained(contradicted))
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


@since_version_5
def test_a_tie_stays_if_the_load_is_refused(contradicted):
    model = deferred(tied)
    with one_of_several_ranks(), pytest.raises(MismatchError, match="defer=True"):
        hyperinit.load(fully_shard(copy.deepcopy(model)), contradicted)
    changed(contradicted, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(MismatchError, match=r"model\.norm\.weight"):
        hyperinit.load(model, contradicted)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    hyperinit.materialize(model, seed=0)
    assert_same(model, hyperinit.materialize(deferred(tied), seed=0))


def test_a_single_dtype_warns_of_what_the_library_keeps_in_float32(tmp_path):
    saved(t5(), tmp_path)
    with pytest.warns(hyperinit.HyperinitWarning, match=r"wo\.weight"):
        hyperinit.load(deferred(t5), tmp_path, dtype="float16")
    hyperinit.load(deferred(t5), tmp_path, dtype="bfloat16")


@pytest.mark.parametrize("build", [mixtral, llava, tied])
def test_the_way_back_gives_what_save_pretrained_writes(build, tmp_path):
    model = moved(build())
    model.save_pretrained(tmp_path / "theirs")
    torch.save({f"module.{k}": t for k, t in model.state_dict().items()}, tmp_path / "state.pt")
    expected = load_file(tmp_path / "theirs/model.safetensors")
    for source in ("state.pt", "theirs"):
        stored = hyperinit.open_checkpoint(tmp_path / source)
        ours = as_saved(LocalPath(str(tmp_path / "theirs")), stored).tensors
        assert ours.keys() == expected.keys()
        assert all(np.array_equal(ours[key], expected[key]) for key in expected)
