"""Records any operator whose portable form we do not know, for MindSpore to run later."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from hyperinit.core.dtypes import Array, is_floating
from hyperinit.platforms.mindspore import views
from hyperinit.platforms.mindspore.arrays import place_in, to_array, to_tensor
from hyperinit.platforms.mindspore.innermost import outside_blocks
from hyperinit.platforms.mindspore.records import Record, recipe_of, record_of, values_now, waits
from hyperinit.plugins import Recipe
from hyperinit.recording.arguments import leaves, map_leaves
from hyperinit.recording.replay import replayed

# The operators whose results' shapes depend on the values of their arguments.
_SHAPED_BY_VALUES = re.compile(r"NonZero|Unique|Bincount|Range|ListDiff|Segment|NonMaxSuppression")


def holds_deferred(tree: Any) -> bool:
    return any(map(record_of, leaves(tree)))


def holds_parameter(tree: Any) -> bool:
    """Whether it holds a deferred parameter, or what was computed from one."""
    return any(record.from_parameter for leaf in leaves(tree) if (record := record_of(leaf)))


def with_recipes(*arguments: Any) -> Any:
    return map_leaves(arguments, lambda x: recipe_of(x) if isinstance(x, Tensor) else x)


def run_now(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function with the values of its deferred arguments, which fixes their draws."""

    def real(leaf: Any) -> Any:
        record = record_of(leaf)
        return to_tensor(values_now(record.recipe)) if record else leaf

    args, kwargs = map_leaves((args, dict(kwargs)), real)
    with outside_blocks():
        return function(*args, **kwargs)


def replay(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """A call's results. Those that need not wait for the fill are real tensors."""
    call = with_recipes(args, kwargs)
    inputs = leaves(call, Recipe)

    def run(arrays: Iterable[Array]) -> tuple[Any, list[Any]]:
        tensors = [to_tensor(np.array(array)) for array in arrays]
        unused = iter(tensors)
        real = map_leaves(call, lambda x: next(unused) if isinstance(x, Recipe) else x)
        with outside_blocks():
            return function(*real[0], **real[1]), tensors

    def output(which: int, arrays: Sequence[Array], seed: int | None) -> Array:
        with outside_blocks():
            return np.array(to_array(leaves(run(arrays)[0], Tensor)[which]))

    if _is_shaped_by_values(name, call[0]):
        return run(map(values_now, inputs))[0]
    # MindSpore infers no shapes without running the operator.
    results, tensors = run(_stand_in(each) if waits(each) else values_now(each) for each in inputs)
    kinds = [(result.shape, result.dtype) for result in leaves(results, Tensor)]
    if any(0 in shape for shape, _ in kinds) and all(tensor.size for tensor in tensors):
        return run(map(values_now, inputs))[0]  # The fill checks shapes, but skips empty results.
    recipes = iter(replayed(name, output, inputs, kinds, draws=False, one_thread=nullcontext))
    first, derived = record_of(args[0]), holds_parameter((args, kwargs))

    def recorded(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        recipe = next(recipes)
        if first and (geometry := place_in(tensors[0], result)):
            if result.dtype != tensors[0].dtype:
                return Record.of(recipe).viewed(views.READ_ONLY)
            return first.viewed(views.strided(geometry))
        if not waits(recipe) and not derived:
            return result
        return Record.of(recipe if waits(recipe) else recipe_of(result))

    return map_leaves(results, recorded)


def _is_shaped_by_values(name: str, args: Sequence[Any]) -> bool:
    def waiting(tree: Any) -> list[Recipe]:
        return list(filter(waits, leaves(tree, Recipe)))

    if name in ("__getitem__", "Index"):
        return any(index.dtype == bool for index in waiting(args[1:]))
    if name in ("MaskedSelect", "RepeatInterleaveTensor"):
        return bool(waiting(args[1]))
    if name == "OneHotExt":
        return bool(args[1] == -1 and waiting(args))
    return bool(waiting(args) and _SHAPED_BY_VALUES.match(name))


def replay_write(
    name: str,
    function: Callable[..., Any],
    old: Recipe,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Recipe:
    """The recipe after ``function(tensor, *args)``, which returns the tensor that it changed."""

    def on_a_parameter(tensor: Any, *rest: Any, **options: Any) -> Any:
        return function(Parameter(tensor) if old.dtype.kind != "V" else tensor, *rest, **options)

    result = replay(name, on_a_parameter, (old, *args), kwargs)
    return result.recipe if isinstance(result, Record) else recipe_of(result)


def _stand_in(recipe: Recipe) -> Array:
    """Values that few operators object to: positive, and of full rank."""
    if not is_floating(recipe.dtype):
        return np.zeros(recipe.shape, recipe.dtype)
    noise = np.random.default_rng(0).random(recipe.shape, np.float32)
    return np.asarray(noise, recipe.dtype)
