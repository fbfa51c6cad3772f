"""The stream has the distributions that it claims. SciPy is the oracle."""

import math

import numpy as np
import pytest
from scipy import special, stats

from hyperinit.core.random import kernel
from hyperinit.core.random.kernel import reference
from hyperinit.core.random.kernel.transform import transform_of
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform, derive_key

INF = math.inf
RARELY = 1e-4
# Evenly spread words, and some in every row of both tails, out to the last.
_SIZES = np.concatenate([np.linspace(0, 2**31 - 1, 2000), np.geomspace(1, 2**31 - 1, 2000)])
WORDS = np.concatenate([_SIZES.astype(np.int32), ~_SIZES.astype(np.int32)])
WINDOWS = [(-2, 2), (-1, 3), (0, INF), (-INF, -1), (5, 6), (-9, -8), (30, INF), (-6.9, 50)]
WINDOWS += [(-1e-4, 1e-4), (0.5, 0.51)]


def sample(distribution, count=200_000, seed=0, name="weight", number=0, offset=0):
    out = np.empty(count, np.float32)
    kernel.draw(distribution, derive_key(seed, name, number), out, offset, (1,))
    return out.astype(np.float64)


def values_of(distribution, words=WORDS):
    return reference.values_of(transform_of(distribution), words.view(np.uint32)).astype(float)


@pytest.mark.parametrize(
    ("distribution", "oracle"),
    [
        (Uniform(-0.25, 3), stats.uniform(-0.25, 3.25)),
        (Normal(-1, 0.02), stats.norm(-1, 0.02)),
        (TruncatedNormal(0, 0.02, -2, 2), stats.norm(0, 0.02)),
        (TruncatedNormal(1, 2, -1, 9), stats.truncnorm(-1, 4, 1, 2)),
        (TruncatedNormal(0, 1e20, 1, 2), stats.uniform(1, 1)),
        (TruncatedNormal(-1e6, 1, 0, 1), stats.expon(0, 1e-6)),
        *((TruncatedNormal(0, 1, *window), stats.truncnorm(*window)) for window in WINDOWS),
    ],
    ids=lambda value: "" if hasattr(value, "cdf") else str(value),
)
def test_draws_fit_their_distribution(distribution, oracle):
    edges = oracle.ppf(np.arange(1, 200) / 200)
    counts = np.bincount(np.searchsorted(edges, sample(distribution)), minlength=200)
    assert stats.chisquare(counts).pvalue > RARELY


@pytest.mark.parametrize("window", [(-INF, INF), *WINDOWS])
def test_each_word_gets_its_quantile(window):
    low, high = window
    tail = np.abs((WORDS | 1).astype(float)) / 2**32
    upper, lower = -stats.truncnorm.ppf(tail, -high, -low), stats.truncnorm.ppf(tail, low, high)
    exact = np.where(WORDS < 0, lower, upper)
    values = values_of(TruncatedNormal(0, 1, low, high))
    np.testing.assert_allclose(values, exact, rtol=2e-7, atol=1e-5 * min(1, high - low))
    assert low <= values.min() <= values.max() <= high


def test_the_normal_is_symmetric_and_reaches_six_sigma():
    values = values_of(Normal(0, 1))
    assert np.array_equal(values_of(Normal(0, 1), ~WORDS), -values)
    assert 6.2 < values.max() < 6.3


def test_tails_are_as_heavy_as_they_should_be():
    edges = np.array([-INF, -4.5, -4, -3.5, -3, 3, 3.5, 4, 4.5, INF])
    counts, _ = np.histogram(sample(Normal(0, 1), 2**23), edges)
    assert stats.chisquare(counts, np.diff(stats.norm.cdf(edges)) * 2**23).pvalue > RARELY


def test_bounds_out_of_reach_truncate_nothing():
    assert np.array_equal(sample(TruncatedNormal(0, 0.02, -2, 2)), sample(Normal(0, 0.02)))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-1, 0), (0.1, 0.7), (-0.3, -0.1), (1, 1 + 3e-7), (-3e38, 3e38)]
)
def test_the_most_extreme_words_stay_within_the_bounds(low, high):
    values = values_of(Uniform(low, high))
    assert low <= values.min() < values.max() < high
    values = values_of(TruncatedNormal(0, 1, low, high))
    assert low <= values.min() < values.max() <= high


@pytest.mark.parametrize(
    ("distribution", "value"),
    [
        (Uniform(0.1, 0.1), 0.1),
        (Uniform(0, 0), 0),
        (Normal(0.1, 0), 0.1),
        (Normal(-0.0, 0), 0),
        (TruncatedNormal(0.1, 0, -2, 2), 0.1),
        (TruncatedNormal(5, 0, -2, 2), 2),
        (TruncatedNormal(0, 1, 0.1, 0.1), 0.1),
        (TruncatedNormal(0, 1e-300, 1, 2), 1),
    ],
)
def test_a_distribution_without_spread_is_a_constant(distribution, value):
    assert sample(distribution, 99).tobytes() == np.full(99, np.float32(value), float).tobytes()


@pytest.mark.parametrize(
    "other",
    [{"seed": 1}, {"name": "weighu"}, {"number": 1}]
    + [{"offset": lag} for lag in (1, 2, 3, 4, 4096, 2**32, 2**34, 2**63)],
    ids=str,
)
def test_neighbouring_keys_and_positions_are_independent(other):
    first, second = sample(Uniform(0, 16)), sample(Uniform(0, 16), **other)
    pairs = np.bincount(first.astype(int) * 16 + second.astype(int), minlength=256)
    assert stats.chisquare(pairs).pvalue > RARELY
    assert stats.pearsonr(sample(Normal(0, 1)), sample(Normal(0, 1), **other)).pvalue > RARELY


def test_one_position_of_many_tensors_is_a_fair_sample():
    firsts = [sample(Normal(0, 1), 1, name=f"layers.{i}.weight")[0] for i in range(3000)]
    assert stats.kstest(firsts, "norm").pvalue > RARELY


def test_erfinv_is_within_three_ulp(variant):
    sizes = [np.linspace(1e-6, 1, 50_001)[:-1], np.geomspace(1e-44, 0.5, 5000)]
    sizes = np.concatenate([*sizes, 1 - np.geomspace(2**-24, 0.5, 5000)]).astype(np.float32)
    values = np.stack([sizes, -sizes]).T
    exact = special.erfinv(values.astype(float))
    result = kernel.erfinv(values)
    assert result.dtype == np.float32
    assert (abs(result - exact) <= 3 * np.spacing(abs(exact).astype(np.float32))).all()


def test_erfinv_at_and_beyond_the_ends(variant):
    values = np.float32([1, -1, 0, -0.0, 1.0000001, -2, INF, np.nan] * 5)
    expected = np.float32([INF, -INF, 0, -0.0, np.nan, np.nan, np.nan, np.nan] * 5)
    assert kernel.erfinv(values).tobytes() == expected.tobytes()
    assert kernel.erfinv(np.zeros((), np.float32)).shape == ()
    assert kernel.erfinv(np.zeros((0, 3), np.float32)).shape == (0, 3)
