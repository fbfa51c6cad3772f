"""Records an operator that was given a deferred tensor. Deferred results are records."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mindspore import Tensor, ops

from hyperinit.core.dtypes import FLOAT32, DType, is_floating
from hyperinit.core.recipes.indexing import write_index
from hyperinit.core.recipes.joining import concatenated_if_alike
from hyperinit.core.recipes.kinds import Cast
from hyperinit.platforms.mindspore import draws, internals, replay, views, writes
from hyperinit.platforms.mindspore.arrays import is_fill_device, numpy_dtype
from hyperinit.platforms.mindspore.errors import cannot_move, still_deferred
from hyperinit.platforms.mindspore.innermost import recording
from hyperinit.platforms.mindspore.records import Record, recipe_of, record_of
from hyperinit.plugins import (
    Constant,
    Pointwise,
    Recipe,
    RecipeError,
    Unknown,
    Unwritten,
    cast,
)
from hyperinit.recording.arguments import leaves
from hyperinit.recording.replay import warn_of_draw_now

Operand = Recipe | float

_EMPTIED = (
    "was given new memory by to_empty(), and nothing wrote it. Leave that call out: materialize "
    "allocates."
)


def _scaled(operand: Operand, alpha: float) -> Operand:
    if alpha == 1:
        return operand
    return Pointwise("mul", operand, alpha) if isinstance(operand, Recipe) else operand * alpha


def _clamp(x: Recipe, min: Operand | None = None, max: Operand | None = None) -> Recipe:
    x = x if min is None else Pointwise("max", x, min)
    return x if max is None else Pointwise("min", x, max)


# The keys of both tables are operators' names less "Inplace", and less suffixes for overloads.
_POINTWISE: dict[str, Callable[..., Recipe]] = {
    "Add": lambda x, other, alpha=1: Pointwise("add", x, _scaled(other, alpha)),
    "Sub": lambda x, other, alpha=1: Pointwise("sub", x, _scaled(other, alpha)),
    "Mul": lambda x, other: Pointwise("mul", x, other),
    "Div": lambda x, other: Pointwise("div", x, other),
    "RealDiv": lambda x, other: Pointwise("div", x, other),
    "Neg": lambda x: Pointwise("mul", x, -1),
    "Maximum": lambda x, other: Pointwise("max", x, other),
    "Minimum": lambda x, other: Pointwise("min", x, other),
    "Clamp": _clamp,
    "Erfinv": lambda x: Pointwise("erfinv", x),
}


def _copied(old: Recipe, src: Any, non_blocking: bool = False) -> Recipe:
    return write_index(old, ..., writes.as_recipe(src, old))


_OVERWRITES: dict[str, Callable[..., Recipe]] = {
    "": _copied,  # Assign
    "Copy": _copied,
    "Fill": lambda old, value: _copied(old, value),
    "Zero": partial(_copied, src=0),
}
_LIKE = {"ZerosLike": 0, "OnesLike": 1}


def _stem(name: str) -> str:
    return re.sub(r"^(Inplace|Assign)|(s|Ext|Scalar|Tensor)$", "", name)


def operate(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    in_place, primitive = name.startswith("Inplace"), None
    if isinstance(args[0], ops.Primitive):  # The older way to call: primitive, name, arguments.
        primitive = args[0]
        in_place = internals.has_effect(primitive, "mem")
        if in_place and not name.startswith(("Assign", "Scatter", "Inplace")):
            raise _unrecordable(name) if recording() else _first_deferred(args, kwargs)
        function, args = partial(_call_primitive, function, primitive, in_place), args[2]
    random = draws.is_random(name, primitive)
    if in_place and (target := record_of(args[0])):
        change = (
            partial(_redrawn, name, args, kwargs)
            if random
            else partial(_changed, name, function, args[1:], kwargs)
        )
        writes.write(target, change, args[1:], kwargs)
        return args[0]
    results = None if in_place else _by_formula(name, primitive, args, kwargs)
    if results is None:
        if not recording():
            raise _first_deferred(args, kwargs)
        if random and not in_place and (recipe := draws.recipe_for(name, primitive, args, kwargs)):
            return Record.of(recipe)
        if random:
            warn_of_draw_now(name, draws.REAL_TARGET if in_place else "cannot be deferred")
        # A real tensor may have views, so a write cannot defer it.
        run = replay.run_now if random or in_place else partial(replay.replay, name)
        results = run(function, args, kwargs)
    if _stem(name) not in _LIKE and replay.holds_parameter((args, kwargs)):
        for result in leaves(results, Record):
            result.storage.derived |= not result.storage.parameter
    return results


def _first_deferred(*arguments: Any) -> RecipeError:
    return still_deferred(next(filter(record_of, leaves(arguments))))


def _unrecordable(name: str) -> RecipeError:
    return RecipeError(
        f"What {name} writes to a deferred tensor cannot be recorded. Use set_data with an "
        "Initializer, or run it after materialize."
    )


def _call_primitive(run: Callable[..., Any], primitive: Any, in_place: bool, *args: Any) -> Any:
    result = run(primitive, primitive.name, args)
    return args[0] if in_place else result


def _redrawn(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], old: Recipe) -> Recipe:
    if (new := draws.recipe_for(name, None, args, kwargs)) is None:
        raise _unrecordable(name)
    return new


def _changed(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    old: Recipe,
) -> Recipe:
    if overwrite := _OVERWRITES.get(_stem(name)):
        return overwrite(old, *args, **kwargs)
    new = _pointwise(name, (old, *args), kwargs)
    if new is None:
        new = replay.replay_write(name, function, old, args, kwargs)
    if new.shape != old.shape:
        raise _unrecordable(name)
    return cast(new, old.dtype)


def _by_formula(name: str, primitive: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of an operator that needs no framework to replay it, or else ``None``."""
    first, rest = args[0], args[1:]
    record = record_of(first)
    if record and name == "Flatten" and primitive is not None:  # Unlike the method, it copies.
        return record.copied(record.recipe.reshape((first.shape[0], math.prod(first.shape[1:]))))
    if record and (rule := views.rule_for(name)):
        # What the rule does not take is left to MindSpore, which either can or says why not.
        with suppress(TypeError, ValueError, IndexError, ZeroDivisionError):
            steps = rule(first.shape, *rest, **kwargs)
            if isinstance(steps, list):
                return tuple(map(record.viewed, steps))
            return record.viewed(steps)
    if record and name in ("Cast", "ToDtype", "ToDevice", "ToOther", "TypeAs"):
        dtype = _conversion(first, (*rest, *kwargs.values()), name == "Cast")
        if dtype != numpy_dtype(first.dtype) or kwargs.get("copy"):
            return record.copied(cast(record.recipe, dtype))
        return first
    if record and name == "Contiguous":
        return first.contiguous()
    if record and name in ("Clone", "Identity", "TensorMove"):
        return record.copied()
    if record and name == "EmptyLike":
        kind = first.shape, numpy_dtype(kwargs.get("dtype") or first.dtype)
        return Record.of(Unwritten(*kind) if recording() else Unknown(*kind, _EMPTIED))
    if record and _stem(name) in _LIKE:
        dtype = numpy_dtype(next((each for each in rest if each is not None), first.dtype))
        return Record.of(Constant(first.shape, dtype, _LIKE[_stem(name)]))
    recipe = _concat(*args) if name == "Concat" else _pointwise(name, args, kwargs)
    return recipe and Record.of(recipe)


