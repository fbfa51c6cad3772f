"""Short ways to build and look at Paddle's models."""

import numpy as np
import paddle
from paddle import nn

import hyperinit
from hyperinit.plugins import choice

VERSION = tuple(map(int, paddle.__version__.split(".")[:2]))


def holding(**members):
    model = nn.Layer()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def deferred(build, include_buffers=False):
    with hyperinit.init_empty_weights(include_buffers, backend="paddle"):
        return build()


def built(build, seed=0, **options):
    return hyperinit.materialize(deferred(build), seed=seed, **options)


def infos(model):
    return {info.name: info for info in choice.named("paddle").adapter().describe(model)}


def recipes(model):
    return {name: info.recipe for name, info in infos(model).items() if info.recipe}


def values(tensor):
    assert tensor._is_initialized() or 0 in tensor.shape
    return tensor.numpy()


def assert_same_weights(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(values(ours[name]), values(tensor), name, strict=True)
