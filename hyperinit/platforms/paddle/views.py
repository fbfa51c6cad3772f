"""Where one of Paddle's views lies in the storage that it shares."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.kinds import reinterpreted
from hyperinit.core.recipes.strided import Geometry, read_strided, write_strided
from hyperinit.platforms.paddle import arrays, internals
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
        if 0 not in shape and self.geometry.is_all_of(base.shape):
            return base.reshape(shape)  # It works without strided kernels, which NPUs turn off.
        return base.as_strided(shape, strides, offset * self.dtype.itemsize)

    def read(self, base: Recipe) -> Recipe:
        return read_strided(reinterpreted(base, self.dtype), self.geometry)

    def write(self, base: Recipe, patch: Recipe) -> Recipe:
        written = write_strided(reinterpreted(base, self.dtype), self.geometry, patch)
        return reinterpreted(written, base.dtype).reshape(base.shape)


class RealMemory:
    """How filled tensors come to share their memory again."""

    def view(self, base: Any, geometry: Geometry) -> Any:
        part = View(geometry, as_dtype(base.dtype)).of_tensor(base.detach())
        return part if internals.share_memory(part, base) else None  # Some devices copy.

    def values(self, tensor: Any) -> Array:
        return arrays.to_array(tensor)

    def assign(self, tensor: Any, source: Any) -> None:
        paddle.assign(source.detach().astype(tensor.dtype), tensor.detach())

    def rebind(self, tensor: Any, view: Any) -> None:
        internals.replace_data(tensor, view)
