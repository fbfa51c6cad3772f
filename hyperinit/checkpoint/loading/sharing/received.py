"""Serves the reads of recipes from the bytes that have arrived."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import FileRange, Lazy, extent
from hyperinit.core.dtypes import Array
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import Context, Recipe

_PIECE_BYTES = 2 << 20  # What lies in several runs is joined, and no more than this at once.


class Need(NamedTuple):
    """The bytes of a file from the first element of a box to its last."""

    file: CheckpointPath
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def need_of(place: FileRange, box: Box) -> Need:
    part = place.window(box)
    assert isinstance(part, FileRange)
    size = extent(part.shape, part.strides, part.dtype.itemsize)
    return Need(part.file, part.offset, part.offset + size)


def needs_of(root: Recipe, box: Box) -> list[Need]:
    """What filling a box reads."""
    found, seen, stack = [], set(), [(root, box)]
    while stack:
        recipe, box = step = stack.pop()
        if recipe.external and step not in seen and boxes.volume(box):
            seen.add(step)
            if isinstance(recipe, FileRange):
                found.append(need_of(recipe, box))
            stack += [(recipe.resolve(), box)] if isinstance(recipe, Lazy) else recipe.needs(box)
    return found


def identity_of(file: CheckpointPath) -> str:
    """Equal on two ranks only if they have opened one version of one file."""
    return hashlib.sha256(ascii((str(file), file.size, file._version)).encode()).hexdigest()[:32]


class Arrived(NamedTuple):
    start: int
    data: Array


class Received:
    """One file, of which some runs are in memory. The rest is read from the file itself."""

    def __init__(self, runs: Sequence[Arrived], reads: list[int]) -> None:
        self._runs, self._reads = runs, reads

    def fill(self, place: FileRange, box: Box, out: Array) -> bool:
        """Fill a box of a range, unless none of its bytes have arrived."""
        need = need_of(place, box)
        following = self._following(need.start)
        if following == len(self._runs) or self._runs[following].start >= need.stop:
            return False
        if need.size > _PIECE_BYTES and out.size > 1:
            for half in halves(place, box):
                inner, part = boxes.compose(box, half), out[boxes.index_of(half)]
                if not self.fill(place, inner, part):
                    place.fill(inner, part, Context(reads=self._reads))
            return True
        strides = [span.step * stride for span, stride in zip(box, place.strides, strict=True)]
        kernel.convert(np.ndarray(out.shape, place.dtype, self._bytes(need), 0, strides), out)
        return True

    def _following(self, offset: int) -> int:
        """The first run that ends after an offset."""
        return bisect.bisect(self._runs, offset, key=lambda run: run.start + len(run.data))

    def _bytes(self, need: Need) -> Array:
        parts, offset = [], need.start
        while offset < need.stop:
            following = self._following(offset)
            run = self._runs[following] if following < len(self._runs) else None
            if run and run.start <= offset:
                parts.append(run.data[offset - run.start : need.stop - run.start])
            else:
                stop = min(run.start, need.stop) if run else need.stop
                parts.append(np.frombuffer(need.file.read(offset, stop - offset), np.uint8))
                self._reads.append(stop - offset)
            offset += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def halves(recipe: Recipe, box: Box) -> tuple[Box, Box]:
    """The two parts of a box that lie furthest apart in their file, counted within the box."""
    return boxes.halves(boxes.shape_of(box), next(d for d in recipe.order if len(box[d]) > 1))
