"""The base class of recipes, and the recipes that only rearrange others. All are immutable.

A draw is a recipe, and so is a tensor in a checkpoint.
"""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.box_index import BoxIndex
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random.stream import Key

# The most elements that a recipe holds in one temporary array. It fits a core's cache.
SCRATCH = 1 << 17
_FEW_PIECES = 16  # Up to here, looking at each is quicker than an index.
_NOT_WORTH_CUTTING = 256  # elements


@dataclass
class Context:
    """What filling one tensor needs beside its recipe."""

    keys: Mapping[int, Key] = field(default_factory=dict)  # by the draw's serial number
    replayed: dict[Recipe, Array] = field(default_factory=dict)
    # Recent results of arithmetic, which can reach a value by many paths. For one thread only.
    recent: dict[tuple[Recipe, Box], Array] | None = None
    reads: list[int] = field(default_factory=list)  # the bytes of each read from a file


class Axis(NamedTuple):
    """How a view runs over one dimension of its base: along its own ``dim``, or not at all."""

    start: int
    step: int = 1
    dim: int | None = None


class Recipe(ABC):
    """A tensor whose values are computed or read on demand."""

    portable = True  # False: the framework computes it whole
    random = False
    external = False  # It reads a checkpoint.
    unknown = False  # It was made from a tensor without a recipe.
    from_portable = True  # All that it was made from is portable.

    def __init__(self, shape: Sequence[int], dtype: DType, *inputs: Recipe) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self._inputs = inputs
        for recipe in inputs:
            self.random |= recipe.random
            self.external |= recipe.external
            self.unknown |= recipe.unknown
            self.from_portable &= recipe.portable and recipe.from_portable

    @abstractmethod
    def fill(self, box: Box, out: Array, context: Context) -> None:
        """Write a non-empty box into ``out``, which has its shape but any strides and dtype."""

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return self._inputs

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from slowest to fastest, as the recipe is cheapest to traverse."""
        return tuple(range(len(self.shape)))

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        """The boxes of its inputs that filling a non-empty box asks for."""
        return ((recipe, boxes.whole(recipe.shape)) for recipe in self.inputs)

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        """Slice, permute and broadcast. ``axes`` has an entry for each of our dimensions."""
        unmoved = all(
            size == 1 or axis == (0, 1, dim)
            for dim, (axis, size) in enumerate(zip(axes, self.shape, strict=True))
        )
        return self if unmoved and shape == self.shape else View(self, shape, axes)

    def reshape(self, shape: Shape) -> Recipe:
        """The same elements in row-major order."""
        ours = [dim for dim, size in enumerate(self.shape) if size != 1]
        theirs = [dim for dim, size in enumerate(shape) if size != 1]
        if [self.shape[dim] for dim in ours] != [shape[dim] for dim in theirs]:
            return Reshape(self, shape)
        moved = dict(zip(ours, theirs, strict=True))
        return self.view(shape, [Axis(0, 1, moved.get(dim)) for dim in range(len(self.shape))])

    def window(self, box: Box) -> Recipe:
        axes = [Axis(span.start, span.step, dim) for dim, span in enumerate(box)]
        return self.view(boxes.shape_of(box), axes)

    def transpose(self, order: Sequence[int]) -> Recipe:
        shape = tuple(self.shape[dim] for dim in order)
        return self.view(shape, [Axis(0, 1, order.index(dim)) for dim in range(len(shape))])

    def broadcast(self, shape: Shape) -> Recipe:
        if shape == self.shape:
            return self
        axes = [
            Axis(0, 1, dim if size == shape[dim] else None)
            for dim, size in enumerate(self.shape, len(shape) - len(self.shape))
        ]
        return self.view(shape, axes)

    def overwrite(self, region: Box, patch: Recipe) -> Recipe:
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

    def __deepcopy__(self, memo: dict[int, Any]) -> Recipe:
        return self  # Copies of a model share its draws, and so start equal.


class Elementwise(Recipe):
    """A recipe whose every element comes from the same element of its inputs."""

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        return ((recipe, box) for recipe in self.inputs)


def walk(root: Recipe, follow: Callable[[Recipe], bool] = bool) -> list[Recipe]:
    """The recipe and all that it depends on, each once, and each after its inputs.

    The walk leaves out the inputs that it is not to ``follow``.
    """
    found: dict[Recipe, None] = {}
    stack = [(root, iter(root.inputs))]
    while stack:
        recipe, inputs = stack[-1]
        pending = next((each for each in inputs if each not in found and follow(each)), None)
        if pending is None:
            found[recipe] = None
            stack.pop()
        else:
            stack.append((pending, iter(pending.inputs)))
    return list(found)


def reaching(root: Recipe) -> list[Recipe]:
    """The recipe and those that filling it would use: not what a slice leaves out, say."""
    found = {(root, boxes.whole(root.shape)): None}
    stack = list(found) if root.inputs else []
    while stack:
        recipe, box = stack.pop()
        for need in recipe.needs(box) if boxes.volume(box) else ():
            if need not in found:
                found[need] = None
                stack.append(need)
    return list(dict.fromkeys(recipe for recipe, _ in found))


def viewed_box(axes: Sequence[Axis], box: Box) -> Box:
    """The box of its base that a box of a view shows."""
    spans = (range(1) if axis.dim is None else box[axis.dim] for axis in axes)
    return tuple(
        range(start + step * span.start, start + step * span.stop, step * span.step)
        for (start, step, _), span in zip(axes, spans, strict=True)
    )


class View(Recipe):
    """Part of a recipe, in any order of dimensions. Dimensions that no axis names repeat it."""

    def __init__(self, base: Recipe, shape: Shape, axes: Sequence[Axis]) -> None:
        super().__init__(shape, base.dtype, base)
        self.base, self.axes = base, tuple(axes)

    @property
    def order(self) -> tuple[int, ...]:
        named = [d for axis in self.base.order if (d := self.axes[axis].dim) is not None]
        return (*(dim for dim in range(len(self.shape)) if dim not in named), *named)

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        def through(ours: Axis) -> Axis:
            start, step, dim = Axis(0) if ours.dim is None else axes[ours.dim]
            return Axis(ours.start + ours.step * start, ours.step * step, dim)

        return self.base.view(shape, [through(axis) for axis in self.axes])

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        return [(self.base, viewed_box(self.axes, box))]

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


class _Run(NamedTuple):
    """The elements that span a box, in one group of dimensions that a reshape maps to another."""

    old_dims: list[int]
    new_dims: list[int]
    first: int
    length: int
    strides: Shape  # of the box in it


class Reshape(Recipe):
    """A recipe in another shape. A box is cut out of the runs of elements that span it."""

    def __init__(self, base: Recipe, shape: Shape) -> None:
        super().__init__(shape, base.dtype, base)
        self.base = base

    def reshape(self, shape: Shape) -> Recipe:
        return self.base.reshape(shape)

    def _runs(self, box: Box) -> list[_Run]:
        runs = []
        for old, new in boxes.regrouped(self.base.shape, self.shape):
            part = tuple(box[dim] for dim in new)
            first, strides = boxes.positions(tuple(self.shape[dim] for dim in new), part)
            last = sum((len(span) - 1) * step for span, step in zip(part, strides, strict=True))
            runs.append(_Run(old, new, first, last + 1, strides))
        return runs

    def _parts(self, runs: Sequence[_Run]) -> Iterator[tuple[Box, Box]]:
        """The base's boxes that make up the runs, each with its place along every run."""
        cuts = []
        for run in runs:
            shape = tuple(self.base.shape[dim] for dim in run.old_dims)
            parts = list(boxes.of_run(shape, run.first, run.first + run.length))
            ends = itertools.pairwise(itertools.accumulate([0, *map(boxes.volume, parts)]))
            cuts.append(list(zip(parts, itertools.starmap(range, ends), strict=True)))
        for chosen in itertools.product(*cuts):
            spans = (span for part, _ in chosen for span in part)
            box = tuple(next(spans) if size > 1 else range(1) for size in self.base.shape)
            yield box, tuple(place for _, place in chosen)

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        # Whole rows: which draws reach a tensor numbers them, and so decides a seed's weights.
        first, strides = boxes.positions(self.shape, box)
        last = first + sum((len(span) - 1) * step for span, step in zip(box, strides, strict=True))
        return ((self.base, part) for part in boxes.of_run(self.base.shape, first, last + 1))

    def fill(self, box: Box, out: Array, context: Context) -> None:
        runs = self._runs(box)
        if (dim := self._dim_to_halve(out.shape, runs)) is not None:
            for half in boxes.halves(out.shape, dim):
                self.fill(boxes.compose(box, half), out[boxes.index_of(half)], context)
            return
        spanned = np.empty([run.length for run in runs], out.dtype)
        for part, place in self._parts(runs):
            self.base.fill(
                part, spanned[boxes.index_of(place)].reshape(boxes.shape_of(part)), context
            )
        strides = [0] * out.ndim
        for run, unit in zip(runs, spanned.strides, strict=True):
            for dim, step in zip(run.new_dims, run.strides, strict=True):
                strides[dim] = step * unit
        out[...] = np.ndarray(out.shape, out.dtype, spanned, 0, strides)

    def _dim_to_halve(self, shape: Shape, runs: Sequence[_Run]) -> int | None:
        """Where to cut a box whose runs take too much memory, or would read a file in vain."""
        spanned = math.prod(run.length for run in runs)
        dims = [dim for dim, size in enumerate(shape) if size > 1]
        if self.external and spanned > _NOT_WORTH_CUTTING:
            for run in runs:
                if 16 * run.length > 17 * math.prod(shape[dim] for dim in run.new_dims):
                    return next(dim for dim in run.new_dims if shape[dim] > 1)
        return dims[0] if spanned > SCRATCH * (16 if self.external else 1) else None


