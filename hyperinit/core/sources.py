"""Sources: lazy tensors that can produce any box of themselves.

A recipe is a source, and so is a tensor in a checkpoint. This module holds the base class and
the sources that only rearrange others. All are immutable.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hyperinit.core import boxes
from hyperinit.core.boxes import Box, Shape
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.stream import Key

# The most elements that a source holds in one temporary array. It fits a core's cache.
SCRATCH = 1 << 17


@dataclass
class Context:
    """What filling one tensor needs beside its source."""

    keys: Mapping[int, Key] = field(default_factory=dict)  # by the draw's serial number
    replayed: dict[Source, Array] = field(default_factory=dict)
    reads: list[int] = field(default_factory=list)  # the bytes of each read from a file


class Axis(NamedTuple):
    """How a view runs over one dimension of its base: along its own ``dim``, or not at all."""

    start: int
    step: int = 1
    dim: int | None = None


class Source(ABC):
    """A tensor whose values are computed or read on demand."""

    portable = True  # False: the framework computes it whole

    def __init__(self, shape: Sequence[int], dtype: DType, *inputs: Source) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self._inputs = inputs
        self.random: bool = any(source.random for source in inputs)

    @abstractmethod
    def fill(self, box: Box, out: Array, context: Context) -> None:
        """Write a non-empty box into ``out``, which has its shape but any strides and dtype."""

    @property
    def inputs(self) -> tuple[Source, ...]:
        return self._inputs

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from slowest to fastest, as the source is cheapest to traverse."""
        return tuple(range(len(self.shape)))

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Source:
        """Slice, permute and broadcast. ``axes`` has an entry for each of our dimensions."""
        unmoved = all(
            size == 1 or axis == (0, 1, dim)
            for dim, (axis, size) in enumerate(zip(axes, self.shape, strict=True))
        )
        return self if unmoved and shape == self.shape else View(self, shape, axes)

    def reshape(self, shape: Shape) -> Source:
        """The same elements in row-major order."""
        ours = [dim for dim, size in enumerate(self.shape) if size != 1]
        theirs = [dim for dim, size in enumerate(shape) if size != 1]
        if [self.shape[dim] for dim in ours] != [shape[dim] for dim in theirs]:
            return Reshape(self, shape)
        moved = dict(zip(ours, theirs, strict=True))
        return self.view(shape, [Axis(0, 1, moved.get(dim)) for dim in range(len(self.shape))])

    def window(self, box: Box) -> Source:
        axes = [Axis(span.start, span.step, dim) for dim, span in enumerate(box)]
        return self.view(boxes.shape_of(box), axes)

    def transpose(self, order: Sequence[int]) -> Source:
        shape = tuple(self.shape[dim] for dim in order)
        return self.view(shape, [Axis(0, 1, order.index(dim)) for dim in range(len(shape))])

    def broadcast(self, shape: Shape) -> Source:
        axes = [
            Axis(0, 1, dim if size == shape[dim] else None)
            for dim, size in enumerate(self.shape, len(shape) - len(self.shape))
        ]
        return self.view(shape, axes)

    def overwrite(self, region: Box, patch: Source) -> Source:
        """This tensor with a region replaced by ``patch``, which has its shape and our dtype."""
        if patch.shape == self.shape:
            return patch
        return Overwritten(self, region, patch) if boxes.volume(region) else self

    def compute(
        self, context: Context, box: Box | None = None, dtype: DType | None = None
    ) -> Array:
        """A box, by default all of the tensor, as a new array."""
        box = boxes.whole(self.shape) if box is None else box
        out = np.empty(boxes.shape_of(box), self.dtype if dtype is None else dtype)
        if out.size:
            self.fill(box, out, context)
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> Source:
        return self  # Copies of a model share its draws, and so start equal.


def walk(root: Source) -> list[Source]:
    """The source and all that it depends on, each once, and each after its inputs."""
    found: dict[Source, None] = {}
    stack = [(root, iter(root.inputs))]
    while stack:
        source, inputs = stack[-1]
        pending = next((each for each in inputs if each not in found), None)
        if pending is None:
            found[source] = None
            stack.pop()
        else:
            stack.append((pending, iter(pending.inputs)))
    return list(found)


def viewed_box(axes: Sequence[Axis], box: Box) -> Box:
    """The box of its base that a box of a view shows."""
    spans = (range(1) if axis.dim is None else box[axis.dim] for axis in axes)
    return tuple(
        range(start + step * span.start, start + step * span.stop, step * span.step)
        for (start, step, _), span in zip(axes, spans, strict=True)
    )


class View(Source):
    """Part of a source, in any order of dimensions. Dimensions that no axis names repeat it."""

    def __init__(self, base: Source, shape: Shape, axes: Sequence[Axis]) -> None:
        super().__init__(shape, base.dtype, base)
        self.base, self.axes = base, tuple(axes)

    @property
    def order(self) -> tuple[int, ...]:
        named = [d for axis in self.base.order if (d := self.axes[axis].dim) is not None]
        return (*(dim for dim in range(len(self.shape)) if dim not in named), *named)

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Source:
        def through(ours: Axis) -> Axis:
            start, step, dim = Axis(0) if ours.dim is None else axes[ours.dim]
            return Axis(ours.start + ours.step * start, ours.step * step, dim)

        return self.base.view(shape, [through(axis) for axis in self.axes])

    def fill(self, box: Box, out: Array, context: Context) -> None:
        named = [axis.dim for axis in self.axes if axis.dim is not None]
        repeated = [dim for dim in range(out.ndim) if dim not in named]
        out = out.transpose(repeated + named)
        corner: tuple[Any, ...] = (*(0 for _ in repeated), ...)
        first = out[corner]
        as_base = first[(*(None if axis.dim is None else slice(None) for axis in self.axes), ...)]
        self.base.fill(viewed_box(self.axes, box), as_base, context)
        if first.size < out.size:
            out[...] = first.copy()


