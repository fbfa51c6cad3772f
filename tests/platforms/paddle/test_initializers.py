"""Each of Paddle's initialisers, against its own."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import initializer as init
from scipy import stats

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan
from hyperinit.core.recipes.kinds import is_portable
from tests.platforms.paddle.models import built, deferred, holding, recipes, values


class Doubled(init.XavierNormal):
    def forward(self, var, block=None):
        super().forward(var, block)
        with paddle.no_grad():
            var.scale_(2)


class Signs(init.Initializer):
    def forward(self, var, block=None):
        var.set_value(paddle.sign(paddle.randn(var.shape)))


PORTABLE = {
    "Uniform": init.Uniform(-1, 3),
    "Normal": init.Normal(1, 2),
    "TruncatedNormal": init.TruncatedNormal(1, 0.5, 0.25, 2),
    "TruncatedNormal-default": init.TruncatedNormal(std=0.02),
    "XavierUniform": init.XavierUniform(),
    "XavierUniform-fan": init.XavierUniform(fan_in=3, gain=2),
    "XavierNormal": init.XavierNormal(),
    "XavierNormal-fan": init.XavierNormal(fan_out=900),
    "KaimingUniform": init.KaimingUniform(),
    "KaimingUniform-leaky": init.KaimingUniform(negative_slope=2.0, nonlinearity="leaky_relu"),
    "KaimingNormal": init.KaimingNormal(fan_in=7),
    "KaimingNormal-out": init.KaimingNormal(mode="fan_out", nonlinearity="tanh"),
    "subclass": Doubled(),
}
RANDOM = {**PORTABLE, "Orthogonal": init.Orthogonal(2), "user": Signs()}
EXACT = {
    "Constant": init.Constant(0.3),
    "Assign": init.Assign(np.linspace(-1, 1, 72).reshape(4, 2, 3, 3)),
    "Bilinear": init.Bilinear(),
    "Dirac": init.Dirac(groups=2),
}


def layer(initializer, shape, dtype="float32"):
    return holding(weight=paddle.create_parameter(shape, dtype, default_initializer=initializer))


def test_every_initialiser_is_covered():
    assert {name for name in init.__all__ if name[0].isupper()} <= {*RANDOM, *EXACT}


@pytest.mark.parametrize("shape", [(240, 60), (60, 24, 3, 3)], ids=str)
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_one_has_paddles_distribution(name, shape):
    paddle.seed(0)
    plain = values(layer(RANDOM[name], shape).weight).ravel()
    model = deferred(lambda: layer(RANDOM[name], shape))
    assert is_portable(recipes(model)["weight"]) == (name in PORTABLE)
    ours = values(hyperinit.materialize(model, seed=0).weight).ravel()
    assert stats.ks_2samp(ours, plain, method="asymp").pvalue > 1e-4
    assert ours.std() == pytest.approx(plain.std(), rel=0.03)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", EXACT)
def test_one_without_randomness_has_paddles_bits(name, dtype):
    def build():
        return layer(EXACT[name], (4, 2, 3, 3), dtype)

    np.testing.assert_array_equal(values(built(build).weight), values(build().weight), strict=True)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", [*PORTABLE, "Orthogonal"])
def test_one_built_with_a_local_shape_takes_global_fans(name, dim):
    whole = values(built(lambda: layer(RANDOM[name], (12, 8))).weight)
    for rank, part in enumerate(np.split(whole, 2, dim)):
        plan = ShardPlan(Mesh(tp=2), {"weight": Shard(dim)}, rank=rank, local=True)
        shard = built(lambda shape=part.shape: layer(RANDOM[name], shape), plan=plan)
        np.testing.assert_array_equal(values(shard.weight), part)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (3, 2, 4)], ids=str)
def test_an_orthogonal_weight_is_orthogonal(shape):
    matrix = values(built(lambda: layer(init.Orthogonal(2), shape)).weight).reshape(shape[0], -1)
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    np.testing.assert_allclose(gram, 4 * np.eye(len(gram)), atol=1e-5)


@pytest.mark.parametrize("name", RANDOM)
def test_lazy_guard_gives_the_weights_of_a_block(name):
    def build():
        return layer(RANDOM[name], (6, 4))

    with paddle.LazyGuard():
        lazy = build()
    # Paddle does not defer an orthogonal weight, so that one keeps its values.
    expected = values((lazy if name == "Orthogonal" else built(build)).weight)
    np.testing.assert_array_equal(values(hyperinit.materialize(lazy, seed=0).weight), expected)
    assert lazy.weight._init_func is None


def test_the_functions_and_the_global_initialiser_are_recorded():
    def build():
        init.set_global_initializer(init.Uniform(3, 4), init.Constant(5))
        try:
            model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 4))
        finally:
            init.set_global_initializer(None)
        nn.init.trunc_normal_(model[1].weight, 9, 1, 8.5, 9.5)
        return model

    model = built(build)
    assert [np.unique(np.floor(values(p))).tolist() for p in model.parameters()] == [
        [3], [5], [8, 9], [5],
    ]  # fmt: skip


def test_an_array_that_changes_after_it_was_assigned_does_not_change_the_weight():
    array = np.arange(4, dtype="float32")
    model = deferred(lambda: layer(init.Assign(array), [4]))
    array[:] = 0
    assert hyperinit.materialize(model).weight.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["int8", "int64", "bool", "complex64", "float8_e4m3fn"])
def test_other_dtypes_survive(dtype):
    def build():
        return holding(weight=nn.Parameter(paddle.to_tensor([0.0, 1, 3]).cast(dtype), False))

    ours, plain = built(build, dtype=None).weight, build().weight
    assert (ours.dtype, ours.stop_gradient) == (plain.dtype, True)
    np.testing.assert_array_equal(values(ours), values(plain))


@pytest.mark.parametrize("initializer", [init.Orthogonal(), init.Dirac(), init.Bilinear()])
def test_a_shape_that_paddle_refuses_is_refused(initializer):
    with pytest.raises((AssertionError, ValueError), match=r"dimensions|length of shape"):
        deferred(lambda: layer(initializer, [4]))