class Piece(NamedTuple):
    """The ``box`` of a mosaic, which shows the box ``inner`` of ``recipe``."""

    box: Box
    recipe: Recipe
    inner: Box


class Mosaic(Recipe):
    """Disjoint pieces of other recipes that together cover a tensor."""

    def __init__(self, shape: Shape, dtype: DType, pieces: Sequence[Piece]) -> None:
        super().__init__(shape, dtype, *(piece.recipe for piece in pieces))
        self._pieces = pieces

    @property
    def pieces(self) -> Sequence[Piece]:
        return self._pieces

    @property
    def inputs(self) -> tuple[Recipe, ...]:
        return tuple(dict.fromkeys(piece.recipe for piece in self.pieces))

    @property
    def order(self) -> tuple[int, ...]:
        return self.pieces[0].recipe.order if self.pieces else super().order

    @cached_property
    def _index(self) -> BoxIndex:
        index = BoxIndex()
        for number, piece in enumerate(self.pieces):
            if all(piece.box):
                index.add(number, piece.box)
        return index

    def _near(self, box: Box) -> Sequence[Piece]:
        """In order, all pieces that meet a box, and perhaps others."""
        pieces = self.pieces
        if len(pieces) <= _FEW_PIECES:
            return pieces
        return [pieces[n] for n in sorted(n for group in self._index.near(box) for n in group)]

    def pieces_in(self, box: Box) -> Iterator[Piece]:
        """The pieces cut down to a box, and counted from its corner."""
        if box == boxes.whole(self.shape):
            yield from (piece for piece in self.pieces if all(piece.box))
            return
        for place, recipe, inner in self._near(box):
            if (common := boxes.intersect(box, place)) is not None:
                if common != place:
                    inner = boxes.compose(inner, boxes.within(place, common))
                yield Piece(boxes.within(box, common), recipe, inner)

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        return ((piece.recipe, piece.inner) for piece in self.pieces_in(box))

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        seen = viewed_box(axes, boxes.whole(shape))
        first = next(self.pieces_in(seen), None)
        if (
            first
            and first.recipe.dtype == self.dtype
            and first.box == boxes.whole(boxes.shape_of(seen))
        ):
            return _view_of(first.recipe, first.inner, shape, axes)
        return super().view(shape, axes)

    def map(self, change: Callable[[Recipe], Recipe]) -> Mosaic:
        """The same arrangement of other recipes."""
        changed = {recipe: change(recipe) for recipe in self.inputs}
        pieces = [piece._replace(recipe=changed[piece.recipe]) for piece in self.pieces]
        return Mosaic(self.shape, self.dtype, pieces)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        for piece in self.pieces_in(box):
            piece.recipe.fill(piece.inner, out[boxes.index_of(piece.box)], context)


