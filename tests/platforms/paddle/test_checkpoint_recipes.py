"""A stored tensor as the recipe of a deferred one."""

import numpy as np
import paddle
import pytest
from paddle import nn

import hyperinit
from hyperinit.plugins import choice
from tests.counting import Counted
from tests.platforms.paddle.models import deferred, infos, values

STORED = np.arange(6, dtype="float32").reshape(3, 2)


def lazily(build):
    with paddle.LazyGuard():
        return build()


@pytest.mark.parametrize("defer", [deferred, lazily])
def test_later_code_is_recorded_on_top_of_it_and_reads_nothing(defer):
    layer, stored = defer(lambda: nn.Linear(3, 2)), Counted(STORED)
    choice.named("paddle").adapter()._set_recipe(infos(layer)["weight"], stored)
    with hyperinit.init_empty_weights(backend="paddle"), paddle.no_grad():
        layer.weight[0] = 9
        layer.norms = layer.weight.norm(axis=0)
    assert stored.reads == 0
    hyperinit.materialize(layer)
    expected = np.vstack([[9, 9], STORED[1:]])
    np.testing.assert_array_equal(values(layer.weight), expected)
    np.testing.assert_allclose(values(layer.norms), np.linalg.norm(expected, axis=0), 1e-6)
