"""Which bytes of which files a recipe will read, and whether the system has them in memory."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from hyperinit.checkpoint.io.paths import CheckpointPath, LocalPath
from hyperinit.checkpoint.io.ranges import REQUEST_GAP_BYTES, FileRange, Lazy, extent, widest_gap
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.recipes.base import Recipe

Run: TypeAlias = tuple[int, int]  # where bytes start and stop in a file


class Need(NamedTuple):
    """The bytes of a box: from its first element to its last, and as `FileRange` requests them."""

    file: CheckpointPath
    start: int
    stop: int
    runs: list[Run]

    @property
    def size(self) -> int:
        return self.stop - self.start


def needs_of(root: Recipe, box: Box) -> list[Need]:
    """What filling a box reads."""
    found, seen, stack = [], set(), [(root, box)]
    while stack:
        recipe, box = step = stack.pop()
        if recipe.external and step not in seen and all(box):
            seen.add(step)
            if isinstance(recipe, FileRange):
                found.append(_need_of(recipe, box))
            elif isinstance(recipe, Lazy):
                stack.append((recipe.resolve(), box))
            else:
                stack += recipe.needs(box)
    return found


def _need_of(place: FileRange, box: Box) -> Need:
    start, size, dims = place.offset, place.dtype.itemsize, []
    for span, stride in zip(box, place.strides, strict=True):
        start += span.start * stride
        if len(span) > 1 and stride:
            size += (len(span) - 1) * span.step * stride
            dims.append((span.step * stride, len(span)))
    if size <= REQUEST_GAP_BYTES:
        return Need(place.file, start, start + size, [(start, start + size)])
    strides, shape = zip(*sorted(dims, reverse=True), strict=True)
    runs = list(_runs(start, shape, strides, place.dtype.itemsize))
    return Need(place.file, start, start + size, runs)


def _runs(start: int, shape: Shape, strides: Shape, itemsize: int) -> Iterator[Run]:
    if widest_gap(shape, strides) <= REQUEST_GAP_BYTES:
        yield start, start + extent(shape, strides, itemsize)
        return
    for row in range(shape[0]):
        yield from _runs(start + row * strides[0], shape[1:], strides[1:], itemsize)


def are_cached(recipes: Sequence[Recipe], sizes: Sequence[int]) -> bool:
    """Whether the system holds the local bytes that the recipes will read, by a few samples.

    The places are random, or the first rank of a node would fetch just those that the others try.
    """
    chance = random.Random()
    for recipe in chance.choices(recipes, sizes, k=8) if recipes else ():
        element = tuple(range(at, at + 1) for at in map(chance.randrange, recipe.shape))
        for need in needs_of(recipe, element)[:1]:
            offset = chance.randrange(*chance.choice(need.runs))
            if (local := need.file._local) and not _is_in_memory(local, offset):
                return False
    return True


def _is_in_memory(file: LocalPath, offset: int) -> bool:
    """By touching the page: ``mincore`` tells only a file's owner, and few know ``RWF_NOWAIT``."""
    if sys.platform != "linux":
        return True
    import resource

    if (page := file.map(offset, 1)) is None:
        return False
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    page.tobytes()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == before
