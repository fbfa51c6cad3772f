"""Maps shards out of their files instead of reading them."""

from __future__ import annotations

import bisect
import math

import numpy as np

from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.checkpoint.io.ranges import FileRange, Lazy, contiguous_bytes
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Axis, Mosaic, Recipe, View, viewed_box


class Mapper:
    """Copy-on-write mappings for one load: one for each file, since each holds a descriptor."""

    def __init__(self) -> None:
        self._files: dict[LocalPath, memoryview | None] = {}
        self._taken: dict[LocalPath, list[tuple[int, int]]] = {}

    def map(self, recipe: Recipe, dtype: DType) -> Array | None:
        """A writable array, if the recipe is one aligned, contiguous range of a local file."""
        size = math.prod(recipe.shape) * dtype.itemsize
        found = _single_range(recipe) if size else None
        if (
            found is None
            or (file := found.file._local) is None
            or found.dtype != dtype
            or found.offset % dtype.itemsize
            or contiguous_bytes(found.shape, found.strides, dtype.itemsize) != size
        ):
            return None
        if file not in self._files:
            self._files[file] = file.map(0, file.size, writable=True)
        pages = self._files[file]
        if pages is None or not self._take(file, found.offset, found.offset + size):
            return None
        return np.ndarray(recipe.shape, dtype, pages, found.offset)

    def _take(self, file: LocalPath, start: int, stop: int) -> bool:
        """No byte goes to two tensors, or a write to one would change the other."""
        taken = self._taken.setdefault(file, [])
        place = bisect.bisect(taken, (start, stop))
        if any(a < stop and start < b for a, b in taken[max(place - 1, 0) : place + 1]):
            return False
        taken.insert(place, (start, stop))
        return True


def _single_range(recipe: Recipe) -> FileRange | None:
    if isinstance(recipe, FileRange):
        return recipe
    view = recipe if isinstance(recipe, View) else _whole_view(recipe)
    base, axes = view.base, view.axes
    if isinstance(base, Lazy):
        return _single_range(base.resolve().view(view.shape, axes))
    if isinstance(base, Mosaic):
        pieces = list(base.pieces_in(viewed_box(axes, boxes.whole(view.shape))))
        if len(pieces) == 1:
            shown = pieces[0].recipe.window(pieces[0].inner)
            return _single_range(shown.view(view.shape, [Axis(0, 1, a.dim) for a in axes]))
    return None


def _whole_view(recipe: Recipe) -> View:
    return View(recipe, recipe.shape, [Axis(0, 1, dim) for dim in range(len(recipe.shape))])
