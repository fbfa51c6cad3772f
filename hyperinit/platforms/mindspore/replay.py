"""Records any operator whose portable form we do not know, for MindSpore to run later."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from hyperinit.core.dtypes import Array, is_floating
from hyperinit.platforms.mindspore.arrays import to_array, to_tensor
from hyperinit.platforms.mindspore.current import outside_blocks
from hyperinit.platforms.mindspore.records import Record, recipe_of, record_of, values_now, waits
from hyperinit.plugins import Recipe, Replay, Values

# The operators whose results' shapes depend on the values of their arguments.
_SHAPED_BY_VALUES = re.compile(r"NonZero|Unique|Bincount|Range|ListDiff|Segment|NonMaxSuppression")


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(branch, change) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_leaves(branch, change) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return change(tree)


def holds_deferred(tree: Any) -> bool:
    return any(map(record_of, leaves(tree)))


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
    """A call's results: records if they depend on a draw or a file, and real tensors otherwise."""
    call = map_leaves((args, dict(kwargs)), lambda x: recipe_of(x) if isinstance(x, Tensor) else x)
    inputs = [leaf for leaf in leaves(call) if isinstance(leaf, Recipe)]

    def attempt(*arrays: Array) -> Any:
        with outside_blocks():
            tensors = iter([to_tensor(np.array(array)) for array in arrays])
            real = map_leaves(call, lambda x: next(tensors) if isinstance(x, Recipe) else x)
            return function(*real[0], **real[1])

    def run(*arrays: Array) -> Any:
        try:
            return attempt(*arrays)
        except SystemError:  # With NumPy 2, a process's first operator can raise this, once.
            return attempt(*arrays)

    if not any(map(waits, inputs)) or _is_shaped_by_values(name, call[0]):
        return run(*map(values_now, inputs))
    # MindSpore infers no shapes without running the operator.
    results = run(*(_stand_in(each) if waits(each) else values_now(each) for each in inputs))
    numbers = iter(range(len(list(leaves(results)))))

    def recorded(result: Any) -> Any:
        number = next(numbers)
        if not isinstance(result, Tensor):
            return result

        def output(*arrays: Array) -> Array:
            with outside_blocks():
                return np.array(to_array(list(leaves(run(*arrays)))[number]))

        return Record.of(Replay(result.shape, result.dtype, name, output, inputs))

    return map_leaves(results, recorded)


def _is_shaped_by_values(name: str, args: Sequence[Any]) -> bool:
    def waiting(tree: Any) -> list[Recipe]:
        return [leaf for leaf in leaves(tree) if isinstance(leaf, Recipe) and waits(leaf)]

    if name in ("__getitem__", "Index"):
        return any(index.dtype == bool for index in waiting(args[1:]))
    if name in ("MaskedSelect", "RepeatInterleaveTensor"):
        return bool(waiting(args[1]))
    if name == "OneHotExt":
        return bool(args[1] == -1)
    return bool(_SHAPED_BY_VALUES.match(name))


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
    with outside_blocks():
        return result.recipe if isinstance(result, Record) else Values(np.array(to_array(result)))


def _stand_in(recipe: Recipe) -> Array:
    """Values that few operators object to: positive, and of full rank."""
    if not is_floating(recipe.dtype):
        return np.zeros(recipe.shape, recipe.dtype)
    noise = np.random.default_rng(0).random(recipe.shape, np.float32)
    return np.asarray(noise, recipe.dtype)
