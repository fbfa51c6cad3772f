"""The operators that only rearrange a tensor, as steps from a storage to a view of it.

Each rule takes the tensor's shape and the operator's other arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.mindspore.records import Step
from hyperinit.platforms.mindspore.writes import indexing
from hyperinit.plugins import Recipe, RecipeError


def _hollow(shape: Shape) -> Any:
    """An array without memory, on which NumPy checks arguments and works out shapes."""
    return np.broadcast_to(np.uint8(0), shape)


def _listed(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(values[0] if values and isinstance(values[0], list | tuple) else values)


def _reshaped(shape: Shape) -> Step:
    return Step(lambda base: base.reshape(shape), lambda base, new: new.reshape(base.shape))


def _same(shape: Shape) -> Step:
    return _reshaped(shape)


def _reshape(shape: Shape, *sizes: Any) -> Step:
    return _reshaped(_hollow(shape).reshape(_listed(sizes)).shape)


def _expand_dims(shape: Shape, dim: int) -> Step:
    return _reshaped(np.expand_dims(_hollow(shape), dim).shape)


def _squeeze(shape: Shape, *axes: Any) -> Step:
    return _reshaped(np.squeeze(_hollow(shape), _listed(axes) or None).shape)


def _flatten(shape: Shape, start_dim: int = 0, end_dim: int = -1) -> Step:
    dims = range(len(shape))
    return _reshape(shape, *shape[: dims[start_dim]], -1, *shape[dims[end_dim] + 1 :])


def _permute(shape: Shape, *dims: Any) -> Step:
    listed = _listed(dims) or range(len(shape))[::-1]
    _hollow(shape).transpose(listed)
    order = [dim % len(shape) for dim in listed]
    back = np.argsort(order).tolist()
    return Step(lambda base: base.transpose(order), lambda _, new: new.transpose(back))


def _swap(shape: Shape, dim0: int, dim1: int) -> Step:
    order = list(range(len(shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(shape, order)


def _broadcast(shape: Shape, *sizes: Any) -> Step:
    listed = _listed(sizes)
    target = tuple(shape[d] if n == -1 else n for d, n in enumerate(listed, -len(listed)))
    np.broadcast_to(_hollow(shape), target)
    return Step(lambda base: base.broadcast(target), refuse_write)


def _along(shape: Shape, dim: int, index: int | slice) -> Step:
    return indexing((*(slice(None),) * range(len(shape))[dim], index))


def _narrow(shape: Shape, dim: int, start: int, length: int) -> Step:
    first = range(shape[dim])[start]
    if not 0 <= length <= shape[dim] - first:
        raise ValueError(length)
    return _along(shape, dim, slice(first, first + length))


def _split(shape: Shape, split_size: int | Sequence[int], dim: int = 0) -> list[Step]:
    if isinstance(split_size, int):
        starts = list(range(0, shape[dim], split_size))
    elif sum(split_size) == shape[dim]:
        starts = [0, *itertools.accumulate(split_size[:-1])]
    else:
        raise ValueError(split_size)
    return [_along(shape, dim, slice(*ends)) for ends in itertools.pairwise([*starts, None])]


def _chunk(shape: Shape, chunks: int, dim: int = 0) -> list[Step]:
    return _split(shape, -(-shape[dim] // chunks), dim)


def _unbind(shape: Shape, dim: int = 0) -> list[Step]:
    return [_along(shape, dim, index) for index in range(shape[dim])]


def refuse_write(base: Recipe, new: Recipe) -> Recipe:
    raise RecipeError(
        "A write through this kind of view of a deferred tensor cannot be recorded. Write "
        "through an index, as in tensor[2:4] = value, or use set_data."
    )


# By the operator's name, less the suffixes "View" and "Ext".
RULES: dict[str, Callable[..., Step | list[Step]]] = {
    "StopGradient": _same,
    "Contiguous": _same,
    "Reshape": _reshape,
    "ExpandDims": _expand_dims,
    "Squeeze": _squeeze,
    "Flatten": _flatten,
    "Transpose": _permute,
    "T": _permute,
    "TransposeExt": _swap,
    "BroadcastTo": _broadcast,
    "SelectExt": _along,
    "Narrow": _narrow,
    "SplitTensor": _split,
    "SplitWithSize": _split,
    "Chunk": _chunk,
    "UnstackExt": _unbind,
}


def rule_for(name: str) -> Callable[..., Step | list[Step]] | None:
    name = name.removesuffix("View")
    return RULES.get(name) or RULES.get(name.removesuffix("Ext"))
