"""Small models, and ways to look at them."""

import re
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from mindspore import Parameter, nn
from mindspore.common.initializer import initializer

import hyperinit
from hyperinit.platforms.mindspore import internals


def deferring(include_buffers=False):
    return hyperinit.init_empty_weights(include_buffers, backend="mindspore")


@contextmanager
def refused(match):
    """On MindSpore 2.9, an operator replaces our error, so its text comes as a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises((hyperinit.HyperinitError, RuntimeError)) as raised:
            yield
    hidden = internals.HOOK_HIDES_ERRORS and not isinstance(raised.value, hyperinit.HyperinitError)
    cause = caught[-1].message if hidden else raised.value
    assert isinstance(cause, hyperinit.HyperinitError | hyperinit.HyperinitWarning), cause
    assert re.search(match, str(cause))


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
