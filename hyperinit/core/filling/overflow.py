"""Notices a cast that turns a finite value into infinity."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from hyperinit.core.dtypes import Array, DType, is_floating
from hyperinit.core.errors import listing, warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.boxes import Box
from hyperinit.core.recipes.base import Context, Recipe
from hyperinit.core.recipes.kinds import Draw

_BEYOND_ANY_DRAW = 1e30


def overflowed(recipe: Recipe, box: Box, filled: Array, context: Context) -> bool:
    """Whether a box lost a finite value as it was filled. Only a suspect box is computed again."""
    if recipe.dtype == filled.dtype or not is_floating(filled.dtype):
        return False
    largest = _largest(recipe.dtype)
    if isinstance(recipe, Draw):
        largest = min(largest, _BEYOND_ANY_DRAW)
    if largest <= _largest(filled.dtype) or _is_finite(filled):
        return False
    uncast = recipe.compute(replace(context, reads=[]), box)
    return bool(np.any(np.isfinite(uncast) & ~np.isfinite(filled)))


@functools.cache
def _largest(dtype: DType) -> float:
    if is_floating(dtype):
        return float(ml_dtypes.finfo(dtype.newbyteorder("=")).max)  # type: ignore[no-untyped-call]
    return float(np.iinfo(dtype).max) if dtype.kind in "iu" else 0.0


def _is_finite(values: Array) -> bool:
    if values.itemsize != 2:
        return bool(np.isfinite(values).all())
    # NumPy has no vector code for these floats. As integers, infinity and NaN are the largest.
    infinity = int(np.array(np.inf, values.dtype).view(np.uint16))
    if int(np.bitwise_or.reduce(values.view(np.uint16), None)) & infinity != infinity:
        return True  # One pass settles it for weights below 2, whose top exponent bit is clear.
    positive, negative = int(values.view(np.int16).max()), int(values.view(np.uint16).max())
    return positive < infinity and negative < infinity | 0x8000


def warn_of_overflow(targets: Sequence[Target]) -> None:
    if targets:
        first = targets[0]
        warn(
            f"Values of {listing(target.info.name for target in targets)} are too large for "
            f"{first.final_dtype}, and are no longer finite. Give such a tensor a wider type, "
            f"as in dtype={{{first.info.name!r}: 'float32'}}."
        )
