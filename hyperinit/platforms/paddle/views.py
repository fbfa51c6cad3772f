"""Reads and writes a recipe through one of Paddle's strided views."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperinit.core import boxes
from hyperinit.core.boxes import Box, Shape
from hyperinit.core.dtypes import Array, DType
from hyperinit.plugins import Recipe, Replay, as_dtype


@dataclass(frozen=True)
class View:
    """Where a tensor lies in its memory. Strides and the offset count elements."""

    shape: Shape
    dtype: DType
    strides: Shape
    offset: int

    @classmethod
    def of(cls, tensor: Any) -> View:
        dtype = as_dtype(tensor.dtype)
        strides = tuple(tensor.strides)[: tensor.ndim]
        return cls(tuple(tensor.shape), dtype, strides, tensor.offset // dtype.itemsize)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == boxes.row_major_strides(self.shape)

    def is_all_of(self, base: Recipe) -> bool:
        return (self.shape, self.dtype) == (base.shape, base.dtype) and self.is_contiguous

    def of_tensor(self, base: Any) -> Any:
        """This view of a real, contiguous tensor with its dtype."""
        return base.as_strided(self.shape, self.strides, self.offset * self.dtype.itemsize)

    def read(self, base: Recipe) -> Recipe:
        if (region := self._region(base)) is None:
            return Replay(self.shape, self.dtype, "view", self._of_array, [base])
        shape, box, order = region
        return base.reshape(shape).window(box).transpose(order).reshape(self.shape)

    def write(self, base: Recipe, patch: Recipe) -> Recipe:
        if (region := self._region(base)) is None:
            return Replay(base.shape, base.dtype, "view", self._written, [base, patch])
        shape, box, order = region
        patch = patch.reshape(tuple(len(box[dim]) for dim in order))
        patch = patch.transpose([order.index(dim) for dim in range(len(order))])
        return base.reshape(shape).overwrite(box, patch).reshape(base.shape)

    def _region(self, base: Recipe) -> tuple[Shape, Box, list[int]] | None:
        """The view as a box of the base in some shape, and the order of that box's dimensions."""
        steps = [
            (step, size) for step, size in zip(self.strides, self.shape, strict=True) if size > 1
        ]
        if self.dtype != base.dtype or 0 in self.shape or any(step <= 0 for step, _ in steps):
            return None
        total = math.prod(base.shape)
        if found := self._box_in(base.shape, steps):
            return base.shape, *found
        if self.is_contiguous:
            return (total,), (range(self.offset, self.offset + math.prod(self.shape)),), [0]
        levels = list(itertools.pairwise(sorted({total, 1, *(s for s, _ in steps)}, reverse=True)))
        if any(outer % inner for outer, inner in levels):
            return None
        shape = tuple(outer // inner for outer, inner in levels)
        return (shape, *found) if (found := self._box_in(shape, steps)) else None

    def _box_in(self, shape: Shape, steps: list[tuple[int, int]]) -> tuple[Box, list[int]] | None:
        strides = boxes.row_major_strides(shape)
        corner = [self.offset // stride % size for stride, size in zip(strides, shape, strict=True)]
        box, order = [range(start, start + 1) for start in corner], []
        for step, size in steps:
            dim = next((d for d, each in enumerate(strides) if each <= step and shape[d] > 1), None)
            if dim is None or dim in order or step % strides[dim]:
                return None
            skip = step // strides[dim]
            box[dim] = range(corner[dim], corner[dim] + skip * (size - 1) + 1, skip)
            if box[dim].stop > shape[dim]:
                return None
            order.append(dim)
        return tuple(box), order + [dim for dim in range(len(shape)) if dim not in order]

    def _of_array(self, base: Array) -> Array:
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, base, self.offset * size, strides)

    def _written(self, base: Array, patch: Array) -> Array:
        base = base.copy()
        self._of_array(base)[...] = patch
        return base
