"""Any tensor as the code in a block meets it: deferred by us or by `LazyGuard`, or real."""

from __future__ import annotations

from typing import Any

import paddle

from hyperinit.platforms.paddle import arrays, internals, records
from hyperinit.platforms.paddle.records import BLOCKS, RECORDINGS, Record, outside_blocks
from hyperinit.plugins import Recipe, compute_now
from hyperinit.recording.blocks import Block


def use(tensor: Any) -> Record | None:
    """The record of a deferred tensor, which the open recording is told of."""
    if internals.init_function(tensor) is None:
        return None
    record, has_memory = records.record_of(tensor), internals.has_memory(tensor)
    if record and has_memory:  # It was written by means that we do not see, as `get_tensor()`.
        record.write(arrays.recipe_of_real(tensor))
        records.attach(tensor, record.storage, record.view)
    elif not record and not has_memory:
        record = records.attach_copy(tensor, lazy_record(tensor))
    if record and (recording := RECORDINGS.current):
        recording.note_storage(record.storage)
        recording.note_change(record.root)
    return record


def lazy_record(tensor: Any) -> Record:
    """What the init function that `LazyGuard` gave a tensor would do. A block must be open."""
    function = internals.unwrapped(internals.init_function(tensor))
    init = internals.lazy_initializer(function)
    with BLOCKS.enter(Block("meta", False, RECORDINGS.current)), paddle.no_grad():
        trial = internals.Parameter(list(tensor.shape), tensor.dtype)
        (init.forward if init else function)(trial, None)
    record = use(trial)
    assert record
    return record


def writable(tensor: Any) -> Record | None:
    """The record to write to, unless the tensor must stay real."""
    assert RECORDINGS.current
    if not use(tensor) and RECORDINGS.current.may_defer(records.storage_of(tensor)):
        records.take_memory(tensor)
    return records.record_of(tensor)


def recipe_of(tensor: Any) -> Recipe:
    """What a tensor holds now."""
    record = use(tensor)
    return record.recipe if record else arrays.recipe_of_real(tensor)


def read(value: Any) -> Any:
    """In place of a deferred tensor, a real one with its values. Random ones are fixed by this."""
    record = use(value) if isinstance(value, paddle.Tensor) else None
    if record is None:
        return value
    return arrays.to_tensor(compute_now(record.recipe, take_seed), records.place_of(record.storage))


def take_seed() -> int:
    with outside_blocks():
        high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return int(high << 31 | low)
