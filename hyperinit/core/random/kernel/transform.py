"""The constants with which every kernel turns random words into a distribution's values."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.random.kernel.normal_table import NORMAL_TABLE
from hyperinit.core.random.kernel.tables import quantile_table
from hyperinit.core.random.stream import FLOAT32_MAX, Distribution, Normal, Uniform

# No word maps this many standard deviations out, so bounds beyond it truncate nothing.
_REACH = 7


class Transform(NamedTuple):
    """A value is ``clamp(y * scale + shift, low, high)``, all in float32.

    Without tables ``y`` is even on (-1, 1). With them it comes from ``upper`` for half of the
    words, and is the negative of what ``lower`` gives for the other half.
    """

    scale: float
    shift: float
    low: float
    high: float
    upper: Array | None = None
    lower: Array | None = None


@functools.lru_cache(maxsize=4096)
def transform_of(distribution: Distribution) -> Transform:
    if isinstance(distribution, Uniform):
        low, high = float(distribution.low), float(distribution.high)
        bounds = _inward(low, math.nextafter(high, -math.inf))
        return Transform(_single((high - low) / 2), _single((high + low) / 2), *bounds)
    mean, std = float(distribution.mean), float(distribution.std)
    if isinstance(distribution, Normal):
        return _normal(mean, std, -math.inf, math.inf)
    return _normal(mean, std, float(distribution.low), float(distribution.high))


def _normal(mean: float, std: float, low: float, high: float) -> Transform:
    # Measuring from the density's peak, in units of its spread, keeps narrow and remote windows
    # as accurate as any other.
    peak = min(max(mean, low), high)
    scale = min(std, high - low, std / abs(peak - mean) * std if peak != mean else math.inf)
    constants = (_single(scale), _single(peak), *_inward(low, high))
    if _single(scale) == 0:
        return Transform(*constants)
    slope, curvature = (peak - mean) / std * (scale / std), (scale / std) * (scale / std)
    low, high = (low - peak) / scale, (high - peak) / scale
    if low <= -_REACH and high >= _REACH:
        return Transform(*constants, NORMAL_TABLE, NORMAL_TABLE)
    upper = quantile_table(slope, curvature, low, high)
    # In a symmetric window this is the same object, which saves the kernels half of their work.
    lower = quantile_table(-slope, curvature, -high, -low)
    return Transform(*constants, upper, lower)


def _inward(low: float, last: float) -> tuple[float, float]:
    """The least and greatest float32 in [low, last]; if there is none, the nearest to ``low``."""
    low, last = max(low, -FLOAT32_MAX), min(last, FLOAT32_MAX)
    least, greatest = _single(low), _single(last)
    with np.errstate(under="ignore"):
        if least < low:
            least = _single(float(np.nextafter(np.float32(least), np.float32(np.inf))))
        if greatest > last:
            greatest = _single(float(np.nextafter(np.float32(greatest), np.float32(-np.inf))))
    return (least, greatest) if least <= greatest else (_single(low), _single(low))


def _single(value: float) -> float:
    """Round to float32. Adding zero removes a negative zero, on which clamps would disagree."""
    return float(np.float32(value)) + 0.0
