"""Views: how a tensor reads its storage, and what becomes of the storage when it is written.

Each operator's rule takes the tensor's shape and the operator's other arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperinit.core.layout.boxes import Shape, regrouped, row_major_strides
from hyperinit.core.recipes.base import View
from hyperinit.core.recipes.indexing import read_index, write_index
from hyperinit.core.recipes.strided import Geometry, write_strided
from hyperinit.plugins import Recipe, RecipeError, Replay, Unwritten


class Step(NamedTuple):
    """The way from a tensor to a view of it."""

    read: Callable[[Recipe], Recipe]
    write: Callable[[Recipe, Recipe], Recipe]  # the tensor, after its view was overwritten

    def then(self, step: Step) -> Step:
        return Step(
            lambda base: step.read(self.read(base)),
            lambda base, new: self.write(base, step.write(self.read(base), new)),
        )


class _Strided(Replay):
    def __init__(self, base: Recipe, geometry: Geometry) -> None:
        super().__init__(geometry.shape, base.dtype, "view", geometry.of, [base])
        self.geometry = geometry


def strided(geometry: Geometry) -> Step:
    """A view that has no rule, from where MindSpore put it in a contiguous tensor."""

    def write(base: Recipe, new: Recipe) -> Recipe:
        return write_strided(base, geometry, new).reshape(base.shape)

    repeats = any(size > 1 and not step for size, step in zip(*geometry[:2], strict=True))
    return Step(lambda base: _Strided(base, geometry), _refuse_write if repeats else write)


def indexing(index: Any) -> Step:
    return Step(lambda base: read_index(base, index), lambda b, new: write_index(b, index, new))


def geometry_of(shape: Shape, view: Step | None) -> Geometry | None:
    """Where a view lies in a contiguous tensor, or ``None`` if no strides can show it."""
    return _located(view.read(Unwritten(shape, "uint8")) if view else Unwritten(shape, "uint8"))


def _located(recipe: Recipe) -> Geometry | None:
    if not recipe.inputs or 0 in recipe.shape:
        return Geometry(recipe.shape, row_major_strides(recipe.shape))
    if (base := _located(recipe.inputs[0])) is None:
        return None
    if isinstance(recipe, View):
        pairs = list(zip(recipe.axes, base.strides, strict=True))
        steps = {axis.dim: axis.step * stride for axis, stride in pairs}
        offset = base.offset + sum(axis.start * stride for axis, stride in pairs)
        return Geometry(
            recipe.shape, tuple(steps.get(d, 0) for d in range(len(recipe.shape))), offset
        )
    if isinstance(recipe, _Strided):
        return _nested(recipe.geometry, base)
    strides = [0] * len(recipe.shape)
    for old, new in regrouped(base.shape, recipe.shape):
        step = base.strides[old[-1]]
        if any(
            base.strides[a] != base.strides[b] * base.shape[b] for a, b in itertools.pairwise(old)
        ):
            return None
        for dim in reversed(new):
            strides[dim], step = step, step * recipe.shape[dim]
    return Geometry(recipe.shape, tuple(strides), base.offset)


def _nested(inner: Geometry, outer: Geometry) -> Geometry:
    def position(element: int) -> int:
        index = np.unravel_index(element % outer.size, outer.shape)
        return outer.offset + int(np.dot(index, outer.strides))

    offset = position(inner.offset)
    strides = (position(inner.offset + stride) - offset for stride in inner.strides)
    return Geometry(inner.shape, tuple(max(stride, 0) for stride in strides), offset)


def _hollow(shape: Shape) -> Any:
    """An array without memory, on which NumPy checks arguments and works out shapes."""
    return np.broadcast_to(np.uint8(0), shape)


def _listed(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(values[0] if values and isinstance(values[0], list | tuple) else values)


def _reshaped(shape: Shape) -> Step:
    return Step(lambda base: base.reshape(shape), lambda base, new: new.reshape(base.shape))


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
    return Step(lambda base: base.broadcast(target), _refuse_write)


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


def _refuse_write(base: Recipe, new: Recipe) -> Recipe:
    raise RecipeError(
        "A write through this kind of view of a deferred tensor cannot be recorded. Write "
        "through an index, as in tensor[2:4] = value, or use set_data."
    )


READ_ONLY = Step(lambda base: base, _refuse_write)

# By the operator's name, less the suffixes "View" and "Ext".
_RULES: dict[str, Callable[..., Step | list[Step]]] = {
    "StopGradient": _reshaped,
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
    return _RULES.get(name) or _RULES.get(name.removesuffix("Ext"))
