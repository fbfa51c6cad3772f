"""The recipes that turn quantised values and their scales into float32."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from hyperinit.core.dtypes import FLOAT32, Array, DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import SCRATCH, Context, Recipe

MXFP4_BLOCK = 32  # values that share a scale

_BYTES = np.arange(256, dtype=np.uint8)


class Scaled(Recipe):
    """Values of 8 bits, times the scale of the block that each lies in. The product is float32.

    ``block`` has a size for every dimension, and the last block of each may be short.
    """

    def __init__(self, codes: Recipe, scales: Recipe, block: Shape, shape: Shape) -> None:
        super().__init__(shape, FLOAT32, codes, scales)
        self._codes, self._scales, self._block = codes, scales, block

    @property
    def order(self) -> tuple[int, ...]:
        return self._codes.order

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        return (self._codes, self._codes_of(box)), (self._scales, _blocks_of(box, self._block))

    def fill(self, box: Box, out: Array, context: Context) -> None:
        # Each is read in one go, since a read may be a request to a server.
        codes = self._codes.compute(context, self._codes_of(box)).view(np.uint8)
        blocks = _blocks_of(box, self._block)
        scales = self._as_scales(self._scales.compute(context, blocks))
        for slab in boxes.slabs(out.shape, SCRATCH):
            factors = self._spread(scales, blocks, boxes.compose(box, slab))
            with np.errstate(all="ignore"):
                values = np.asarray(self._decoded(codes, box, slab) * factors)
            kernel.convert(values, out[boxes.index_of(slab)])

    def _spread(self, scales: Array, blocks: Box, box: Box) -> Array:
        """From the scales of ``blocks``, those of a box's values, in a shape that broadcasts."""
        own = _blocks_of(box, self._block)
        factors: Array = scales[boxes.index_of(boxes.within(blocks, own))]
        for dim in reversed(range(len(box))):  # The last is the slowest, so while there are few.
            if len(own[dim]) > 1:
                span = box[dim]
                places = np.arange(span.start, span.stop, span.step) // self._block[dim]
                factors = factors.take(places - own[dim].start, dim)
        return factors

    def _codes_of(self, box: Box) -> Box:
        return box

    def _as_scales(self, stored: Array) -> Array:
        return stored.astype(FLOAT32)

    def _decoded(self, codes: Array, box: Box, slab: Box) -> Array:
        # No code wraps, but a look-up without a check of bounds takes half the time.
        values = _values_of(self._codes.dtype).take(codes[boxes.index_of(slab)], mode="wrap")
        return np.asarray(values)


class Mxfp4(Scaled):
    """Two floats of 4 bits in each byte, the low half first, and scales that are powers of two."""

    def __init__(self, blocks: Recipe, scales: Recipe) -> None:
        *rows, count = scales.shape
        codes = blocks.reshape((*rows, count * MXFP4_BLOCK // 2))
        super().__init__(
            codes, scales, (*(1 for _ in rows), MXFP4_BLOCK), (*rows, count * MXFP4_BLOCK)
        )

    def _codes_of(self, box: Box) -> Box:
        return (*box[:-1], *_blocks_of(box[-1:], (2,)))

    def _as_scales(self, stored: Array) -> Array:
        return _values_of(np.dtype(ml_dtypes.float8_e8m0fnu)).take(stored.view(np.uint8))

    def _decoded(self, codes: Array, box: Box, slab: Box) -> Array:
        first, span = box[-1].start // 2, boxes.compose(box, slab)[-1]
        start, stop = span.start // 2, span[-1] // 2 + 1
        packed = codes[boxes.index_of((*slab[:-1], range(start - first, stop - first)))]
        values: Array = _pairs().take(packed, axis=0).reshape(*packed.shape[:-1], -1)
        return values[..., span.start % 2 : span[-1] + 1 - 2 * start : span.step]


def _blocks_of(box: Box, block: Shape) -> Box:
    return tuple(range(s[0] // size, s[-1] // size + 1) for s, size in zip(box, block, strict=True))


@functools.cache
def _values_of(dtype: DType) -> Array:
    """What each byte means. Looking that up is several times as fast as NumPy's cast."""
    with np.errstate(invalid="ignore"):
        return _BYTES.view(dtype).astype(FLOAT32)


@functools.cache
def _pairs() -> Array:
    values = _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(FLOAT32)
    return np.stack([values[_BYTES & 15], values[_BYTES >> 4]], axis=1)
