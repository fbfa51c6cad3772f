import random

import mindspore
import numpy as np
import pytest
from mindspore import ops
from mindspore.common import initializer as init
from scipy import stats

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    layer,
    materialized,
    weights,
)

MATRIX, KERNEL = (96, 160), (48, 24, 3, 5)
FANNED = [
    init.XavierUniform(gain=2),
    init.XavierNormal(gain=0.5),
    init.HeUniform(),
    init.HeUniform(5**0.5, "fan_out"),
    init.HeNormal(),
    init.HeNormal(mode="fan_out", nonlinearity="tanh"),
    init.VarianceScaling(),
    init.VarianceScaling(2, "fan_out", "uniform"),
    init.VarianceScaling(3, "fan_avg", "untruncated_normal"),
]
RANDOM = [
    *FANNED,
    init.Uniform(0.3),
    init.Normal(sigma=2, mean=1),
    init.TruncatedNormal(),
    init.TruncatedNormal(sigma=2, mean=1, a=-0.5, b=2),
    init.Orthogonal(gain=2),
]
FIXED = [
    (init.Zero(), MATRIX),
    (init.One(), ()),
    (init.Constant(0.1), MATRIX),
    (init.Identity(), MATRIX),
    (init.Dirac(groups=2), KERNEL),
]


def name_of(value):
    return type(value).__name__


def joined(initializer, shape=(6, 4), dim=0, ranks=3, local=False):
    if local:
        shape = (*shape[:dim], shape[dim] // ranks, *shape[dim + 1 :])
    plans = [ShardPlan(Mesh(tp=ranks), {"*": Shard(dim)}, rank, local) for rank in range(ranks)]
    shards = [materialized(deferred(layer, initializer, shape), plan=plan) for plan in plans]
    return np.concatenate([shard["weight"] for shard in shards], dim)


def test_every_initialiser_of_mindspore_is_listed_here():
    listed = {name_of(each) for each in RANDOM + [each for each, _ in FIXED]} | {"Sparse"}
    assert listed == set(init.__all__) - {"Initializer", "initializer"}


@pytest.mark.parametrize(
    ("initializer", "shape"),
    [*((each, shape) for each in RANDOM for shape in (MATRIX, KERNEL)), (init.Sparse(0.3), MATRIX)],
    ids=name_of,
)
def test_the_distribution_is_mindspores(initializer, shape):
    mindspore.set_seed(0)
    plain = weights(layer(initializer, shape))["weight"]
    ours = materialized(deferred(layer, initializer, shape))["weight"]
    assert stats.ks_2samp(ours.ravel(), plain.ravel()).pvalue > 1e-4
    assert ours.std() == pytest.approx(plain.std(), rel=0.03)
    assert_same(joined(initializer, shape, dim=1), ours)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("initializer", [*FANNED, init.Orthogonal()], ids=name_of)
def test_local_shapes_take_global_fans(initializer, dim):
    whole = materialized(deferred(layer, initializer, (8, 12, 2)))["weight"]
    assert_same(joined(initializer, (8, 12, 2), dim, ranks=4, local=True), whole)


@pytest.mark.parametrize("dtype", [mindspore.float32, mindspore.float64, mindspore.int32], ids=str)
@pytest.mark.parametrize(("initializer", "shape"), FIXED, ids=name_of)
def test_values_without_randomness_are_exact(initializer, shape, dtype):
    plain = weights(layer(initializer, shape, dtype=dtype))
    assert_same(materialized(deferred(layer, initializer, shape, dtype=dtype)), plain)


def test_random_integers_are_truncated_floats():
    floats = materialized(deferred(layer, init.Normal(10)))["weight"]
    integers = materialized(deferred(layer, init.Normal(10), dtype=mindspore.int32))["weight"]
    assert_same(integers, floats.astype(np.int32))


def test_structured_initialisers_keep_their_structure():
    square = materialized(deferred(layer, "orthogonal", (8, 8)))["weight"]
    np.testing.assert_allclose(square @ square.T, np.eye(8), atol=1e-5)
    sparse = materialized(deferred(layer, init.Sparse(0.25), (8, 5)))["weight"]
    assert (sparse == 0).sum(0).tolist() == [2] * 5


@pytest.mark.parametrize("initializer", ["he_normal", "identity", "dirac", "orthogonal"])
def test_a_shape_that_mindspore_refuses_is_refused_in_the_constructor(initializer):
    with pytest.raises(ValueError, match="dimension"):
        deferred(layer, initializer, (4,))


def test_settings_count_as_they_were_when_the_parameter_was_made():
    initializer = init.Normal(1)
    cell = deferred(layer, initializer)
    initializer.sigma = 5
    assert_same(materialized(cell), materialized(deferred(layer, init.Normal(1))))


def test_a_subclass_that_only_presets_arguments_is_its_base():
    class Wide(init.Normal):
        def __init__(self):
            super().__init__(sigma=3)

    expected = materialized(deferred(layer, init.Normal(3)))
    assert_same(materialized(deferred(layer, Wide())), expected)


class Custom(init.Normal):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator = draw, np.random.default_rng(0)

    def _initialize(self, array):
        array[...] = self.draw(self, array.shape)


def global_generators():
    state = np.random.get_state()
    mint_state = mindspore.default_generator.get_state().asnumpy().tolist()
    return state[1].tolist(), state[2:], random.getstate(), mindspore.get_seed(), mint_state


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, shape: np.random.gamma(2, size=shape),
        lambda self, shape: [[random.random() for _ in range(shape[1])] for _ in range(shape[0])],
        lambda self, shape: self.generator.random(shape),
        lambda self, shape: np.random.default_rng(self.seed).random(shape),
        lambda self, shape: init.initializer("he_normal", shape).asnumpy(),
        lambda self, shape: ops.rand(shape).asnumpy(),
    ],
    ids=["numpy", "random", "own generator", "own seed", "nested", "operator"],
)
def test_a_users_initialiser_depends_on_the_seed_alone(draw):
    mindspore.set_seed(3)
    before = global_generators()
    whole = materialized(deferred(layer, Custom(draw)))["weight"]
    assert np.unique(whole).size == whole.size
    assert_same(joined(Custom(draw)), whole)
    assert (materialized(deferred(layer, Custom(draw)), seed=1)["weight"] != whole).all()
    with deferring():
        assert_same(materialized(layer(Custom(draw)))["weight"], whole)
    assert global_generators() == before


def test_a_users_initialiser_without_randomness_is_exact():
    ramp = Custom(lambda self, shape: np.arange(24).reshape(shape) / 7)
    assert_same(joined(ramp), weights(layer(ramp))["weight"])


def test_a_users_initialiser_that_no_seed_reaches_is_refused():
    cell = deferred(layer, Custom(lambda self, shape: np.random.default_rng().random(shape)))
    with pytest.raises(hyperinit.HyperinitError, match="Custom gave different values"):
        hyperinit.materialize(cell, seed=0)


def test_a_users_initialiser_that_counts_its_calls_draws_a_warning():
    def deeper(self, shape):
        self.sigma /= 2
        return self.sigma

    with pytest.warns(hyperinit.HyperinitWarning, match="changes its own 'sigma'"):
        hyperinit.materialize(deferred(layer, Custom(deeper)), seed=0)
