"""Where one of Paddle's views lies in the memory that it shares."""

from __future__ import annotations

from typing import Any, NamedTuple

from hyperinit.core.dtypes import DType
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.kinds import reinterpreted
from hyperinit.core.recipes.strided import Geometry, read_strided, write_strided
from hyperinit.plugins import Recipe, as_dtype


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
        return read_strided(reinterpreted(base, self.dtype), self.geometry)

    def write(self, base: Recipe, patch: Recipe) -> Recipe:
        written = write_strided(reinterpreted(base, self.dtype), self.geometry, patch)
        return reinterpreted(written, base.dtype).reshape(base.shape)
