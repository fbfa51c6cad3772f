"""Records any of Paddle's operations, so that Paddle can run it later.

Paddle cannot infer a result's shape without computing, so the operation runs once now, on zeros.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from hyperinit.core.dtypes import Array
from hyperinit.core.sources import Context
from hyperinit.core.stream import derive_key
from hyperinit.platforms.paddle import arrays, internals
from hyperinit.platforms.paddle.records import Memory, Record
from hyperinit.platforms.paddle.state import Block, outside_blocks
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Draw, Recipe, Replay, Sampler, as_dtype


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
def replaying(seed: int | None = None) -> Iterator[None]:
    """Run Paddle plainly, wherever the caller is. Its generator stays as it was."""
    generator = nullcontext() if seed is None else internals.seeded(seed)
    with outside_blocks(), paddle.no_grad(), paddle.amp.auto_cast(False), generator:
        yield


def record_call(block: Block, call: Call, written: Sequence[Any], *, random: bool) -> Any:
    """Do to deferred tensors what a call would do to real ones. It changes those ``written``."""
    tensors = call.tensors()
    records = [block.record_of(tensor) for tensor in tensors]
    inputs = [block.recipe_of(tensor) for tensor in tensors]
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    changed = [places[id(tensor)] for tensor in written]
    kept = call.map(lambda each: _Input(places[id(each)]) if id(each) in places else _kept(each))
    stand_ins, before, result = _try(kept, records, inputs, random)
    outputs = tensors_in(result)
    waits = any(record.waits for record in records if record)
    if random:
        inputs.append(Draw((), "int64", Sampler(call.name, lambda _, seed: np.array(seed))))

    def replay(shown: Any, pick: Callable[[list[Any], Any], Any]) -> Recipe:
        def run(*values: Array) -> Array:
            with replaying(int(values[-1]) if random else None):
                real = [arrays.to_tensor(each) for each in values[: len(before)]]
                return arrays.to_array(pick(real, _run(kept, real)))

        return Replay(tuple(shown.shape), shown.dtype, call.name.strip("_"), run, inputs)

    for index in changed:
        record, after = records[index], stand_ins[index]
        assert record
        view, storage = before[index]
        if internals.share_storage(after, storage) and View.of(after) != view:  # `reshape_`
            block.attach(tensors[index], record.memory, View.of(after))
        else:
            write(block, tensors[index], replay(after, lambda real, _, i=index: real[i]))  # type: ignore[misc]

    def output(each: Any) -> Any:
        if not isinstance(each, paddle.Tensor):
            return each
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            if each is stand_in:
                return tensor
        if not internals.has_storage(each):
            return each
        # A view, unless where it lies depends on another deferred tensor.
        base, *others = [index for index, record in enumerate(records) if record] or [None]
        if base is not None and not others and internals.share_storage(each, stand_ins[base]):
            return block.new_tensor(records[base].memory, View.of(each), waits=waits)  # type: ignore[union-attr]
        index = next(index for index, other in enumerate(outputs) if other is each)
        recipe = replay(each, lambda _, result: tensors_in(result)[index])
        return block.new_tensor(Memory(recipe), waits=waits)

    return mapped(result, output)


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


def _try(
    kept: Call, records: Sequence[Record | None], inputs: Sequence[Recipe], random: bool
) -> tuple[list[Any], list[tuple[View, Any]], Any]:
    """Run a call on stand-ins. Return them, how each lay in which storage before, and the result."""

    def attempt(on_zeros: bool) -> tuple[list[Any], list[tuple[View, Any]], Any]:
        stand_ins = [
            _zeros_for(record) if record and on_zeros else _sample_of(recipe)
            for record, recipe in zip(records, inputs, strict=True)
        ]
        before = [(View.of(each), each.reshape(each.shape)) for each in stand_ins]
        return stand_ins, before, _run(kept, stand_ins)

    with replaying(0 if random else None):
        try:
            return attempt(on_zeros=True)
        except (ValueError, RuntimeError, OSError):  # Zeros cannot be inverted, for one.
            pass
        return attempt(on_zeros=False)


def _zeros_for(record: Record) -> Any:
    base, view = record.memory.recipe, record.view
    if view is None:
        return arrays.untouched_zeros(base.shape, base.dtype)
    size = math.prod(base.shape) * base.dtype.itemsize // view.dtype.itemsize
    return view.of_tensor(arrays.untouched_zeros((size,), view.dtype))


def _sample_of(recipe: Recipe) -> Any:
    return arrays.to_tensor(recipe.compute(Context(defaultdict(lambda: derive_key(0, "", 0)))))
