"""Runs a library's NumPy code on stored tensors, without reading them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hyperinit.checkpoint.stored.tensors import StoredTensor, concat


class LazyArray:
    """A stored tensor that NumPy's functions can cut, join and permute. Others raise TypeError."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self.shape, self.ndim = stored, stored.shape, len(stored.shape)

    def __getitem__(self, index: Any) -> LazyArray:
        return LazyArray(self.stored[index])

    def reshape(self, *shape: Any) -> LazyArray:
        return LazyArray(self.stored.reshape(*shape))

    def transpose(self, *axes: Any) -> LazyArray:
        return LazyArray(self.stored.transpose(*axes))

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        return _MOVES[function](*args, **kwargs) if function in _MOVES else NotImplemented


def _split(array: LazyArray, count: int, axis: int = 0) -> list[LazyArray]:
    size, rest = divmod(array.shape[axis], count)
    if rest:
        raise ValueError(f"dimension {axis} of {array.shape} does not divide into {count} parts")
    before = [slice(None)] * (axis % array.ndim)
    return [array[(*before, slice(n * size, (n + 1) * size))] for n in range(count)]


_MOVES: dict[object, Callable[..., Any]] = {
    np.concatenate: lambda arrays, axis=0: LazyArray(concat([a.stored for a in arrays], axis)),
    np.reshape: LazyArray.reshape,
    np.split: _split,
    np.transpose: LazyArray.transpose,
}
