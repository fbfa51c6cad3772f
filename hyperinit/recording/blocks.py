"""A block and its recording: which tensors it may take over, and what happens when it ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.origins import outermost
from hyperinit.recording.generators import OtherGenerators, noting_unseeded_generators
from hyperinit.recording.host import Host
from hyperinit.recording.ownership import trace
from hyperinit.recording.records import Stamp, Storage


class Recording:
    """What one thread builds, from when it enters a meta block until it has left that block."""

    def __init__(self, host: Host, outer: Recording | None = None) -> None:
        self.host = host
        self.stamp: Stamp = outer.stamp if outer else Stamp()
        self.other_generators = OtherGenerators()
        self.storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        # These are by id, since layers and tensors may compare by value.
        self.layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._changed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def note_layer(self, layer: Any) -> None:
        """Note a layer that is being built or copied."""
        self.layers[id(layer)] = layer

    def note_change(self, root: weakref.ref[Any] | None) -> None:
        """Note a model of an earlier block whose tensors are read, written or replaced."""
        if root and (model := root()) is not None:
            self._changed[id(model)] = model

    def note_storage(self, storage: Storage, *tensors: Any, new: bool = False) -> Storage:
        """Note a storage that is used, and tensors on it. ``new`` says that it was just made."""
        if new:
            storage.made_in = self.stamp
        storage.tensors += map(weakref.ref, tensors)
        self.storages.add(storage)
        return storage

    def may_defer(self, storage: Storage | None) -> bool:
        """Whether a write may be recorded, which takes real memory away until the fill.

        Other real tensors are in use, and may have views that we know nothing of.
        """
        if storage is None:
            return False
        awaits_a_fill = storage.holder is not None and storage.holder() is not None
        return storage.recipe is not None or storage.made_in is self.stamp or awaits_a_fill

    def register_buffer(self, layer: Any, tensor: Any, include_buffers: bool) -> Any:
        """The tensor that a layer is to hold: if older memory must be deferred, a stand-in."""
        storage = self.host.storage_of(tensor)
        if include_buffers:
            if storage is None or (storage.recipe is None and storage.made_in is not self.stamp):
                if id(tensor) not in self._stand_ins:  # Registering it twice makes a tie.
                    self._stand_ins[id(tensor)] = tensor, self.host.stand_in(tensor)
                tensor = self._stand_ins[id(tensor)][1]
            storage = self.host.defer(tensor)
            storage.kept = True
        if storage:
            storage.holder = weakref.ref(layer)
        return tensor

    def settle(self, storage: Storage) -> None:
        """Make a deferred storage real, unless it must wait for the fill."""
        if storage.recipe is None:
            return
        self.other_generators.warn_if_used_for(storage.recipe)
        alive = {}
        for ref in storage.tensors:
            if (tensor := ref()) is not None and self.host.storage_of(tensor) is storage:
                alive[id(tensor)] = tensor
        tensors = list(alive.values())
        storage.tensors = list(map(weakref.ref, tensors))
        if storage.waits:
            self.host.keep_deferred(storage, tensors)
        elif tensors:
            self.host.make_real(storage, tensors)

    def settle_all(self) -> None:
        """Make real what need not wait, and give each draw its owner.

        This happens at the end, and before a model is filled inside its block.
        """
        for storage in list(self.storages):
            self.settle(storage)
        models = [*self.layers.values(), *self._changed.values()]
        for root in outermost(models, lambda layer: self.host.children(layer).values()):
            trace(self.host, root, again=id(root) not in self.layers)


@dataclass
class Block:
    """One ``with init_on_device(...)``, as one framework sees it."""

    device: str
    include_buffers: bool
    recording: Any  # its `Recording`, or an outer block's, or ``None``

    @property
    def defers(self) -> bool:
        return self.device == "meta"


R = TypeVar("R", bound=Recording)


@contextmanager
def recording_for(host: Host, device: str, start: Callable[[Any, Any], R]) -> Iterator[R | None]:
    """The recording of a block that is opening: the outer block's, or ``start(host, outer)``."""
    outer = block.recording if (block := host.blocks.current) else None
    if device != "meta" or (outer and not host.settles_inner_blocks):
        yield outer
        return
    recording = start(host, outer)
    with noting_unseeded_generators():
        try:
            yield recording
        finally:
            try:
                with host.unrecorded():
                    pausing_collection(recording.settle_all)()
            finally:
                recording.stamp.open = outer is not None


def settle_open_block(host: Host) -> None:
    """For a model that is filled or looked at while this thread's block is still open."""
    if (block := host.blocks.current) and block.recording:
        with host.unrecorded():
            block.recording.settle_all()