class _Writes:
    """The regions of a chain of writes, which all its links share."""

    def __init__(self, floor: Recipe) -> None:
        self.floor = floor  # what the first write went to
        self.links: list[weakref.ref[Overwritten]] = []
        self.regions = BoxIndex()


class Overwritten(Mosaic):
    """A write to a region. A chain of them is cheap to extend, and becomes pieces when needed."""

    def __init__(self, base: Recipe, region: Box, patch: Recipe) -> None:
        Recipe.__init__(self, base.shape, base.dtype, base, patch)
        self.base, self.region, self.patch = base, region, patch
        self._writes: _Writes = _Writes(base)
        if isinstance(base, Overwritten) and base._writes.links[-1]() is base:
            self._writes = base._writes
        self._number = len(self._writes.links)
        self._writes.links.append(weakref.ref(self))
        self._writes.regions.add(self._number, region)

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        pieces: list[Piece] = []
        numbers, uncovered = itertools.count(1), BoxIndex()
        left = {0: boxes.whole(self.shape)}
        uncovered.add(0, left[0])
        layer: Recipe = self
        while left and isinstance(layer, Overwritten):
            near = [item for group in uncovered.near(layer.region) for item in group.items()]
            for number, box in near:
                if (shown := boxes.intersect(box, layer.region)) is not None:
                    pieces.append(Piece(shown, layer.patch, boxes.within(layer.region, shown)))
                    uncovered.remove(number, left.pop(number))
                    for rest, new in zip(boxes.subtract(box, shown), numbers, strict=False):
                        left[new] = rest
                        uncovered.add(new, rest)
            layer = layer.base
        return [*(Piece(box, layer, box) for box in left.values()), *reversed(pieces)]

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        # Without `pieces`, since a loop that reads and writes rows would cut them at every step.
        seen = viewed_box(axes, boxes.whole(shape))
        layer: Recipe = self
        while isinstance(layer, Overwritten):
            if last := layer._last_write_to(seen):
                if boxes.intersect(seen, last.region) != seen:
                    return Recipe.view(last, shape, axes)
                return _view_of(last.patch, boxes.within(last.region, seen), shape, axes)
            layer = layer._writes.floor
        return layer.view(shape, axes)

    def _last_write_to(self, box: Box) -> Overwritten | None:
        if boxes.intersect(box, self.region) is not None:
            return self
        last = -1
        for group in self._writes.regions.near(box):
            earlier = (n for n in reversed(group) if n < self._number)
            last = max(last, next((n for n in earlier if boxes.intersect(box, group[n])), -1))
        return self._writes.links[last]() if last >= 0 else None


def _view_of(recipe: Recipe, seen: Box, shape: Shape, axes: Sequence[Axis]) -> Recipe:
    """A view with the dimensions of ``axes`` that shows the box ``seen``."""
    pairs = zip(seen, axes, strict=True)
    return recipe.view(shape, [Axis(span.start, span.step, axis.dim) for span, axis in pairs])
