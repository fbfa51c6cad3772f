"""Where one of Paddle's views lies in the memory that it shares."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hyperinit.core.boxes import Shape
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.strided import Geometry, read_strided, write_strided
from hyperinit.plugins import Recipe, Replay, as_dtype


class View(NamedTuple):
    geometry: Geometry
    dtype: DType

    @classmethod
    def of(cls, tensor: Any) -> View:
        dtype = as_dtype(tensor.dtype)
        strides = tuple(tensor.strides)[: tensor.ndim]
        return cls(Geometry(tuple(tensor.shape), strides, tensor.offset // dtype.itemsize), dtype)

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    def is_all_of(self, base: Recipe) -> bool:
        same = (self.shape, self.dtype) == (base.shape, base.dtype)
        return same and self.geometry.is_all_of(base.shape)

    def of_tensor(self, base: Any) -> Any:
        """This view of a real tensor that has its dtype."""
        shape, strides, offset = self.geometry
        return base.as_strided(shape, strides, offset * self.dtype.itemsize)

    def read(self, base: Recipe) -> Recipe:
        return read_strided(_reinterpreted(base, self.dtype), self.geometry)

    def write(self, base: Recipe, patch: Recipe) -> Recipe:
        written = write_strided(_reinterpreted(base, self.dtype), self.geometry, patch)
        return _reinterpreted(written, base.dtype).reshape(base.shape)


def _reinterpreted(recipe: Recipe, dtype: DType) -> Recipe:
    """The same bytes as another type."""
    if dtype == recipe.dtype:
        return recipe

    def run(values: Array) -> Array:
        return values.reshape(-1).view(dtype)

    size = int(np.prod(recipe.shape)) * recipe.dtype.itemsize // dtype.itemsize
    return Replay((size,), dtype, "view", run, [recipe])
