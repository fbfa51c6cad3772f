"""Puts a tensor together from the chunks that a distributed checkpoint holds."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.ranges import InFile
from hyperinit.core.dtypes import DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.box_index import BoxIndex
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.recipes.base import Axis, Mosaic, Piece, Recipe, viewed_box

MAX_CUT_DIMENSIONS = 6


class Tiling:
    """Where a tensor's chunks lie, each given by its corner and shape. They must cover it once."""

    def __init__(
        self, where: object, name: str, shape: Shape, chunks: Iterable[tuple[Shape, Shape]]
    ) -> None:
        self.shape = shape
        self.boxes: dict[int, Box] = {}  # by the chunk's number, without empty ones
        for number, (corner, sizes) in enumerate(chunks):
            if len(corner) != len(shape) or len(sizes) != len(shape):
                raise damaged(where, f"a chunk of {name!r} has other dimensions than {shape}")
            if math.prod(sizes):
                box = tuple(range(a, a + n) for a, n in zip(corner, sizes, strict=True))
                if any(span.stop > size for span, size in zip(box, shape, strict=True)):
                    raise damaged(where, f"a chunk of {name!r} lies outside its shape {shape}")
                self.boxes[number] = box
        placed = list(self.boxes.values())
        covered, size = sum(map(boxes.volume, placed)), math.prod(shape)
        if covered < size:
            raise damaged(where, f"chunks of {name!r} are missing: they cover {covered} of {size}")
        cut = [dim for dim, size in enumerate(shape) if any(len(b[dim]) < size for b in placed)]
        if len(cut) > MAX_CUT_DIMENSIONS:
            raise damaged(where, f"{name!r} is cut along more than {MAX_CUT_DIMENSIONS} dimensions")
        if placed[1:] and _corners(placed, cut) != _corners([boxes.whole(shape)], cut):
            raise damaged(where, f"chunks of {name!r} overlap")

    @cached_property
    def _index(self) -> BoxIndex:
        index = BoxIndex()
        for number, box in self.boxes.items():
            index.add(number, box)
        return index

    def near(self, box: Box) -> list[int]:
        """The numbers of the chunks that meet a box, and perhaps of their neighbours."""
        return sorted(number for group in self._index.near(box) for number in group)


class Chunks(Mosaic):
    """Ranges of files, each made by ``chunk`` when it is first needed: a rank skips the others'."""

    def __init__(self, tiling: Tiling, dtype: DType, chunk: Callable[[int], InFile]) -> None:
        Recipe.__init__(self, tiling.shape, dtype)
        self.external = True
        self._tiling, self._chunk = tiling, chunk
        self._made: dict[int, Piece] = {}

    def _piece(self, number: int) -> Piece:
        if number not in self._made:
            recipe, box = self._chunk(number), self._tiling.boxes[number]
            self._made.setdefault(number, Piece(box, recipe, boxes.whole(recipe.shape)))
        return self._made[number]

    def _near(self, box: Box) -> Sequence[Piece]:
        return list(map(self._piece, self._tiling.near(box)))

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        return list(map(self._piece, self._tiling.boxes))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape)))

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        seen = viewed_box(axes, boxes.whole(shape))
        if boxes.shape_of(seen) == self.shape:
            return Recipe.view(self, shape, axes)
        # Without the other chunks, which whatever walks the view would otherwise make.
        return Mosaic(self.shape, self.dtype, self._near(seen)).view(shape, axes)


def assemble(
    where: object, name: str, shape: Shape, dtype: DType, chunks: Sequence[tuple[Shape, Recipe]]
) -> Recipe:
    """The tensor that the chunks, each with its corner, must cover exactly once."""
    tiling = Tiling(where, name, shape, ((corner, recipe.shape) for corner, recipe in chunks))
    pieces = [
        Piece(box, chunks[number][1], boxes.whole(boxes.shape_of(box)))
        for number, box in tiling.boxes.items()
    ]
    return pieces[0].recipe if len(pieces) == 1 else Mosaic(shape, dtype, pieces)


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
