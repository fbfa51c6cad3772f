"""Paddle's own layers, where other tools get them wrong."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.incubate.nn import FusedLinear
from paddle.nn import initializer as init

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan
from tests.platforms.paddle.models import built, deferred, holding, values


def shards(build, rules, ranks):
    return [built(build, plan=ShardPlan(Mesh(tp=ranks), rules, rank=r)) for r in range(ranks)]


def test_attributes_and_subclasses_of_parameters_survive():
    class Special(nn.Parameter):
        pass

    def build():
        model = holding(
            tagged=paddle.create_parameter([2], "float32"), special=Special(paddle.ones([2]))
        )
        model.tagged.tag = "x"
        return model

    model = deferred(build)
    for is_real in (False, True):
        assert (model.tagged.tag, type(model.special)) == ("x", Special)
        assert model.special._is_initialized() == is_real
        hyperinit.materialize(model, seed=0)
    assert model.special.tolist() == [1, 1]


def test_only_the_rank_with_the_padding_row_has_a_zero_row():
    ranks = shards(lambda: nn.Embedding(10, 4, padding_idx=7), {"weight": Shard(0)}, 2)
    assert [np.flatnonzero(~values(r.weight).any(axis=1)).tolist() for r in ranks] == [[], [2]]


def test_kaiming_takes_the_bound_of_the_whole_shape():
    def build():
        return nn.Linear(8, 2, init.KaimingUniform())

    joined = np.vstack([values(each.weight) for each in shards(build, {"weight": Shard(0)}, 4)])
    np.testing.assert_array_equal(joined, values(built(build).weight))
    assert 0.5 * (6 / 8) ** 0.5 < abs(joined).max() <= (6 / 8) ** 0.5


def test_a_prelu_slope_from_pytorch_arrives():
    layer = deferred(nn.PReLU)
    hyperinit.load(layer, {"weight": np.float32([0.1])}, saved_by="torch")
    assert layer(paddle.to_tensor([-1.0])).item() == pytest.approx(-0.1)


@pytest.mark.parametrize("transpose_weight", [False, True])
def test_a_square_weight_from_pytorch_fits_a_fused_linear_layer(transpose_weight):
    stored = np.arange(16, dtype="float32").reshape(4, 4)
    layer = deferred(lambda: FusedLinear(4, 4, bias_attr=False, transpose_weight=transpose_weight))
    hyperinit.load(layer, {"weight": stored}, saved_by="torch")
    np.testing.assert_array_equal(values(layer.weight), stored if transpose_weight else stored.T)
