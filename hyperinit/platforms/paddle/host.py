"""Paddle's layers and tensors, as the recording engine asks for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle

from hyperinit.core.recipes.base import Context
from hyperinit.platforms.paddle import arrays, guards, internals, layers, pipelines, records
from hyperinit.platforms.paddle.records import Record
from hyperinit.recording.filled import awaits_sharing
from hyperinit.recording.host import Host, Kind
from hyperinit.recording.records import Storage


class PaddleHost(Host):
    layer_type = paddle.nn.Layer
    tensor_type = paddle.Tensor
    blocks = records.BLOCKS
    settles_inner_blocks = True

    def __init__(self, *, other_stages: bool) -> None:
        self._other_stages = other_stages

    def children(self, layer: Any) -> Mapping[str, Any]:
        if isinstance(layer, pipelines.PipelineLayer):
            return pipelines.children(layer, other_stages=self._other_stages)
        own = internals.own_sublayers(layer)
        return {name: child for name, child in own.items() if child is not None}

    def is_wrapped(self, layer: Any, child: str) -> bool:
        return isinstance(layer, internals.WRAPPERS.get(child, ()))

    def registered(self, layer: Any) -> Iterator[tuple[str, Any, Kind]]:
        for leaf, tensor in internals.own_parameters(layer).items():
            if tensor is not None:
                is_buffer = layers.is_running_statistic(layer, leaf)
                yield leaf, tensor, "buffer" if is_buffer else "parameter"
        for leaf, tensor in internals.own_buffers(layer).items():
            if tensor is not None:
                yield leaf, tensor, "buffer"

    def attributes(self, layer: Any) -> Iterator[tuple[str, Any]]:
        return internals.other_attributes(layer)

    def tables(self, layer: Any) -> Sequence[str]:
        return internals.TABLES

    def is_deferred(self, tensor: Any) -> bool:
        return internals.init_function(tensor) is not None or awaits_sharing(tensor)

    def record_of(self, layer: Any, leaf: str, tensor: Any) -> Record | None:
        return records.record_of(tensor)

    def storage_of(self, tensor: Any) -> Storage | None:
        return records.storage_of(tensor)

    def defer(self, tensor: Any) -> Storage:
        record = records.record_of(tensor)
        return record.storage if record else records.take_memory(tensor)

    def stand_in(self, tensor: Any) -> Any:
        twin = records.laid_out_like(tensor, internals.without_memory(tensor.shape, tensor.dtype))
        records.attach(twin, arrays.recipe_of_real(tensor))
        return twin

    def make_real(self, storage: Any, tensors: Sequence[Any]) -> None:
        place, whole = records.place_of(storage), None
        if len(tensors) > 1:
            whole = arrays.to_tensor(storage.recipe.compute(Context()), place)
        for tensor in tensors:
            record = records.record_of(tensor)
            assert record
            values = whole
            if whole is None or record.recipe.dtype != record.whole.dtype:
                values = arrays.to_tensor(record.recipe.compute(Context()), place)
            elif record.view:
                values = record.view.of_tensor(whole)
            internals.replace_data(tensor, records.laid_out_like(tensor, values))
            guards.release_tensor(tensor)
            records.put_on(tensor, storage)
        storage.recipe = None

    def keep_deferred(self, storage: Storage, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            guards.guard_tensor(tensor)

    def unrecorded(self) -> AbstractContextManager[object]:
        return records.outside_blocks()

    def placed(self, layer: Any, leaf: str, tensor: Any, replaced: Any) -> None:
        if not tensor.is_dist() or internals.has_memory(tensor):
            return
        # Asking for its record restores the shape of a tied weight, which may be sharded again.
        whole = records.record_of(replaced) if replaced is not None else None
        # `shard_tensor` hands no init function on to the shard of a tensor that is no parameter.
        if whole and not internals.init_function(tensor) and replaced.shape == tensor.shape:
            records.attach_copy(tensor, whole)
        if records.record_of(tensor):
            guards.guard_tensor(tensor)

    def traced(self, layers: Sequence[Any]) -> None:
        for layer in layers:
            guards.guard_layer(layer)


# Draws get their owners in the whole model, while a rank fills its own stage of a pipeline.
HOST = PaddleHost(other_stages=True)
THIS_STAGE = PaddleHost(other_stages=False)