def _conversion(tensor: Any, options: Sequence[Any], numbered: bool) -> DType:
    """The dtype that ``to`` asks for."""
    dtype = numpy_dtype(tensor.dtype)
    for option in options:
        if isinstance(option, str) and not is_fill_device(option):
            raise cannot_move(tensor, option)
        if isinstance(option, Tensor):
            dtype = numpy_dtype(option.dtype)
        elif numbered or not isinstance(option, str | bool | None):
            dtype = numpy_dtype(option)
    return dtype


def _pointwise(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recipe | None:
    stem = _stem(name)
    if stem not in _POINTWISE:
        return None
    args, kwargs = replay.with_recipes(args, kwargs)
    recipes = leaves((args, kwargs), Recipe)
    dtype = recipes[0].dtype
    if not is_floating(dtype) or any(recipe.dtype != dtype for recipe in recipes):
        return None
    # Without randomness the bits must be MindSpore's own. On the CPU it has no mul_ to replay.
    exact = dtype == FLOAT32 and stem not in ("Div", "RealDiv", "Erfinv")
    random = any(recipe.random for recipe in recipes)
    if exact or random or name.startswith("Inplace"):
        with suppress(TypeError, ValueError):
            result = _POINTWISE[stem](*args, **kwargs)
            # Each step on stored values is rounded, where Pointwise would round only the last.
            rounds = result.external and dtype != FLOAT32 and not random
            return Cast(result, dtype) if rounds else result
    return None


def _concat(tensors: Sequence[Any], axis: int = 0) -> Recipe | None:
    return concatenated_if_alike([recipe_of(tensor) for tensor in tensors], axis)
