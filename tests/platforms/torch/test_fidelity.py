"""One small model for each kind of fault that model libraries have shown."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hyperinit
from zoo.cases import Case
from zoo.compare import MATCH, compare
from zoo.torch_models import FRAMEWORK

META = torch.device("meta")


class Built(nn.Linear):
    def __init__(self, finish):
        super().__init__(16, 24)
        with torch.no_grad():
            finish(self)


def assert_faithful(finish):
    result = compare(FRAMEWORK, Case("", lambda: Built(finish), builds=4))
    assert (result.verdict, result.details) == (MATCH, [])
    return result


def guard_by_is_meta(layer):
    if not layer.weight.is_meta:
        layer.weight.fill_(3)


def guard_by_type(layer):
    if layer.weight.device.type == "meta":
        return
    layer.weight.fill_(3)


def guard_by_device(layer):
    if layer.bias is not None and layer.weight.data.device != torch.device("meta"):
        layer.weight.fill_(3)


def guard_by_any(layer):
    if not any(parameter.device == META for parameter in layer.parameters()):
        layer.half()


def guard_by_variable(layer):
    is_deferred = layer.weight.is_meta
    if not is_deferred:
        layer.weight.fill_(3)


def guard_by_helper(layer):
    def is_deferred(tensor):
        return tensor.is_meta

    if not is_deferred(layer.weight):
        layer.weight.fill_(3)


@pytest.mark.parametrize("finish", [f for name, f in globals().items() if "guard_by" in name])
def test_work_that_is_skipped_on_the_meta_device_is_recorded(finish):
    assert_faithful(finish)


def test_a_guard_in_apply_is_recorded_in_a_later_block():
    with hyperinit.init_empty_weights():
        layer = nn.Linear(2, 2).requires_grad_(False)
    with hyperinit.init_empty_weights():
        layer.apply(guard_by_is_meta)
    assert hyperinit.materialize(layer).weight.eq(3).all()


def test_only_a_models_own_conditions_see_another_device():
    def look(layer):
        layer.seen = layer.weight.is_meta, layer.weight.device
        assert layer.weight.is_meta
        assert all(each.is_meta for each in layer.parameters())
        for claim in ("w.is_meta", "w.is_meta and w.is_meta", "all(e.is_meta for e in [w, w])"):
            exec(f"assert {claim}", {"w": layer.weight})  # as pytest does not rewrite it

    with hyperinit.init_empty_weights():
        layer = Built(look)
        outside = "meta" if layer.weight.is_meta else "real"
    assert (*layer.seen, outside) == (True, META, "meta")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("NumPy", lambda: torch.from_numpy(np.random.rand(24))),
        ("Python", lambda: torch.tensor([random.random() for _ in range(24)])),
    ],
)
def test_random_values_from_another_generator_draw_a_warning(name, data):
    with (
        pytest.warns(hyperinit.HyperinitWarning, match=f"{name}'s generator"),
        hyperinit.init_empty_weights(),
    ):
        Built(lambda layer: layer.bias.copy_(data()))


@pytest.mark.parametrize(
    "distribution",
    [torch.distributions.Beta(2.0, 3.0), torch.distributions.Binomial(9, 0.3 * torch.ones(()))],
)
def test_a_draw_without_a_meta_kernel_follows_the_seed(distribution):
    assert_faithful(lambda layer: layer.weight.copy_(distribution.sample((24, 16))))


def test_a_generator_may_be_a_positional_argument():
    def finish(layer):
        layer.weight.copy_(torch.poisson(torch.full((24, 16), 4.0), torch.default_generator))

    assert_faithful(finish)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_draw_that_cannot_be_deferred_draws_a_warning():
    with (
        pytest.warns(hyperinit.HyperinitWarning, match="cannot be deferred"),
        hyperinit.init_empty_weights(),
    ):
        torch.randn_like(torch.nested.nested_tensor([torch.ones(2)]))


@pytest.mark.parametrize("pad", [(0, 0), (1, 2), (0, 1, 3, 0)])
def test_padding_is_portable(pad):
    def finish(layer):
        layer.weight.data = functional.pad(layer.weight.data, pad, value=0.1)

    assert not assert_faithful(finish).replayed
