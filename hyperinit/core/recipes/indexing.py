"""Reads and writes a recipe by a basic Python index, with NumPy's rules."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from hyperinit.core.errors import HyperinitError, UsageError
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Axis, Recipe, viewed_box
from hyperinit.core.recipes.kinds import Constant, cast


class BadIndexError(HyperinitError, IndexError):
    """An index does not fit a tensor, or is of a kind that cannot be followed lazily."""


def is_basic(index: object) -> bool:
    """Whether an index holds only integers, slices with a positive step, ``None`` and ``...``."""
    return all(map(_is_basic_entry, _entries(index)))


def read_index(recipe: Recipe, index: object) -> Recipe:
    """``recipe[index]``."""
    return recipe.view(*_resolve(recipe.shape, index))


def write_index(recipe: Recipe, index: object, value: Recipe | complex) -> Recipe:
    """The recipe after ``recipe[index] = value``. The value is cast and broadcast."""
    shape, axes = _resolve(recipe.shape, index)
    patch = value if isinstance(value, Recipe) else Constant((), recipe.dtype, value)
    spare = max(len(patch.shape) - len(shape), 0)
    sizes = zip(reversed(patch.shape), reversed((*(1,) * spare, *shape)), strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise UsageError(f"Cannot write shape {patch.shape} to a region of shape {shape}.")
    region = viewed_box(axes, boxes.whole(shape))
    if not boxes.volume(region):
        return recipe
    patch = cast(patch, recipe.dtype).reshape(patch.shape[spare:]).broadcast(shape)
    return recipe.overwrite(region, patch.reshape(boxes.shape_of(region)))


def _entries(index: object) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_integer(entry: object) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def _is_basic_entry(entry: object) -> bool:
    if isinstance(entry, slice):
        given = [part for part in (entry.start, entry.stop, entry.step) if part is not None]
        return all(map(_is_integer, given)) and (entry.step is None or entry.step > 0)
    return entry is None or entry is ... or _is_integer(entry)


def _resolve(shape: Shape, index: object) -> tuple[Shape, list[Axis]]:
    """The shape that an index gives, and how it runs over each dimension of the tensor."""
    if not is_basic(index):
        raise BadIndexError(
            f"Cannot follow the index {index!r} lazily. Use integers, slices with a positive "
            "step, None and '...'."
        )
    entries = list(_entries(index))
    if ... not in entries:
        entries.append(...)
    skipped = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if skipped < 0 or entries.count(...) > 1:
        raise BadIndexError(f"The index {index!r} has too many entries for shape {shape}.")
    gap = entries.index(...)
    entries[gap : gap + 1] = [slice(None)] * skipped

    sizes: list[int] = []
    axes: list[Axis] = []
    for entry in entries:
        if entry is None:
            sizes.append(1)
            continue
        size = shape[len(axes)]
        if isinstance(entry, slice):
            span = range(size)[entry]
            axes.append(Axis(span.start, span.step if len(span) > 1 else 1, len(sizes)))
            sizes.append(len(span))
        elif -size <= entry < size:
            axes.append(Axis(operator.index(entry) % size))
        else:
            raise BadIndexError(
                f"Index {entry} is outside dimension {len(axes)} of a tensor of shape {shape}."
            )
    return tuple(sizes), axes
