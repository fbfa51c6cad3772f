"""Reads and writes a recipe through sizes, strides and an offset, as views of a storage do."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Axis, Recipe, viewed_box
from hyperinit.core.recipes.kinds import Replay


class Geometry(NamedTuple):
    """Where a view's elements lie in a row-major recipe, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """One past the last element that it shows."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in pairs)

    def of(self, array: Array) -> Array:
        """The same view of a contiguous array."""
        strides = [stride * array.itemsize for stride in self.strides]
        return np.ndarray(self.shape, array.dtype, array, self.offset * array.itemsize, strides)

    def is_all_of(self, shape: Shape) -> bool:
        if self.offset or math.prod(self.shape) != math.prod(shape):
            return False
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


def read_strided(base: Recipe, view: Geometry) -> Recipe:
    if view.is_all_of(base.shape):
        return base if view.shape == base.shape else base.reshape(view.shape)
    if found := _as_window(base.shape, view):
        base_shape, shape, axes = found
        return base.reshape(base_shape).view(shape, axes).reshape(view.shape)
    return Replay(view.shape, base.dtype, "as_strided", view.of, [base])


def write_strided(base: Recipe, view: Geometry, values: Recipe) -> Recipe:
    """The base with a view of it replaced. Only its row-major order is kept, not its shape."""
    if view.is_all_of(base.shape):
        return values
    if found := _as_window(base.shape, view):
        base_shape, shape, axes = found
        region = viewed_box(axes, boxes.whole(shape))
        dims = {axis.dim: dim for dim, axis in enumerate(axes)}
        back = [Axis(0, 1, dims.get(dim)) for dim in range(len(shape))]
        patch = values.reshape(shape).view(boxes.shape_of(region), back)
        return base.reshape(base_shape).overwrite(region, patch)

    def assign(old: Array, new: Array) -> Array:
        view.of(old)[...] = new
        return old

    return Replay(base.shape, base.dtype, "as_strided", assign, [base, values])


def _as_window(base_shape: Shape, view: Geometry) -> tuple[Shape, Shape, list[Axis]] | None:
    """A shape for the base and one for the view, in which the view is a slice of the base."""
    merged, size = _merged(view), math.prod(base_shape)
    for each in (view, merged):
        for shape in (base_shape, _shape_from_strides(size, each), (size,)):
            if (axes := _axes(shape, each)) is not None:
                return shape, each.shape, axes
    return None


def _merged(view: Geometry) -> Geometry:
    """The view with neighbouring dimensions joined wherever their strides allow."""
    shape: list[int] = []
    strides: list[int] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if shape and strides[-1] == size * stride:
            shape[-1], strides[-1] = shape[-1] * size, stride
        elif size != 1:
            shape.append(size)
            strides.append(stride)
    return Geometry(tuple(shape), tuple(strides), view.offset)


def _shape_from_strides(size: int, view: Geometry) -> Shape:
    """The shape whose own strides are those of the view that divide each other."""
    chain = [size]
    for stride in sorted({s for n, s in zip(*view[:2], strict=True) if n > 1 and s > 1})[::-1]:
        if chain[-1] % stride == 0:
            chain.append(stride)
    return tuple(outer // inner for outer, inner in itertools.pairwise([*chain, 1]))


def _axes(shape: Shape, view: Geometry) -> list[Axis] | None:
    units = boxes.row_major_strides(shape)
    axes = [Axis(view.offset // unit % size) for size, unit in zip(shape, units, strict=True)]
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size == 1 or stride == 0:
            continue
        along = next((n for n, unit in enumerate(units) if unit <= stride and shape[n] > 1), None)
        if along is None or axes[along].dim is not None or stride % units[along]:
            return None
        axes[along] = Axis(axes[along].start, stride // units[along], dim)
        if axes[along].start + (size - 1) * axes[along].step >= shape[along]:
            return None
    return axes
