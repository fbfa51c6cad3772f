"""Puts a tensor together from the chunks that a distributed checkpoint holds."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from hyperinit.checkpoint.io.damage import damaged
from hyperinit.core.dtypes import DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.recipes.base import Mosaic, Piece, Recipe

MAX_CUT_DIMENSIONS = 6


def assemble(
    where: object, name: str, shape: Shape, dtype: DType, chunks: Sequence[tuple[Shape, Recipe]]
) -> Recipe:
    """The tensor that the chunks, each with its corner, must cover exactly once."""
    pieces = []
    for corner, recipe in chunks:
        if len(corner) != len(shape) or len(recipe.shape) != len(shape):
            raise damaged(where, f"a chunk of {name!r} has other dimensions than {shape}")
        if math.prod(recipe.shape):
            box = tuple(range(a, a + n) for a, n in zip(corner, recipe.shape, strict=True))
            if any(span.stop > size for span, size in zip(box, shape, strict=True)):
                raise damaged(where, f"a chunk of {name!r} lies outside its shape {shape}")
            pieces.append(Piece(box, recipe, boxes.whole(recipe.shape)))
    placed = [piece.box for piece in pieces]
    covered, size = sum(map(boxes.volume, placed)), math.prod(shape)
    if covered < size:
        raise damaged(where, f"chunks of {name!r} are missing: they cover {covered} of {size}")
    if len(pieces) == 1:
        return pieces[0].recipe
    cut = [dim for dim, size in enumerate(shape) if any(len(box[dim]) < size for box in placed)]
    if len(cut) > MAX_CUT_DIMENSIONS:
        raise damaged(where, f"{name!r} is cut along more than {MAX_CUT_DIMENSIONS} dimensions")
    if pieces and _corners(placed, cut) != _corners([boxes.whole(shape)], cut):
        raise damaged(where, f"chunks of {name!r} overlap")
    return Mosaic(shape, dtype, pieces)


def from_runs(shape: Shape, dtype: DType, runs: Sequence[Recipe]) -> Recipe:
    """The tensor whose elements, in row-major order, are those of flat runs laid end to end.

    Each run is cut at whole rows, so that a column shard of it is still read as one.
    """
    pieces, done = [], 0
    for run in runs:
        start = done
        for box in boxes.of_run(shape, start, start + run.shape[0]) if run.shape[0] else ():
            part = run.window((range(done - start, done - start + boxes.volume(box)),))
            local = boxes.shape_of(box)
            pieces.append(Piece(box, part.reshape(local), boxes.whole(local)))
            done += boxes.volume(box)
    return pieces[0].recipe if len(pieces) == 1 else Mosaic(shape, dtype, pieces)


def _corners(placed: Sequence[Box], dims: Sequence[int]) -> Counter[Shape]:
    """Count the corners of boxes with alternating signs.

    Running sums of these counts give how often each element is covered. So two sets of boxes
    cover alike exactly if their counts are equal, and no pair of boxes need be compared.
    """
    signs = [math.prod(each) for each in itertools.product((1, -1), repeat=len(dims))]
    counts: Counter[Shape] = Counter()
    for box in placed:
        corners = itertools.product(*((box[dim].start, box[dim].stop) for dim in dims))
        for corner, sign in zip(corners, signs, strict=True):
            counts[corner] += sign
    return counts
