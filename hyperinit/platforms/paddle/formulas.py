"""The operations whose results are portable recipes.

A formula takes an operation's arguments, with recipes for tensors. It returns the recipe of the
result, or ``None`` to leave the call to Paddle: to replay it later, or to refuse it now.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from hyperinit.core.dtypes import BFLOAT16, is_floating
from hyperinit.core.recipes import indexing
from hyperinit.core.recipes.joining import concatenated_if_alike
from hyperinit.core.recipes.kinds import Operation
from hyperinit.platforms.paddle import arrays
from hyperinit.platforms.paddle.arrays import numpy_dtype
from hyperinit.plugins import (
    Draw,
    Normal,
    Pointwise,
    Recipe,
    TruncatedNormal,
    Uniform,
    Unwritten,
    cast,
)

Formula = Callable[..., Recipe | None]


def _plain(shape: Any, *numbers: Any) -> bool:
    """Whether a shape and some numbers are given as such, and not as tensors."""
    sizes = isinstance(shape, list | tuple) and all(
        isinstance(n, int | np.integer) and n >= 0 for n in shape
    )
    return sizes and all(isinstance(number, Real) for number in numbers)


def _drawn(shape: Any, dtype: Any, seed: int, kind: Any, *settings: Any) -> Recipe | None:
    if seed or not _plain(shape, *settings) or not is_floating(numpy_dtype(dtype)):
        return None
    return Draw(tuple(map(int, shape)), numpy_dtype(dtype), kind(*map(float, settings)))


def _filled(shape: Any, value: Any, dtype: Any, *_: Any) -> Recipe | None:
    if not _plain(shape, value):
        return None
    return arrays.constant(tuple(map(int, shape)), numpy_dtype(dtype), value)


def _empty(shape: Any, dtype: Any, *_: Any) -> Recipe | None:
    return Unwritten(tuple(map(int, shape)), numpy_dtype(dtype)) if _plain(shape) else None


def _pointwise(operation: Operation, *operands: Any) -> Recipe | None:
    """For random floats only: all else must have the very bits that Paddle computes."""
    recipes = [each for each in operands if isinstance(each, Recipe)]
    if not all(isinstance(each, Recipe | Real) for each in operands):
        return None
    if not any(recipe.random for recipe in recipes) or not is_floating(recipes[0].dtype):
        return None
    if any(recipe.dtype != recipes[0].dtype for recipe in recipes):
        return None
    return Pointwise(operation, *operands)


def _chain(x: Recipe, *steps: tuple[Operation, Any, Any]) -> Recipe | None:
    """Apply each operation with its operand, unless that is the one which changes nothing."""
    result: Recipe | None = x if x.random and is_floating(x.dtype) else None
    for operation, operand, neutral in steps:
        if result and not (isinstance(operand, Real) and operand == neutral):
            result = _pointwise(operation, result, operand)
    return result


def _scale(x: Recipe, factor: Any, bias: Any, bias_last: bool) -> Recipe | None:
    steps: list[tuple[Operation, Any, Any]] = [("mul", factor, 1), ("add", bias, 0)]
    return _chain(x, *(steps if bias_last else steps[::-1]))


def _clip(x: Recipe, low: Any, high: Any) -> Recipe | None:
    widest = float(np.finfo("float32").max)  # Paddle's way to say that there is no bound.
    return _chain(x, ("max", low, -widest), ("min", high, widest))


def _cast(x: Recipe, dtype: Any) -> Recipe | None:
    dtype = numpy_dtype(dtype)
    return cast(x, dtype) if x.random and is_floating(x.dtype) and is_floating(dtype) else None


def _copy(target: Recipe, source: Any, *_: Any) -> Recipe | None:
    if isinstance(source, np.ndarray):
        values = source.view(BFLOAT16) if source.dtype == np.uint16 else source
        source = arrays.recipe_of_values(np.array(values, order="C"))
    fits = isinstance(source, Recipe) and source.shape == target.shape
    return source if fits and source.dtype == target.dtype else None


def _set_item(target: Recipe, index: Any, value: Any) -> Recipe | None:
    if isinstance(value, Real):
        value = arrays.constant((), target.dtype, value)
    elif isinstance(value, np.ndarray) and value.dtype == target.dtype:
        value = arrays.recipe_of_values(np.array(value, order="C"))
    if indexing.is_basic(index) and isinstance(value, Recipe) and value.dtype == target.dtype:
        return indexing.write_index(target, index, value)
    return None


def _concat(parts: list[Recipe], axis: Any) -> Recipe | None:
    return concatenated_if_alike(parts, axis) if isinstance(axis, int) else None


def _stack(parts: list[Recipe], axis: int) -> Recipe | None:
    shape = parts[0].shape
    if not -len(shape) - 1 <= axis <= len(shape) or any(part.shape != shape for part in parts):
        return None
    axis %= len(shape) + 1
    return _concat([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def _reversed(operation: Operation, x: Recipe, other: Any) -> Recipe | None:
    return _pointwise(operation, other, x)


_BINARY: dict[str, Operation] = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}

_ALSO_IN_PLACE: dict[str, Formula] = {
    "add": partial(_pointwise, "add"),
    "subtract": partial(_pointwise, "sub"),
    "multiply": partial(_pointwise, "mul"),
    "divide": partial(_pointwise, "div"),
    "erfinv": partial(_pointwise, "erfinv"),
    "scale": _scale,
    "clip": _clip,
    "cast": _cast,
}

# By the names of Paddle's operators and tensor methods. Those in place end in one underscore.
ELEMENTWISE: dict[str, Formula] = {
    **_ALSO_IN_PLACE,
    **{f"{name}_": formula for name, formula in _ALSO_IN_PLACE.items()},
    **{f"__{name}__": partial(_pointwise, each) for name, each in _BINARY.items()},
    **{f"__r{name}__": partial(_reversed, each) for name, each in _BINARY.items()},
    "maximum": partial(_pointwise, "max"),
    "minimum": partial(_pointwise, "min"),
}

FORMULAS: dict[str, Formula] = {
    **ELEMENTWISE,
    "empty": _empty,
    "empty_like": lambda x, dtype, *_: _empty(x.shape, dtype),
    "full": _filled,
    "full_": lambda x, *settings: _filled(*settings),
    "full_like": lambda x, value, dtype, *_: _filled(x.shape, value, dtype),
    "fill_": lambda x, value: _filled(x.shape, value, x.dtype),
    "gaussian": lambda shape, mean, std, seed, dtype, _: _drawn(
        shape, dtype, seed, Normal, mean, std
    ),
    "gaussian_inplace_": lambda x, mean, std, seed: _drawn(
        x.shape, x.dtype, seed, Normal, mean, std
    ),
    "uniform": lambda shape, dtype, low, high, seed, _: _drawn(
        shape, dtype, seed, Uniform, low, high
    ),
    "uniform_inplace_": lambda x, low, high, seed, diagonal, *_: _drawn(
        x.shape, x.dtype, seed or diagonal, Uniform, low, high
    ),
    "truncated_gaussian_random": lambda shape, mean, std, seed, low, high, dtype, _: _drawn(
        shape, dtype, seed, TruncatedNormal, mean, std, low, high
    ),
    "assign": lambda x: x,
    "clone": lambda x: x,
    "_copy_to": lambda x, *_: x,
    "assign_out_": lambda source, target: source,
    "copy_": _copy,
    "set_tensor": _copy,
    "set_value": _copy,
    "_setitem_dygraph": _set_item,
    "concat": _concat,
    "stack": _stack,
}
