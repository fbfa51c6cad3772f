"""This thread's open block, and the deferred tensors as its code sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import paddle

from hyperinit.platforms.paddle import arrays, internals, records
from hyperinit.platforms.paddle.records import Memory, Record
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Blocks, Recipe, compute_now
from hyperinit.recording.generators import OtherGenerators


@dataclass
class Block:
    device: str
    include_buffers: bool
    # By id: the layers that were built in it, and the deferred tensors that it made or used.
    layers: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    tensors: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # By id: the older layers that it gave a new tensor or sublayer.
    changed: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # By the id of a buffer from before the block: it, and the deferred copy that layers get.
    buffer_copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    other_generators: OtherGenerators = field(default_factory=OtherGenerators)

    @property
    def defers(self) -> bool:
        return self.device == "meta"

    def record_of(self, tensor: Any) -> Record | None:
        """The record of a deferred tensor, also one that was sharded or lazily built outside."""
        function = internals.init_function(tensor)
        if function is None:
            return None
        if not isinstance(function, Record):
            if internals.has_storage(tensor):
                return None
            internals.set_init_function(tensor, self.record_from(function, tensor))
        record = records.record_of(tensor)
        if record and internals.has_storage(tensor):  # It was written through `get_tensor()`.
            record.write(arrays.recipe_of_values(arrays.to_array(tensor)))
            records.attach(tensor, record.memory, record.view)
        self.tensors[id(tensor)] = tensor
        return record

    def record_from(self, function: Any, tensor: Any) -> Record:
        """What an init function would do to a tensor."""
        function = internals.unwrapped(function)
        if isinstance(function, Record):
            return function.copy()
        init = internals.lazy_initializer(function)
        with BLOCKS.enter(Block("meta", False)), paddle.no_grad():
            trial = internals.Parameter(list(tensor.shape), tensor.dtype)
            (init.forward if init else function)(trial, None)
        record = self.record_of(trial)
        assert record
        return record

    def defer(self, tensor: Any) -> Record | None:
        """A tensor's record. A real one is deferred first, if it was made in a block."""
        if self.record_of(tensor) is None:
            self.tensors.update({id(each): each for each in records.defer_real(tensor)})
        return records.record_of(tensor)

    def attach(self, tensor: Any, memory: Memory, view: View | None = None) -> Record:
        self.tensors[id(tensor)] = tensor
        return records.attach(tensor, memory, view)

    def new_tensor(self, memory: Memory, view: View | None = None, *, waits: bool = False) -> Any:
        tensor = records.deferred(memory, view, waits=waits)
        self.tensors[id(tensor)] = tensor
        return tensor

    def recipe_of(self, tensor: Any) -> Recipe:
        """What any tensor holds now."""
        record = self.record_of(tensor)
        return record.recipe if record else arrays.recipe_of_values(arrays.to_array(tensor))

    def read(self, tensor: Any) -> Any:
        """A real tensor with any tensor's values. Random ones are fixed by this."""
        record = self.record_of(tensor)
        return arrays.to_tensor(compute_now(record.recipe, take_seed)) if record else tensor


@contextmanager
def _patches() -> Iterator[None]:
    from hyperinit.platforms.paddle.blocks import patches

    with patches():
        yield


BLOCKS: Blocks[Block] = Blocks(_patches)


def outside_blocks() -> AbstractContextManager[None]:
    """Let Paddle behave as usual in this thread."""
    return BLOCKS.enter(None) if BLOCKS.current else nullcontext()


def take_seed() -> int:
    with outside_blocks():
        high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return int(high << 31 | low)
