"""A fixed sample of the comparison with libraries' own loaders, and faults planted in it."""

import pytest

from zoo.compare import MATCH, WARNED, WRONG

pytestmark = pytest.mark.backend("torch")

# Renamings, stacked experts, fused and interleaved weights, old names of normalised weights.
TRANSFORMERS = ["gpt_neox", "vit", "qwen3_moe", "deepseek_v3", "gemma3", "wav2vec2"]
PEFT = ["LORA, modules to save", "VERA", "SHIRA", "PREFIX_TUNING", "VBLORA, top weights only"]


def verdict(case):
    from zoo.pretrained.compare import compare

    result = compare(case)
    return result.verdict, result.details


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_transformers(model_type):
    from zoo.pretrained.transformers_models import case

    assert verdict(case(model_type)) == (MATCH, [])


@pytest.mark.parametrize("name", PEFT)
def test_peft(name):
    from zoo.pretrained.peft_methods import cases

    assert verdict(cases()[name]) == (MATCH, [])


def test_experts_in_the_wrong_order_are_caught(monkeypatch):
    from hyperinit.libraries import lazy_torch
    from zoo.pretrained.transformers_models import case

    stack = lazy_torch._MOVES["stack"]
    monkeypatch.setitem(lazy_torch._MOVES, "stack", lambda parts, dim=0: stack(parts[::-1], dim))
    found, details = verdict(case("qwen3_moe"))
    assert found == WRONG
    assert {detail.partition(":")[0] for detail in details} == {"whole", "one rank", "in block"}


def test_a_refusal_is_no_match(monkeypatch):
    from hyperinit.libraries.transformers.library import Transformers
    from zoo.pretrained.transformers_models import case

    monkeypatch.setattr(Transformers, "to_model", lambda self, model, tensors, wanted: tensors)
    assert verdict(case("qwen3_moe"))[0] == WARNED