class Reshape(Source):
    """A source in another shape. A box is cut out of the run of elements that spans it."""

    def __init__(self, base: Source, shape: Shape) -> None:
        super().__init__(shape, base.dtype, base)
        self.base = base

    def reshape(self, shape: Shape) -> Source:
        return self.base.reshape(shape)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        first, strides = boxes.positions(self.shape, box)
        length = 1 + sum((size - 1) * step for size, step in zip(out.shape, strides, strict=True))
        if length > SCRATCH:
            for half in boxes.halves(out.shape):
                self.fill(boxes.compose(box, half), out[boxes.index_of(half)], context)
            return
        run, done = np.empty(length, out.dtype), 0
        for part in boxes.of_run(self.base.shape, first, first + length):
            size = boxes.volume(part)
            self.base.fill(part, run[done : done + size].reshape(boxes.shape_of(part)), context)
            done += size
        out[...] = np.ndarray(out.shape, run.dtype, run, 0, [s * run.itemsize for s in strides])


class Piece(NamedTuple):
    """The ``box`` of a mosaic, which shows the box ``inner`` of ``source``."""

    box: Box
    source: Source
    inner: Box


class Mosaic(Source):
    """Disjoint pieces of other sources that together cover a tensor."""

    def __init__(self, shape: Shape, dtype: DType, pieces: Sequence[Piece]) -> None:
        super().__init__(shape, dtype, *(piece.source for piece in pieces))
        self._pieces = pieces

    @property
    def pieces(self) -> Sequence[Piece]:
        return self._pieces

    @property
    def inputs(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(piece.source for piece in self.pieces))

    @property
    def order(self) -> tuple[int, ...]:
        return self.pieces[0].source.order if self.pieces else super().order

    def pieces_in(self, box: Box) -> Iterator[Piece]:
        """The pieces cut down to a box, and counted from its corner."""
        for piece in self.pieces:
            if (common := boxes.intersect(box, piece.box)) is not None:
                inner = boxes.compose(piece.inner, boxes.within(piece.box, common))
                yield Piece(boxes.within(box, common), piece.source, inner)

    def map(self, change: Callable[[Source], Source]) -> Mosaic:
        """The same arrangement of other sources."""
        changed = {source: change(source) for source in self.inputs}
        pieces = [piece._replace(source=changed[piece.source]) for piece in self.pieces]
        return Mosaic(self.shape, self.dtype, pieces)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        for piece in self.pieces_in(box):
            piece.source.fill(piece.inner, out[boxes.index_of(piece.box)], context)


class Overwritten(Mosaic):
    """A write to a region. A chain of them is cheap to extend, and becomes pieces when needed."""

    def __init__(self, base: Source, region: Box, patch: Source) -> None:
        Source.__init__(self, base.shape, base.dtype, base, patch)
        self.base, self.region, self.patch = base, region, patch

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        pieces: list[Piece] = []
        uncovered = [boxes.whole(self.shape)]
        layer: Source = self
        while uncovered and isinstance(layer, Overwritten):
            left: list[Box] = []
            for box in uncovered:
                if (shown := boxes.intersect(box, layer.region)) is None:
                    left.append(box)
                else:
                    pieces.append(Piece(shown, layer.patch, boxes.within(layer.region, shown)))
                    left += boxes.subtract(box, shown)
            uncovered, layer = left, layer.base
        return [*(Piece(box, layer, box) for box in uncovered), *reversed(pieces)]

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Source:
        # Looking past the writes that do not matter keeps their draws out of the view.
        seen = viewed_box(axes, boxes.whole(shape))
        layer: Source = self
        while isinstance(layer, Overwritten):
            shown = boxes.intersect(seen, layer.region)
            if shown == seen:
                inner = zip(boxes.within(layer.region, seen), axes, strict=True)
                return layer.patch.view(shape, [Axis(s.start, s.step, a.dim) for s, a in inner])
            if shown is not None:
                return Source.view(layer, shape, axes)
            layer = layer.base
        return layer.view(shape, axes)


Spans: TypeAlias = Sequence[Sequence[range]]


def joined(spans: Spans) -> Iterator[tuple[Box, Box]]:
    """Each box that runs of indices form, and its place once each dimension's runs are joined."""
    places = [
        [range(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *map(len, runs)]))]
        for runs in spans
    ]
    return zip(itertools.product(*spans), itertools.product(*places), strict=True)


def cut(source: Source, spans: Spans) -> Source:
    """The shard that holds the given runs of indices along each dimension."""
    shape = tuple(sum(map(len, runs)) for runs in spans)
    if shape == source.shape:
        return source
    if math.prod(map(len, spans)) == 1:
        return source.window(tuple(runs[0] for runs in spans))
    return Mosaic(shape, source.dtype, [Piece(place, source, box) for box, place in joined(spans)])
