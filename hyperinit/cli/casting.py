"""``convert --dtype`` and ``--dequantize``: which tensors are cast, and what the cast loses."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from hyperinit.checkpoint.stored.scales import dequantized
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of
from hyperinit.core.dtypes import FLOAT32, Array, DType, is_floating
from hyperinit.core.errors import listing, warn
from hyperinit.core.layout.boxes import Box
from hyperinit.core.recipes.base import Context, Recipe, walk

# What FP8, GPTQ, AWQ, bitsandbytes, compressed-tensors and MLX keep beside quantised weights.
_SCALE = re.compile(r"scale|absmax|quant_map|zero_?point|zeros$|biases$|\bSCB$")


class _Converted(Recipe):
    """A stored tensor in another dtype, which notices finite values that become infinite."""

    def __init__(self, base: Recipe, dtype: DType) -> None:
        super().__init__(base.shape, dtype, base)
        self.base = base
        self.narrows = not np.can_cast(base.dtype, dtype)
        self.overflowed = False

    def fill(self, box: Box, out: Array, context: Context) -> None:
        self.base.fill(box, out, context)
        if self.narrows and not self.overflowed and _has_non_finite(out):
            with np.errstate(invalid="ignore"):
                finite = np.isfinite(self.base.compute(context, box))
                self.overflowed = bool(np.any(np.isinf(out) & finite))


def _has_non_finite(values: Array) -> bool:
    """By the bits, since NumPy is slow to test 16-bit floats."""
    unsigned = np.dtype(f"u{values.itemsize}")
    infinity = np.array(np.inf, values.dtype).view(unsigned)
    return bool((values.view(unsigned) & infinity).max() == infinity)


def cast_floats(
    sources: Mapping[str, Recipe], dtype: DType, in_float32: Collection[str]
) -> dict[str, Recipe]:
    """Cast floating tensors, except float8 and the scales of quantised weights."""
    goals = {name: FLOAT32 if name in in_float32 else dtype for name in sources}
    floats = {n: s for n, s in sources.items() if is_floating(s.dtype) and s.dtype != goals[n]}
    quantised = any(map(_may_be_quantised, sources.values()))
    kept = {
        name: source
        for name, source in floats.items()
        if source.dtype.itemsize == 1 or (quantised and _SCALE.search(name))
    }
    if kept:
        warn(
            f"Not cast to {dtype.name}, as they look like quantised weights or their scales: "
            f"{listing(kept, 4)}."
        )
    return {**sources, **{n: _Converted(s, goals[n]) for n, s in floats.items()}, **kept}


def dequantize(
    tensors: Mapping[str, StoredTensor], dtype: DType | None
) -> Mapping[str, StoredTensor]:
    """By default into the dtype of most other floats. The same mapping, if none is quantised."""
    result = dequantized(tensors)
    new = {name for name, tensor in result.items() if tensor is not tensors.get(name)}
    if not new:
        warn("--dequantize changes nothing: no tensor is float8 beside a scale, or MXFP4.")
        return tensors
    if dtype is None:
        dtype = commonest_float(recipe_of(result[name]) for name in result if name not in new)
    for name in new:
        result[name] = StoredTensor(
            _Converted(recipe_of(result[name]), dtype), saver_of(result[name])
        )
    return result


def commonest_float(recipes: Iterable[Recipe]) -> DType:
    """By the number of elements, and of 16 bits or more."""
    counts = Counter[DType]()
    for recipe in recipes:
        if is_floating(recipe.dtype) and recipe.dtype.itemsize > 1:
            counts[recipe.dtype] += math.prod(recipe.shape)
    return max(counts, key=counts.__getitem__, default=FLOAT32)


def _may_be_quantised(source: Recipe) -> bool:
    if is_floating(source.dtype):
        return source.dtype.itemsize == 1
    return source.dtype.kind in "iu" and source.dtype.itemsize < 8 and len(source.shape) > 0


def warn_of_overflow(sources: Mapping[str, Recipe]) -> None:
    """Once all of the sources have been read."""
    lost = [
        name
        for name, source in sources.items()
        if any(isinstance(each, _Converted) and each.overflowed for each in walk(source))
    ]
    if lost:
        warn(
            f"Values of {listing(lost)} are too large for {sources[lost[0]].dtype.name}, and "
            "became infinite. Unless those are masks, convert again with a wider --dtype."
        )
