"""The storages that one thread's block has met: which are deferred, and which may become so."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import guards, internals, layer_records, modules, records, storages
from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.calls import tensors_in
from hyperinit.platforms.torch.host import HOST
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.platforms.torch.storages import TorchStorage
from hyperinit.plugins import Recipe, RecipeError, Unknown
from hyperinit.recording.blocks import Recording
from hyperinit.recording.host import Kind


class TorchRecording(Recording):
    def __init__(self, *_: object) -> None:
        super().__init__(HOST)
        # During a call, the `with torch.device(...)` in force.
        self.call_context: tuple[Any] | None = None
        # The layers under construction, by id, whose block included buffers.
        self.with_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Where the last weight that reported the meta device would be. Code passes that device on.
        self.reported_home = CPU
        # By id. A storage cannot refer to these, and they may end up in no layer.
        self._parameters: dict[int, torch.Tensor] = {}
        self._sharded: list[tuple[torch.Tensor, records.TorchRecord]] = []

    def defers(self) -> bool:
        """False while an inner block, or an inner ``with torch.device``, asks for real tensors."""
        block: Any = BLOCKS.current
        if block is None or not block.defers:
            return False
        [context] = self.call_context or [internals.device_context()]
        return context is None or context is block.device_context or context.device == META

    def storage_of(self, tensor: torch.Tensor) -> TorchStorage | None:
        """The storage of a deferred tensor, or of a real one that may yet be deferred."""
        storage = storages.storage_of(tensor)
        if storage is not None and storage.seen_in is self.stamp:
            return storage
        if storage is None and tensor.is_meta and storages.has_storage(tensor):
            unknown = Unknown((storages.capacity(tensor),), tensor.dtype, records.NO_RECIPE)
            storages.attach(tensor, storage := TorchStorage(unknown, derived=True))
            records.watch(tensor)  # It may be the local tensor of a DTensor.
        if storage is None or not self.may_defer(storage):
            return None
        # It may be from an earlier block, and have been written since that ended.
        records.notice_missed_writes(tensor)
        storage.seen_in = self.stamp
        if isinstance(tensor, nn.Parameter) and not storage.live_records():
            self._parameters[id(tensor)] = tensor
        self.note_storage(storage)
        return storage

    def pending(self, tensor: torch.Tensor) -> TorchStorage | None:
        """The storage of a tensor whose values are a recipe."""
        storage = self.storage_of(tensor)
        return storage if storage is not None and storage.recipe is not None else None

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        storage = self.storage_of(tensor)
        return isinstance(tensor, nn.Parameter) or bool(storage and storage.parameter)

    def deferrable(self, tensor: torch.Tensor) -> bool:
        """Memory that NumPy shares cannot wait either."""
        storage = self.storage_of(tensor)
        return storage is not None and not (storage.recipe is None and storages.is_numpys(tensor))

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The plain, global tensor that a deferred DTensor was made from."""
        if not (internals.is_dtensor(tensor) and tensor.is_meta):
            return None
        link = records.link_of(tensor)
        if not self._sharded or link is None or link.whole is None:
            self._sharded = list(layer_records.sharded_tensors())
            link = records.link_of(tensor)
        return link.whole if link else None

    def read(self, tensor: torch.Tensor) -> Recipe:
        storage = self.pending(tensor)
        return storages.read(tensor, storage) if storage else storages.snapshot(tensor)

    def write(self, tensor: torch.Tensor, recipe: Recipe, derived: bool = False) -> None:
        storage = self.storage_of(tensor)
        assert storage is not None
        storages.write(tensor, storage, recipe)
        storage.derived = derived or (storage.derived and storage.recipe is not recipe)
        records.notice_local_write(tensor)

    def add(self, tensor: torch.Tensor, recipe: Recipe | None, home: torch.device) -> TorchStorage:
        """Note a new tensor: a meta one with a recipe, or a real one without."""
        storage = TorchStorage(recipe, home=home, seen_in=self.stamp)
        storages.start(tensor, storage)
        self.note_storage(storage, tensor, new=True)
        return storage

    def add_real(self, result: Any, inputs: list[torch.Tensor]) -> None:
        """Note the fresh memory among a result's real tensors."""
        if not self.defers():
            return
        old = [each.untyped_storage() for each in inputs if storages.has_storage(each)]
        for tensor in filter(storages.has_storage, tensors_in([result])):
            fresh = all(tensor.untyped_storage() is not memory for memory in old)
            if fresh and not tensor.is_meta and self.storage_of(tensor) is None:
                self.add(tensor, None, tensor.device)

    def add_parameter(self, parameter: torch.Tensor) -> None:
        """Defer a new parameter, even if its memory is older than the block."""
        storage = self.storage_of(parameter)
        if storage is None or not storage.only_meta:
            storage = storages.defer(parameter, alone=storage is None)
            self.storage_of(parameter)
        storage.parameter = True
        self._parameters[id(parameter)] = parameter

    def to_share(self, tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """``data`` on the device of ``tensor``, which is about to take over its storage."""
        old, new = self.storage_of(tensor), self.storage_of(data)
        if old is None and not tensor.is_meta:
            return storages.compute(data, new) if new and new.recipe else data
        if tensor.is_meta != data.is_meta:
            new = new or TorchStorage(None, home=data.device, seen_in=self.stamp)
            new.recipe = new.recipe or storages.storage_values(data, copy=True)
            data = storages.stand_in(data, new, tensor.device)
            self.note_storage(new)
        if old and new and new.recipe:
            new.parameter |= old.parameter or isinstance(tensor, nn.Parameter)
            new.kept |= old.kept
        if old and new and old is not new:
            new.records += (weakref.ref(r) for r in old.live_records() if r.whole is tensor)
        return data

    def follow(self, result: Any) -> Any:
        """Note further tensors on known storages, which have to become real with them."""
        for tensor in tensors_in([result]):
            storage = storages.storage_of(tensor)
            if storage and not storage.parameter and not isinstance(tensor, nn.Parameter):
                storage.tensors.append(weakref.ref(tensor))
        return result

    def register(self, module: nn.Module, name: str, kind: Kind, include_buffers: bool) -> None:
        """Defer a new parameter, and defer a new buffer or make it real."""
        held = layer_records.open_records(module)
        table = internals.own_parameters if kind == "parameter" else internals.own_buffers
        tensor = table(module)[name]
        local = internals.local_tensor(tensor)
        if kind == "buffer" and storages.has_storage(tensor):
            held.hold(name, tensor)
            tensor = local = self.register_buffer(module, tensor, include_buffers and self.defers())
            table(module)[name] = tensor
        if storage := self.storage_of(local):
            if local is not tensor:
                from_parameter = local.is_meta and not storage.looks_real
                if kind == "parameter" and not from_parameter:
                    raise RecipeError(
                        f"The DTensor {name!r} was made in a block from a tensor that is no "
                        "parameter. Register the plain tensor first, and distribute that parameter."
                    )
                storage.kept |= from_parameter
            storage.parameter |= kind == "parameter"
            if not (storage.parameter or storage.kept):
                self.follow(local)
                self.settle(storage)
            elif not local.is_meta:
                storages.defer(local)
        held.hold(name, tensor)

    def settle_all(self) -> None:
        for module in list(self.layers.values()):
            for name, tensor, kind in modules.registered(module):  # A copy's were never registered.
                storage = self.storage_of(internals.local_tensor(tensor))
                if storage and storage.parameter and storage.only_meta and kind == "parameter":
                    layer_records.open_records(module).hold(name, tensor)
                elif storage:
                    self.register(module, name, kind, id(module) in self.with_buffers)
        used: list[Any] = list(self.storages)
        for storage in used:
            for record in storage.live_records():
                self.note_change(record.root)
        for tensor, record in self._sharded:
            records.link(tensor, record.whole)
        super().settle_all()
        unheld: dict[TorchStorage, list[torch.Tensor]] = {}
        for key, parameter in list(self._parameters.items()):
            if (storage := storages.storage_of(parameter)) and not storage.live_records():
                unheld.setdefault(storage, []).append(parameter)
            else:  # It may be about to be filled, and we must not keep its memory alive.
                del self._parameters[key]
        for storage in used:
            _guard(storage, *unheld.get(storage, ()))


def _guard(storage: TorchStorage, *others: torch.Tensor) -> None:
    """From here on, a write to the storage's tensors is one that no block has seen."""
    held, storage.version = storage.live_records(), None
    deferred = [tensor for tensor in storage.live_tensors(*others) if tensor.is_meta]
    for tensor in deferred:
        if tensor.is_inference():  # Such a tensor has no version.
            with torch.inference_mode(False):
                internals.become(tensor, storages.view_like(tensor, tensor.untyped_storage()))
        guards.guard(tensor, stray=not (held or storage.parameter))
        if storage.parameter:
            storage.version = max(storage.version or 0, internals.version_of(tensor))
    for record in held:
        record.version = internals.version_of(record.whole)
