"""A fixed, varied sample of the sweep, and faults planted in real models."""

import importlib.util
from dataclasses import replace

import pytest

from zoo.cases import Case
from zoo.compare import MATCH, SUSPICION, WARNED, WRONG, compare, differences, plain_build

pytestmark = pytest.mark.backend("torch")

# Dense, tied, mixtures of experts, state spaces, hybrids, speech, vision and several at once.
TRANSFORMERS = [
    "llama", "gpt2", "bert", "albert", "t5", "marian", "mixtral", "deepseek_v3", "gpt_oss",
    "mamba", "mamba2", "jamba", "rwkv", "wav2vec2", "whisper", "vit", "swin", "convnext", "clip",
    "llava",
]  # fmt: skip
# It asks whether a random matrix is orthogonal already.
READS_A_RANDOM_VALUE = "parametrizations.orthogonal"


@pytest.fixture(scope="module")
def framework():
    return importlib.import_module("zoo.torch_models").FRAMEWORK


def assert_matches(framework, case):
    result = compare(framework, case)
    assert result.verdict == MATCH, (case.name, result.details)
    return result


def test_every_layer_initialiser_and_parametrisation(framework):
    cases = framework.families["torch.nn"]()
    assert len(cases) > 80
    for case in cases:
        if case.name.startswith(READS_A_RANDOM_VALUE):
            assert compare(framework, case).verdict == WARNED
        else:
            assert_matches(framework, case)


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_transformers(framework, model_type):
    from zoo.transformers_models import case

    result = assert_matches(framework, case(model_type))
    is_orthogonal = model_type == "rwkv"
    assert (sum(result.replayed.values()) > 0.05 * result.bytes) == is_orthogonal


@pytest.mark.parametrize(
    "name", ["lora", "embedding", "dora", "init pissa", "init nora", "bfloat16"]
)
def test_peft(framework, name):
    (case,) = (each for each in framework.families["peft"]() if each.name == name)
    assert_matches(framework, replace(case, builds=3))


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_nfnet", "test_convnext"])
def test_timm(framework, name):
    if importlib.util.find_spec("timm") is None:
        pytest.skip("timm is not installed")
    from zoo.timm_import import import_timm

    timm = import_timm()
    assert_matches(framework, Case(name, lambda: timm.create_model(name, num_classes=10), 3))


def test_to_empty_and_reset_parameters_is_caught(framework):
    import torch

    from zoo.transformers_models import case

    llama = case("llama")

    def the_usual_way():
        with torch.device("meta"):
            model = llama.build()
        for module in model.to_empty(device="cpu").modules():
            getattr(module, "reset_parameters", lambda: None)()
        return model

    plain = [plain_build(framework, llama, seed) for seed in range(3)]
    usual = [plain_build(framework, Case("", the_usual_way), seed) for seed in range(3, 6)]
    faults = differences(plain, usual, SUSPICION)
    assert "spread" in faults["model.embed_tokens.weight"]
    assert "spread" in faults["model.layers.0.mlp.up_proj.weight"]
    assert "values differ" in faults["model.norm.weight"]
    assert "values differ" in faults["model.rotary_emb.inv_freq"]


def test_a_recorder_that_loses_a_write_is_silently_wrong(framework, monkeypatch):
    from torch import nn

    from hyperinit.platforms.torch import storages

    write = storages.write

    def only_whole_writes(tensor, storage, values):
        if tensor.numel() == storages.capacity(tensor):
            write(tensor, storage, values)

    monkeypatch.setattr(storages, "write", only_whole_writes)
    result = compare(framework, Case("", lambda: nn.Embedding(10, 8, padding_idx=7)))
    assert result.verdict == WRONG
    assert result.details[0].startswith("weight: 8 values differ: [7, 0]")


def test_shards_that_do_not_join_are_silently_wrong(framework, monkeypatch):
    from torch import nn

    from hyperinit.core.filling import jobs

    def first_rows(source, spans):
        return source.window(tuple(range(len(runs[0])) for runs in spans))

    monkeypatch.setattr(jobs, "cut", first_rows)
    result = compare(framework, Case("", lambda: nn.Linear(8, 8)))
    assert result.verdict == WRONG
    assert "do not join" in result.details[0]
