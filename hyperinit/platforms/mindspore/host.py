"""MindSpore's cells and tensors, as the recording engine sees them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn

from hyperinit.platforms.mindspore import aliases, deferred, internals, records
from hyperinit.platforms.mindspore.arrays import local_tensor, to_tensor
from hyperinit.platforms.mindspore.innermost import BLOCKS, outside_blocks
from hyperinit.platforms.mindspore.records import Record, record_of
from hyperinit.platforms.mindspore.roles import is_running_statistic
from hyperinit.recording.blocks import Recording
from hyperinit.recording.filled import awaits_sharing
from hyperinit.recording.host import Host, Kind
from hyperinit.recording.records import Storage


class MindSporeHost(Host):
    layer_type = nn.Cell
    tensor_type = Tensor
    blocks = BLOCKS
    wrapped_first = True

    is_wrapped = staticmethod(internals.is_wrapped)
    unrecorded = staticmethod(outside_blocks)

    def children(self, layer: Any) -> Mapping[str, Any]:
        return {name: cell for name, cell in internals.children(layer).items() if cell is not None}

    def registered(self, layer: Any) -> Iterator[tuple[str, Any, Kind]]:
        for leaf, tensor in internals.parameters(layer).items():
            if tensor is not None:
                yield leaf, tensor, "buffer" if is_running_statistic(leaf, tensor) else "parameter"
        for leaf, tensor in internals.buffers(layer).items():
            if tensor is not None:
                yield leaf, tensor, "buffer"

    def attributes(self, layer: Any) -> Iterable[tuple[str, Any]]:
        return [a for a in internals.attributes(layer) if not aliases.is_twin(layer, a[1])]

    def tables(self, layer: Any) -> Iterable[str]:
        return internals.TABLES

    def is_deferred(self, tensor: Any) -> bool:
        pending = isinstance(tensor, Parameter) and tensor.has_init
        return bool(pending or record_of(tensor) or awaits_sharing(tensor))

    def record_of(self, layer: Any, leaf: str, tensor: Any) -> Record | None:
        return record_of(local_tensor(tensor))

    def storage_of(self, tensor: Any) -> Storage | None:
        """MindSpore makes real tensors in C++, so no recording knows theirs."""
        return record.storage if (record := record_of(tensor)) else None

    def defer(self, tensor: Any) -> Storage:
        return deferred.record(tensor).storage  # It is never real: those get a stand-in.

    def stand_in(self, tensor: Any) -> Any:
        return deferred.new_tensor(records.recipe_of(tensor))

    def make_real(self, storage: Storage, tensors: Sequence[Any]) -> None:
        assert storage.recipe is not None
        whole = to_tensor(records.values_now(storage.recipe))
        for tensor in tensors:
            record = deferred.record(tensor)
            deferred.release(
                tensor, aliases.view_of(whole, record.geometry) if record.view else whole
            )

    def keep_deferred(self, storage: Storage, tensors: Sequence[Any]) -> None:
        """Nothing to do, since a deferred tensor's class guards it everywhere."""

    def placed(self, layer: Any, leaf: str, tensor: Any, replaced: Any) -> None:
        old, new = record_of(replaced), self.record_of(layer, leaf, tensor)
        if old and new is old:
            deferred.renew_init_mode(replaced, local_tensor(tensor))
        elif old and new and not new.origin and records.same_draws(old.recipe, new.recipe):
            new.origin, new.root = old.origin, old.root  # It is a cast or a shard of the old one.


HOST = MindSporeHost()


class MindSporeRecording(Recording):
    def settle(self, storage: Storage) -> None:
        assert isinstance(storage, records.LendingStorage)
        storage.end_loans()
        for reference in storage.tensors:
            if record := record_of(reference()):
                self.note_change(record.root)
        super().settle(storage)

    def settle_all(self) -> None:
        for layer in list(self.layers.values()):
            aliases.find_twins(layer)
        super().settle_all()
