"""Random operators, and operators whose shapes depend on random values."""

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, mint, ops
from scipy import stats

import hyperinit
from tests.platforms.mindspore.models import assert_same, deferring, holding

N = 4000


def value_of(make, seed=0):
    with deferring():
        cell = holding(value=make())
    return hyperinit.materialize(cell, seed=seed).value.asnumpy()


@pytest.mark.parametrize(
    ("make", "dtype", "law"),
    [
        (lambda: ops.randint(2, 9, (N,)), "int64", stats.randint(2, 9)),
        (lambda: ops.randint_like(Tensor([0] * N), 2, 9), "int64", stats.randint(2, 9)),
        (lambda: mint.randint(9, (N,), dtype=mindspore.int32), "int32", stats.randint(0, 9)),
        (lambda: mint.randint_like(mint.empty(N), 2, 9), "float32", stats.randint(2, 9)),
        (lambda: mint.empty(N).random_(2, 9), "float32", stats.randint(2, 9)),
        (lambda: mint.randperm(N), "int64", stats.randint(0, N)),
        (lambda: mint.empty(N).bernoulli_(0.2), "float32", stats.bernoulli(0.2)),
        (lambda: mint.bernoulli(ops.zeros(N) + 0.2), "float32", stats.bernoulli(0.2)),
        (lambda: ops.bernoulli(Tensor([0] * N), 0.2), "int64", stats.bernoulli(0.2)),
        (lambda: mint.empty(N).exponential_(4), "float32", stats.expon(scale=0.25)),
        (lambda: mint.normal(3.0, ops.zeros(N) + 2), "float32", stats.norm(3, 2)),
        (lambda: ops.zeros(N).uniform(1.0, 3.0), "float32", stats.uniform(1, 2)),
    ],
)
def test_a_random_operator_has_its_distribution_and_follows_the_seed(make, dtype, law):
    values = value_of(make)
    assert values.dtype == dtype
    points, counts = np.unique(values, return_counts=True)
    assert np.abs(counts.cumsum() / N - law.cdf(points)).max() < 0.03
    assert_same(value_of(make), values)
    assert (value_of(make, seed=1) != values).any()


@pytest.fixture(params=[None, 0, 7])
def _global_seed(request, monkeypatch):
    monkeypatch.setattr(
        "hyperinit.platforms.mindspore.internals._seeds._GLOBAL_SEED", request.param
    )


@pytest.mark.usefixtures("_global_seed")
def test_a_seed_or_generator_of_the_models_own_draws_a_warning():
    own = mindspore.Generator().manual_seed(5)
    quiet = [value_of(lambda: ops.randn(4)) for _ in range(3)]
    for make in (
        lambda: ops.randn(4, seed=5),
        lambda: ops.StandardNormal(seed=5, seed2=1)((4,)),
        lambda: mint.randn(4, generator=own),
    ):
        with pytest.warns(hyperinit.HyperinitWarning, match="is ignored"):
            assert_same(value_of(make), quiet[0])
    with (
        pytest.warns(hyperinit.HyperinitWarning, match="UniformInt cannot be deferred"),
        deferring(),
    ):
        assert not ops.randint(0, 9, (4,), seed=5).has_init


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda x: ops.nonzero(x > 0), lambda x: np.argwhere(x > 0)),
        (lambda x: ops.masked_select(x, x > 0), lambda x: x[x > 0]),
        (lambda x: x[x > 0.5], lambda x: x[x > 0.5]),
        (lambda x: ops.arange(64)[x > 0], lambda x: np.flatnonzero(x > 0)),
        (lambda x: ops.arange(64).masked_select(x > 0), lambda x: np.flatnonzero(x > 0)),
        (lambda x: ops.unique(x.round())[0].sort()[0], lambda x: np.unique(x.round())),
    ],
)
def test_a_shape_that_depends_on_random_values_fixes_them_with_a_warning(select, expected):
    with pytest.warns(hyperinit.HyperinitWarning, match="random value"), deferring():  # noqa: PT031
        noise = ops.randn(64)
        cell = holding(noise=noise, chosen=select(noise))
    hyperinit.materialize(cell, seed=0)
    assert len(cell.chosen)
    assert_same(cell.chosen.asnumpy(), expected(cell.noise.asnumpy()))
