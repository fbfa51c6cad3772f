"""Records any of Paddle's operations, so that Paddle can run it later.

Paddle cannot infer a result's shape without computing, so the operation runs once now, on zeros.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from hyperinit.core.dtypes import Array
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Context
from hyperinit.platforms.paddle import arrays, internals, operands, records
from hyperinit.platforms.paddle.records import Record, outside_blocks
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Recipe
from hyperinit.recording.arguments import leaves, map_leaves
from hyperinit.recording.replay import replayed

# These are in place, and change where a tensor lies in its storage instead of its values.
_RESHAPING = {"reshape_", "squeeze_", "unsqueeze_", "flatten_", "transpose_", "contiguous"}


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on_cpu(self) -> Any:
        """Run it on CPU tensors, in float32 if only accelerators have it for 16-bit floats."""
        try:
            return self.run()
        except RuntimeError as error:
            narrow = [t for t in self.tensors() if t.dtype in (paddle.float16, paddle.bfloat16)]
            if not narrow or "(NotFound)" not in str(error):
                raise
        wide = {id(tensor): tensor.astype("float32") for tensor in narrow}
        result = self.map(lambda each: wide.get(id(each), each)).run()
        rounded = {id(wide[id(tensor)]): tensor for tensor in narrow}
        for tensor in narrow:
            if wide[id(tensor)].inplace_version:
                paddle.assign(wide[id(tensor)].astype(tensor.dtype), tensor)
        for each in tensors_in(result):
            if each.dtype == paddle.float32 and id(each) not in rounded:
                rounded[id(each)] = each.astype(narrow[0].dtype)
        return map_leaves(result, lambda each: rounded.get(id(each), each))

    def map(self, change: Callable[[Any], Any]) -> Call:
        return Call(self.name, self.function, *map_leaves((self.args, self.kwargs), change))

    def tensors(self) -> list[Any]:
        return tensors_in((self.args, self.kwargs))


@dataclass(frozen=True)
class _Input:
    """Stands for a tensor in a call that is kept."""

    index: int


def tensors_in(value: Any) -> list[Any]:
    return list({id(each): each for each in leaves(value, paddle.Tensor)}.values())


@contextmanager
def replaying(seed: int | None = None) -> Iterator[None]:
    """Run Paddle plainly, wherever the caller is. Its generator stays as it was."""
    generator = nullcontext() if seed is None else internals.seeded(seed)
    precision = paddle.amp.auto_cast(False) if internals.is_autocasting() else nullcontext()
    with outside_blocks(), paddle.no_grad(), precision, generator:
        yield


def record_call(call: Call, written: Sequence[Any], *, draws: bool) -> Any:
    """Do to deferred tensors what a call would do to real ones. It changes those ``written``."""
    tensors = call.tensors()
    held = [operands.use(tensor) for tensor in tensors]
    inputs = [operands.recipe_of(tensor) for tensor in tensors]
    numbers = {id(tensor): index for index, tensor in enumerate(tensors)}
    kept = call.map(lambda each: _Input(numbers[id(each)]) if id(each) in numbers else _kept(each))
    stand_ins, addresses, result = _try(kept, held, inputs, draws)
    outputs = _outputs(stand_ins, result)
    results = [(tuple(each.shape), each.dtype) for each in outputs]
    run, name = partial(_replay, kept), call.name.strip("_")
    recipes = replayed(name, run, inputs, results, draws=draws, one_thread=internals.one_thread)
    recipe_of = {id(output): recipe for output, recipe in zip(outputs, recipes, strict=True)}
    deferred = [(record, each) for record, each in zip(held, stand_ins, strict=True) if record]

    def deferred_like(output: Any) -> Any:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            if output is stand_in:
                return tensor
        if id(output) not in recipe_of:
            return output
        # With a second deferred input, where a view lies may depend on its values.
        if len(deferred) == 1 and internals.share_memory(output, deferred[0][1]):
            return records.deferred(deferred[0][0].storage, View.of(output))
        return records.deferred(recipe_of[id(output)])

    for tensor in written:
        number = numbers[id(tensor)]
        record, after = held[number], stand_ins[number]
        if record is None or call.name not in _RESHAPING:
            records.write(tensor, recipe_of[id(after)])
        elif after.data_ptr() != addresses[number]:  # Paddle had to copy.
            records.attach(tensor, recipe_of[id(after)])
        else:
            records.attach(tensor, record.storage, View.of(after))
            if record.data_of and (owner := record.data_of()) is not None:
                records.attach(owner, record.storage, View.of(after))
    return map_leaves(result, deferred_like)


def _kept(argument: Any) -> Any:
    if isinstance(argument, internals.Place):
        return paddle.CPUPlace()
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _run(kept: Call, tensors: Sequence[Any]) -> Any:
    call = kept.map(lambda each: tensors[each.index] if isinstance(each, _Input) else each)
    return call.run_on_cpu()


def _outputs(inputs: list[Any], result: Any) -> list[Any]:
    """A call's inputs as they are afterwards, followed by those results that it computed."""
    return tensors_in([inputs, [each for each in tensors_in(result) if internals.has_memory(each)]])


def _replay(kept: Call, which: int, values: Sequence[Array], seed: int | None) -> Array:
    with replaying(seed):
        tensors = [arrays.to_tensor(each) for each in values]
        return arrays.to_array(_outputs(tensors, _run(kept, tensors))[which])


def _try(
    kept: Call, held: Sequence[Record | None], inputs: Sequence[Recipe], draws: bool
) -> tuple[list[Any], list[int], Any]:
    """Run a call on stand-ins. Return them, their addresses before the call, and the result."""

    def attempt(on_zeros: bool) -> tuple[list[Any], list[int], Any]:
        stand_ins = [
            zeros_for(record) if record and on_zeros else _sample_of(recipe)
            for record, recipe in zip(held, inputs, strict=True)
        ]
        return stand_ins, [each.data_ptr() for each in stand_ins], _run(kept, stand_ins)

    with replaying(0 if draws else None):
        # Zeros cannot be inverted, for one. Failing on the values too is a real error.
        with suppress(ValueError, RuntimeError, OSError):
            return attempt(on_zeros=True)
        return attempt(on_zeros=False)


def zeros_for(record: Record) -> Any:
    base, view = record.whole, record.view
    if view is None:
        return arrays.untouched_zeros(base.shape, base.dtype)
    size = math.prod(base.shape) * base.dtype.itemsize // view.dtype.itemsize
    return view.of_tensor(arrays.untouched_zeros((size,), view.dtype))


def _sample_of(recipe: Recipe) -> Any:
    return arrays.to_tensor(recipe.compute(Context(defaultdict(lambda: derive_key(0, "", 0)))))
