"""Records any of Paddle's operations, so that Paddle can run it later.

Paddle cannot infer a result's shape without computing, so the operation runs once now, on zeros.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import paddle

from hyperinit.core.dtypes import Array
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Context
from hyperinit.platforms.paddle import arrays, internals
from hyperinit.platforms.paddle.current import Block, outside_blocks
from hyperinit.platforms.paddle.records import Memory, Record
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Draw, Recipe, Replay, Sampler, as_dtype

# These are in place, and change where a tensor lies in its memory instead of its values.
_RESHAPING = {"reshape_", "squeeze_", "unsqueeze_", "flatten_", "transpose_", "contiguous"}


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def map(self, change: Callable[[Any], Any]) -> Call:
        kwargs = {key: mapped(value, change) for key, value in self.kwargs.items()}
        return replace(self, args=mapped(self.args, change), kwargs=kwargs)

    def tensors(self) -> list[Any]:
        return tensors_in((self.args, list(self.kwargs.values())))


@dataclass(frozen=True)
class _Input:
    """Stands for a tensor in a call that is kept."""

    index: int


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    if type(value) in (list, tuple):
        return type(value)(mapped(each, change) for each in value)
    return change(value)


def tensors_in(value: Any) -> list[Any]:
    found: dict[int, Any] = {}
    mapped(value, lambda each: isinstance(each, paddle.Tensor) and found.setdefault(id(each), each))
    return list(found.values())


@contextmanager
def replaying(seed: int | None = None, *, random: bool = False) -> Iterator[None]:
    """Run Paddle plainly, wherever the caller is. Its generator stays as it was."""
    # Sums and factorisations depend on the number of threads, and random weights must not.
    threads = internals.one_thread() if random else nullcontext()
    generator = nullcontext() if seed is None else internals.seeded(seed)
    precision = paddle.amp.auto_cast(False) if paddle.is_autocast_enabled() else nullcontext()
    with outside_blocks(), paddle.no_grad(), precision, generator, threads:
        yield


def record_call(block: Block, call: Call, written: Sequence[Any], *, random: bool) -> Any:
    """Do to deferred tensors what a call would do to real ones. It changes those ``written``."""
    tensors = call.tensors()
    records = [block.record_of(tensor) for tensor in tensors]
    inputs = [block.recipe_of(tensor) for tensor in tensors]
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    kept = call.map(lambda each: _Input(places[id(each)]) if id(each) in places else _kept(each))
    stand_ins, addresses, result = _try(kept, records, inputs, random)
    outputs = tensors_in([stand_ins, result])
    deferred = [(r, each) for r, each in zip(records, stand_ins, strict=True) if r]
    waits = any(record.waits for record, _ in deferred)
    seed = [Draw((), "int64", Sampler(call.name, _seed_itself))] if random else []

    def replay(output: Any) -> Recipe:
        position = next(index for index, each in enumerate(outputs) if each is output)
        run = partial(_replay, kept, position, random, any(each.random for each in inputs + seed))
        return Replay(tuple(output.shape), output.dtype, call.name.strip("_"), run, inputs + seed)

    def deferred_like(output: Any) -> Any:
        if not isinstance(output, paddle.Tensor):
            return output
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            if output is stand_in:
                return tensor
        if not internals.has_storage(output):
            return output
        # With a second deferred input, where a view lies may depend on its values.
        if len(deferred) == 1 and internals.share_storage(output, deferred[0][1]):
            return block.new_tensor(deferred[0][0].memory, View.of(output), waits=waits)
        return block.new_tensor(Memory(replay(output)), waits=waits)

    for tensor in written:
        after = stand_ins[places[id(tensor)]]
        record, address = records[places[id(tensor)]], addresses[places[id(tensor)]]
        if record and call.name in _RESHAPING and after.data_ptr() == address:
            block.attach(tensor, record.memory, View.of(after))
        elif call.name in _RESHAPING:  # Paddle had to copy.
            block.attach(tensor, Memory(replay(after)))
        else:
            write(block, tensor, replay(after))
    return mapped(result, deferred_like)


def write(block: Block, tensor: Any, recipe: Recipe) -> None:
    """Overwrite a deferred tensor in place. With a new shape or dtype, it gets new memory."""
    record = block.record_of(tensor)
    if record and (tuple(tensor.shape), as_dtype(tensor.dtype)) == (recipe.shape, recipe.dtype):
        record.write(recipe)
    else:
        block.attach(tensor, Memory(recipe))


def _kept(argument: Any) -> Any:
    if isinstance(argument, internals.Place):
        return paddle.CPUPlace()
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _run(kept: Call, tensors: Sequence[Any]) -> Any:
    return kept.map(lambda each: tensors[each.index] if isinstance(each, _Input) else each).run()


def _replay(kept: Call, position: int, draws: bool, random: bool, *values: Array) -> Array:
    """One tensor of a call: of its inputs as they are afterwards, followed by its results."""
    with replaying(int(values[-1]) if draws else None, random=random):
        tensors = [arrays.to_tensor(each) for each in (values[:-1] if draws else values)]
        return arrays.to_array(tensors_in([tensors, _run(kept, tensors)])[position])


def _seed_itself(shape: object, seed: int) -> Array:
    return np.array(seed)


def _try(
    kept: Call, records: Sequence[Record | None], inputs: Sequence[Recipe], random: bool
) -> tuple[list[Any], list[int], Any]:
    """Run a call on stand-ins. Return them, their addresses before the call, and the result."""

    def attempt(on_zeros: bool) -> tuple[list[Any], list[int], Any]:
        stand_ins = [
            zeros_for(record) if record and on_zeros else _sample_of(recipe)
            for record, recipe in zip(records, inputs, strict=True)
        ]
        return stand_ins, [each.data_ptr() for each in stand_ins], _run(kept, stand_ins)

    with replaying(0 if random else None):
        # Zeros cannot be inverted, for one. Failing on the values too is a real error.
        with suppress(ValueError, RuntimeError, OSError):
            return attempt(on_zeros=True)
        return attempt(on_zeros=False)


def zeros_for(record: Record) -> Any:
    base, view = record.memory.recipe, record.view
    if view is None:
        return arrays.untouched_zeros(base.shape, base.dtype)
    size = math.prod(base.shape) * base.dtype.itemsize // view.dtype.itemsize
    return view.of_tensor(arrays.untouched_zeros((size,), view.dtype))


def _sample_of(recipe: Recipe) -> Any:
    return arrays.to_tensor(recipe.compute(Context(defaultdict(lambda: derive_key(0, "", 0)))))
