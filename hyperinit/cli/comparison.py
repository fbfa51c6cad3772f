"""Compares the values of two tensors of one shape and any dtypes, a slab at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context, Recipe

_SLAB_BYTES = 8 << 20  # read at once
_RUN = 1 << 15  # elements that are worked on at once, within a core's cache


@dataclass
class Comparison:
    differing: int = 0  # elements beyond the tolerance
    non_finite: int = 0  # those of them where a NaN or an infinity meets something else
    largest: float = 0.0  # among finite pairs, within the tolerance or not


def compare(
    a: Recipe, b: Recipe, rtol: float, atol: float, advance: Callable[[int], None]
) -> Comparison:
    """Elements agree if ``|a - b| <= atol + rtol * |b|``, or are both NaN or the same infinity."""
    found = Comparison()
    limit = _SLAB_BYTES // max(a.dtype.itemsize, b.dtype.itemsize)
    for box in boxes.slabs(a.shape, limit, a.order):
        first, second = (source.compute(Context(), box).reshape(-1) for source in (a, b))
        if a.dtype != b.dtype or not np.array_equal(first.view(np.uint8), second.view(np.uint8)):
            with np.errstate(all="ignore"):
                for at in range(0, first.size, _RUN):
                    _tally(found, first[at : at + _RUN], second[at : at + _RUN], rtol, atol)
        advance(first.nbytes + second.nbytes)
    return found


def _tally(found: Comparison, first: Array, second: Array, rtol: float, atol: float) -> None:
    (a, a_rest), (b, b_rest) = _exactly(first), _exactly(second)
    distance = np.abs((a - b) + (a_rest - b_rest))
    if not np.isfinite(distance.max()):
        finite = np.isfinite(a) & np.isfinite(b)
        clashes = int(np.count_nonzero(~finite & ~(_same(a.real, b.real) & _same(a.imag, b.imag))))
        found.differing += clashes
        found.non_finite += clashes
        # Two finite numbers can lie further apart than the largest one.
        distance, b = np.minimum(distance[finite], sys.float_info.max), b[finite]
    found.differing += int(np.count_nonzero(distance > (atol + rtol * np.abs(b) if rtol else atol)))
    found.largest = max(found.largest, float(distance.max(initial=0)))


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def _exactly(values: Array) -> tuple[Array, Array | float]:
    """The nearest doubles, and what they lack: a 64-bit integer does not fit into one."""
    nearest = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8:
        return nearest, 0.0
    low = values & values.dtype.type(0xFFFFFFFF)
    return nearest, ((values - low).astype(np.float64) - nearest) + low.astype(np.float64)
