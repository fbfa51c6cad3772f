"""Adapters, against PEFT's own loader."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import hyperinit
from hyperinit.core.errors import MismatchError
from tests.libraries.small_models import (
    assert_same,
    deferred,
    llama,
    mixtral,
    saved,
    since_version_5,
)
from zoo.pretrained.compare import RANKS, moved, one_of_several_ranks

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    saved(llama(), folder := tmp_path_factory.mktemp("llama"))
    return folder


def adapted(base, kind=AutoModelForCausalLM, name="default", **options):
    return peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(r=4, **options), name)


def trained(model, folder):
    moved(model, only_trainable=True).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}],
    ids=["DoRA", "PiSSA", "OLoRA"],
)
def test_an_adapter_that_is_computed_from_the_pretrained_weights(base, options):
    model = hyperinit.materialize(deferred(lambda: adapted(base, **options)), seed=0)
    expected = adapted(base, **options).state_dict()
    for name, tensor in model.state_dict().items():
        if not ("use_dora" in options and "lora_A" in name):  # That one is random.
            torch.testing.assert_close(tensor, expected[name], msg=name)


def test_a_trained_head_and_doras_magnitudes(base, tmp_path):
    def build():
        return adapted(base, AutoModelForSequenceClassification, task_type="SEQ_CLS", use_dora=True)

    expected, model = trained(build(), tmp_path), build()
    frozen = model.score.original_module.weight.clone()
    hyperinit.load(model, tmp_path)
    assert torch.equal(model.score.original_module.weight, frozen)
    expected.score.original_module.weight.copy_(frozen)
    assert_same(model, expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="SEQ_CLS"),
        peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    ],
    ids=["LoRA", "prompt"],
)
def test_a_trained_head_takes_the_place_of_a_deferred_new_one(base, tmp_path, config):
    def build():
        model = AutoModelForSequenceClassification.from_pretrained(base)
        return peft.get_peft_model(model, copy.deepcopy(config))

    expected = trained(hyperinit.materialize(deferred(build), seed=0), tmp_path)
    hyperinit.load(model := deferred(build), tmp_path, seed=0)
    assert_same(model, expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_spare_copies_of_a_grown_vocabulary_draw_no_warning(base, tmp_path):
    def build():
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(70, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["embed_tokens"]))

    expected = trained(build(), tmp_path)
    model = deferred(build)
    assert not hyperinit.load(model, tmp_path).unexpected
    assert_same(model, expected)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_merged_head_is_not_tied_again(tmp_path):
    saved(llama(tie_word_embeddings=True), tmp_path)
    model = deferred(lambda: adapted(tmp_path, modules_to_save=["lm_head"]).merge_and_unload())
    assert not model.config.tie_word_embeddings
    assert deferred(lambda: adapted(tmp_path).merge_and_unload()).config.tie_word_embeddings


def test_a_second_adapter_is_initialised_and_cast_like_the_first(base):
    def build():
        model = adapted(base).bfloat16()
        config = peft.LoraConfig(init_lora_weights="nora")
        model.add_adapter("second", config, autocast_adapter_dtype=False)
        return model

    layer = hyperinit.materialize(deferred(build), seed=0).model.model.layers[0].self_attn.q_proj
    assert not layer.lora_B.second.weight.any()
    torch.testing.assert_close(layer.lora_A.second.weight.norm(dim=0), torch.ones(32).bfloat16())


@since_version_5
def test_adapters_on_the_librarys_tensor_parallelism(base, tmp_path, monkeypatch):
    def split(dtype=None):
        config = transformers.distributed.DistributedConfig(tp_size=RANKS)
        return AutoModelForCausalLM.from_pretrained(base, dtype=dtype, distributed_config=config)

    def query(model):
        return hyperinit.materialize(model, seed=0).model.model.layers[0].self_attn.q_proj

    stored = trained(adapted(base, target_modules=["q_proj"]), tmp_path)
    new = query(deferred(lambda: adapted(base, target_modules=["q_proj"])))
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    monkeypatch.setenv("LOCAL_RANK", "1")
    with one_of_several_ranks():
        assert_same(query(deferred(lambda: peft.get_peft_model(split(), config))), new)
        loaded = deferred(lambda: peft.PeftModel.from_pretrained(split(), tmp_path))
        assert_same(query(loaded), query(stored))
        upcast = query(deferred(lambda: peft.get_peft_model(split(torch.bfloat16), config)))
        assert upcast.lora_B.default.weight.to_local().dtype == torch.float32


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("first", [0, 1], ids=["whole", "stage"])
def test_resuming_with_wrapped_layers(base, tmp_path, first):
    def build():
        return adapted(base, modules_to_save=["lm_head"])

    def trainable(model):
        return [each for each in model.parameters() if each.requires_grad]

    def wrapped():
        model = deferred(build)
        inner = model.get_base_model().model
        layers = [checkpoint_wrapper(layer) for layer in inner.layers[first:]]
        inner.layers = torch.nn.ModuleList(torch.compile(each, backend="eager") for each in layers)
        return model

    expected = trained(build(), tmp_path)
    optimizer = torch.optim.SGD(trainable(expected), momentum=0.9)
    for each in trainable(expected):
        optimizer.state[each]["momentum_buffer"] = each.detach()
    moments = get_optimizer_state_dict(expected, optimizer)
    rename = {f"model.layers.{n}": f"model.layers.{n + first}" for n in range(4)}
    options = {"rename": rename, "unexpected": "ignore"} if first else {}

    hyperinit.load(adapter := wrapped(), tmp_path, **options)
    optimizer = torch.optim.SGD(trainable(model := wrapped()), momentum=0.9)
    hyperinit.load([model, optimizer], {"0": expected.state_dict(), "1": moments}, **options)
    weights = trainable(expected)[4 * first :]
    for ours, other, theirs in zip(trainable(model), trainable(adapter), weights, strict=True):
        assert torch.equal(ours, theirs)
        assert torch.equal(other, theirs)
        assert torch.equal(optimizer.state[ours]["momentum_buffer"], theirs)


def test_a_base_that_is_only_random_is_an_error(base, tmp_path):
    expected = trained(adapted(base), tmp_path)
    model = deferred(lambda: peft.get_peft_model(llama(), peft.LoraConfig(r=4)))
    with pytest.raises(MismatchError, match="embed_tokens"):
        hyperinit.load(model, tmp_path)
    hyperinit.load(model, base, missing="skip")
    hyperinit.load(model, tmp_path)
    assert_same(model, expected)


@pytest.mark.parametrize(
    "other", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}], ids=str
)
def test_an_adapter_that_is_built_with_another_scale_is_warned_of(base, tmp_path, other):
    expected = trained(adapted(base, **other), tmp_path)
    [(name, value)] = other.items()
    with pytest.warns(
        hyperinit.HyperinitWarning, match=rf"with {name}=.* \(saved: {re.escape(repr(value))}\), so"
    ):
        hyperinit.load(adapted(base), tmp_path)
    hyperinit.load(model := adapted(base, **other, lora_dropout=0.1), tmp_path)
    assert_same(model, expected)


def test_an_adapter_of_another_kind_is_an_error(base, tmp_path):
    trained(adapted(base), tmp_path)
    with pytest.raises(MismatchError, match="lora_magnitude_vector"):
        hyperinit.load(adapted(base, use_dora=True), tmp_path)
    with pytest.raises(MismatchError, match=r"lacks.*lm_head"):
        hyperinit.load(adapted(base, modules_to_save=["lm_head"]), tmp_path)


def test_a_named_adapter_beside_the_default(base, tmp_path):
    expected = trained(adapted(base, name="french"), tmp_path).state_dict()
    model = adapted(base)
    model.add_adapter("french", peft.LoraConfig(r=4))
    report = hyperinit.load(model, tmp_path / "french")
    assert all(".french." in name for name in report.loaded)
    assert all(torch.equal(model.state_dict()[name], expected[name]) for name in expected)


def test_a_whole_state_is_no_adapter(base):
    def build():
        return adapted(base, modules_to_save=["lm_head"])

    expected = moved(build())
    hyperinit.load(model := deferred(build), expected.state_dict())
    assert_same(model, expected)


@pytest.mark.filterwarnings("error:.*no-op")
def test_pefts_own_loader_works_in_a_block(base, tmp_path):
    expected = trained(adapted(base), tmp_path)
    model = deferred(
        lambda: peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    )
    assert_same(hyperinit.materialize(model), expected)


@since_version_5
def test_two_adapters_around_the_experts_give_their_tensors_one_name(tmp_path):
    saved(mixtral(num_local_experts=2, num_hidden_layers=2), tmp_path / "base")

    def build():
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        return adapted(tmp_path / "base", target_modules=[], target_parameters=experts)

    expected = trained(build(), tmp_path)
    for checkpoint in (tmp_path, expected.state_dict()):
        hyperinit.load(model := deferred(build), checkpoint)
        assert_same(model, expected)

    whole, stage = hyperinit.materialize(deferred(build), seed=0), deferred(build)
    inner = stage.get_base_model().model
    inner.layers = inner.layers[1:]
    hyperinit.materialize(stage, seed=0, rename={"model.layers.0": "model.layers.1"})
    assert_same(inner.layers, whole.get_base_model().model.layers[1:])


def test_a_stage_gets_its_own_layers_adapters(base, tmp_path):
    expected = trained(adapted(base), tmp_path)
    stage = adapted(base)
    inner = stage.get_base_model().model
    inner.layers = inner.layers[1:3]
    rename = {"model.layers.0": "model.layers.1", "model.layers.1": "model.layers.2"}
    hyperinit.load(stage, tmp_path, rename=rename, unexpected="ignore")
    assert_same(inner.layers, expected.get_base_model().model.layers[1:3])


def test_from_pretrained_of_an_adapters_folder(base, tmp_path):
    trained(adapted(base), tmp_path)
    model = deferred(lambda: AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_same(hyperinit.materialize(model), AutoModelForCausalLM.from_pretrained(tmp_path))


@since_version_5
def test_an_adapter_from_before_experts_were_stacked(tmp_path):
    saved(mixtral(num_local_experts=2, num_hidden_layers=1), tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"])
    config.save_pretrained(tmp_path)
    sizes = {"w1": (32, 48), "w2": (48, 32), "w3": (32, 48)}
    tensors = {
        f"base_model.model.model.layers.0.block_sparse_moe.experts.{n}.{w}.lora_{side}.weight": each
        for n in range(2)
        for w, (fan_in, fan_out) in sizes.items()
        for side, each in {"A": torch.randn(2, fan_in), "B": torch.randn(fan_out, 2)}.items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors", {"format": "pt"})

    def pretrained():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    expected = peft.PeftModel.from_pretrained(pretrained(), tmp_path)
    assert any(each.any() for name, each in expected.named_parameters() if "lora_B" in name)
    model = deferred(lambda: peft.get_peft_model(pretrained(), config))
    with one_of_several_ranks():
        fully_shard(model.get_base_model().model)
        hyperinit.load(fully_shard(model), tmp_path / "adapter_model.safetensors")
        assert_same(model, expected)


def test_the_example_without_a_hub(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "pretrained_lora.py"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = subprocess.check_output([sys.executable, example], env=offline, text=True)
    assert "saved in its place" in output
    ours, theirs = re.search(r"first loss: (\S+) .*: (\S+)\)", output).groups()
    assert ours == theirs
