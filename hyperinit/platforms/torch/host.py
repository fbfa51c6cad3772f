"""PyTorch's modules and tensors, as recording needs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import guards, internals, modules, storages
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.platforms.torch.layer_records import open_records, records_of
from hyperinit.platforms.torch.records import TorchRecord
from hyperinit.platforms.torch.storages import TorchStorage
from hyperinit.recording.host import Host


class TorchHost(Host):
    layer_type, tensor_type, blocks = nn.Module, torch.Tensor, BLOCKS
    attributes_first = True

    children = staticmethod(internals.own_children)
    is_wrapped = staticmethod(modules.is_wrapped)
    registered = staticmethod(modules.registered)
    attributes = staticmethod(modules.attributes)
    storage_of = staticmethod(storages.storage_of)

    def tables(self, layer: Any) -> Iterable[str]:
        return internals.TABLES

    def is_deferred(self, tensor: Any) -> bool:
        return bool(tensor.is_meta) and not nn.parameter.is_lazy(tensor)

    def record_of(self, layer: Any, leaf: str, tensor: Any) -> TorchRecord | None:
        if isinstance(tensor, modules.LAZY) or not (records_of(layer) or tensor.is_meta):
            return None
        return open_records(layer).hold(leaf, tensor)

    def defer(self, tensor: Any) -> TorchStorage:
        return storages.defer(tensor)

    def stand_in(self, tensor: Any) -> Any:
        twin = torch.empty_like(tensor, device=META)
        storage = TorchStorage(storages.snapshot(tensor), home=tensor.device, incidental=True)
        storages.start(twin, storage)
        return twin

    def make_real(self, storage: Any, tensors: Sequence[Any]) -> None:
        storages.make_real(storage, *tensors)

    def keep_deferred(self, storage: Any, tensors: Sequence[Any]) -> None:
        storages.make_meta(storage, *tensors)

    def unrecorded(self) -> AbstractContextManager[object]:
        return internals.unrecorded()

    def placed(self, layer: Any, leaf: str, tensor: Any, replaced: Any) -> None:
        if (held := records_of(layer)) and not nn.parameter.is_lazy(tensor):
            held.placed(leaf, tensor, replaced)

    def traced(self, layers: Sequence[Any]) -> None:
        for layer in layers:  # Those that were sharded in the block have no guard yet.
            for _, tensor, _ in modules.registered(layer):
                if internals.is_dtensor(tensor):
                    guards.guard(tensor)


HOST = TorchHost()
