"""Lays stored values over others, adds them to others, and compares them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperinit.checkpoint.io.ranges import FileRange
from hyperinit.core.dtypes import FLOAT32, Array, DType, is_floating
from hyperinit.core.errors import UsageError
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import SCRATCH, Context, Elementwise, Mosaic, Piece, Recipe, View
from hyperinit.core.recipes.joining import Spans, joined
from hyperinit.core.recipes.kinds import Unknown

_COMPARED_AT_ONCE = 1 << 20  # elements
_SAMPLED_ROWS, _SAMPLED_LENGTH = 8, 4096


def overlaid(shard: Recipe, stored: Recipe, spans: Spans) -> Recipe:
    """A rank's shard, with whatever a stored tensor of another size has for its ``spans``."""
    for box, place in joined(spans):
        if (common := boxes.intersect(box, boxes.whole(stored.shape))) is not None:
            region = boxes.compose(place, boxes.within(box, common))
            shard = shard.overwrite(region, stored.window(common))
    return shard


def add(base: Array, difference: Array, out: Array) -> None:
    """Floats are added in at least float32, and rounded once."""
    wide = [FLOAT32 if is_floating(a.dtype) and a.itemsize < 4 else a.dtype for a in (base, out)]
    dtype = np.result_type(*wide, *([difference.dtype] if difference.itemsize > 4 else []))
    with np.errstate(all="ignore"):
        kernel.convert(np.asarray(base.astype(dtype) + difference.astype(dtype)), out)


class Sum(Elementwise):
    """Weights and a difference of the same shape, added."""

    def __init__(self, base: Recipe, difference: Recipe) -> None:
        super().__init__(base.shape, base.dtype, base, difference)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        base, difference = self.inputs
        # The difference is read in one go, since each read may be a request to a server.
        values = difference.compute(context, box)
        for slab in boxes.slabs(out.shape, SCRATCH):
            index = boxes.index_of(slab)
            add(base.compute(context, boxes.compose(box, slab)), values[index], out[index])


class HeldPart(Mosaic):
    """A distributed tensor, of which this process has only the given spans."""

    def __init__(self, shape: Sequence[int], local: Recipe, spans: Spans) -> None:
        pieces = [Piece(box, local, place) for box, place in joined(spans)]
        super().__init__(tuple(shape), local.dtype, pieces)
        self.spans = spans

    def fill(self, box: Box, out: Array, context: Context) -> None:
        if sum(boxes.volume(piece.box) for piece in self.pieces_in(box)) < out.size:
            raise UsageError("This process lacks parts of a distributed tensor. Gather it first.")
        super().fill(box, out, context)

    def covers(self, spans: Spans) -> bool:
        return not all(spans) or all(
            any(run.start <= span.start and span.stop <= run.stop for run in held)
            for held, wanted in zip(self.spans, spans, strict=True)
            for span in wanted
        )


class Opaque(Unknown):
    """A framework's tensor that only another of its kind can take, such as a quantised one."""

    def __init__(self, tensor: Any, shape: Shape, dtype: DType) -> None:
        reason = (
            f"is a {type(tensor).__name__}, which keeps its values in a form of its own. "
            "Dequantise it, or load it into a real model that was quantised in the same way."
        )
        super().__init__(shape, dtype, reason)
        self.tensor = tensor


def sample_of(shape: Shape) -> Spans:
    """A few rows from all over a tensor, or the starts of those that are long."""
    if not shape:
        return []
    rows = range(0, shape[0], max(shape[0] // _SAMPLED_ROWS, 1))
    start = next(boxes.slabs(shape[1:], _SAMPLED_LENGTH), boxes.whole(shape[1:]))
    return [[range(row, row + 1) for row in rows], *([span] for span in start)]


def same_values(first: Recipe, second: Recipe, context: Context | None = None) -> bool:
    """Compare bit for bit, a slab at a time. Of two dtypes, the narrower one counts."""
    if first.shape != second.shape:
        return False
    if same_bytes(first, second):
        return True
    dtype: DType = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    context = context or Context()
    return all(
        first.compute(context, box, dtype).tobytes()
        == second.compute(context, box, dtype).tobytes()
        for box in boxes.slabs(first.shape, _COMPARED_AT_ONCE, first.order)
    )


def same_bytes(first: Recipe, second: Recipe) -> bool:
    """Whether both are read from one place, so that nothing need be compared."""
    if first is second:
        return True
    return first.shape == second.shape and _whereabouts(first) == _whereabouts(second)


def _whereabouts(recipe: Recipe) -> object:
    if isinstance(recipe, FileRange):
        return str(recipe.file), recipe.offset, recipe.strides, recipe.dtype
    if isinstance(recipe, Mosaic):
        return [(piece.box, _whereabouts(piece.recipe), piece.inner) for piece in recipe.pieces]
    if isinstance(recipe, View):
        return _whereabouts(recipe.base), recipe.axes
    return recipe
