"""The loops over elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.kernel import reference
from hyperinit.core.kernel.transform import transform_of
from hyperinit.core.stream import Distribution, Key


def draw(
    distribution: Distribution, key: Key, out: Array, offset: int, strides: Sequence[int]
) -> None:
    """Give ``out[i, j, ...]`` the value at ``offset + i * strides[0] + j * strides[1] + ...``."""
    reference.draw(transform_of(distribution), key, out, offset, strides)


def erfinv(values: Array) -> Array:
    """The inverse error function in float32, with the same bits everywhere."""
    values = np.asarray(values, np.float32, order="C")
    out = np.empty_like(values)
    reference.erfinv(values.reshape(-1), out.reshape(-1))
    return out


def convert(values: Array, out: Array) -> None:
    """``out[...] = values``, rounding to nearest-even, and silent about overflow."""
    with np.errstate(all="ignore"):
        out[...] = values


def advise_huge_pages(array: Array) -> None:
    """Ask for huge pages under a contiguous array that is about to be written."""
