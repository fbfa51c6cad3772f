"""Small models, and ways to look at them."""

import numpy as np
from mindspore import Parameter, nn
from mindspore.common.initializer import initializer

import hyperinit


def deferring(include_buffers=False):
    return hyperinit.init_empty_weights(include_buffers, backend="mindspore")


def holding(**members):
    cell = nn.Cell()
    for name, member in members.items():
        setattr(cell, name, member)
    return cell


def layer(init="normal", shape=(6, 4), **options):
    return holding(weight=Parameter(initializer(init, shape, **options)))


def deferred(build, *args, **kwargs):
    with deferring():
        return build(*args, **kwargs)


def weights(model):
    return {name: tensor.asnumpy().copy() for name, tensor in model.state_dict().items()}


def materialized(model, seed=0, **options):
    return weights(hyperinit.materialize(model, seed=seed, **options))


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
