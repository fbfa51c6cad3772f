"""PaddlePaddle behind the `Backend` interface."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from hyperinit import TensorSpec
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import warn
from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.paddle import (
    arrays,
    blocks,
    describing,
    guards,
    internals,
    layouts,
    operands,
    optimizers,
    records,
)
from hyperinit.platforms.paddle.host import THIS_STAGE
from hyperinit.platforms.paddle.records import outside_blocks
from hyperinit.platforms.paddle.views import RealMemory, View
from hyperinit.plugins import Backend, DeviceBuffer, Recipe, TensorInfo, as_dtype
from hyperinit.recording import members, ownership
from hyperinit.recording.filled import join_views, note_place


class PaddleBackend(Backend):
    types = (paddle.nn.Layer, paddle.Tensor, *internals.DEVICE_TYPES)
    _tensors_take_attributes = True

    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[object]:
        return blocks.init_on_device(device, include_buffers)

    def describe(self, model: Any) -> Iterable[TensorInfo]:
        return describing.describe(model)

    def allocate(self, shape: Shape, dtype: DType, device: str) -> Array | DeviceBuffer:
        arrays.paddle_dtype(dtype)  # Refuse before the work is done.
        return super().allocate(shape, dtype, device)

    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        tensor, place = info.tensor, internals.place_named(device)
        with outside_blocks():
            filled, record = arrays.to_tensor(values, place), records.record_of(tensor)
            if tensor.is_dist():
                mesh, placements = tensor.process_mesh, internals.placements_of(tensor)
                filled = paddle.Tensor(
                    filled, dims=tensor.shape, process_mesh=mesh, placements=placements, place=place
                )
            elif record and (view := record.view or View.of(tensor)).dtype == record.whole.dtype:
                note_place(info, record.storage, view.geometry)
            internals.replace_data(tensor, filled)
            guards.release_tensor(tensor)

    def read(self, tensor: Any) -> Array:
        guards.refuse_if_deferred(tensor)
        if not internals.has_memory(tensor):
            return np.empty(internals.local_shape(tensor), as_dtype(tensor.dtype))
        with outside_blocks():
            return arrays.to_array(internals.local_part(tensor))

    def write(self, tensor: Any, values: Array) -> None:
        guards.refuse_if_deferred(tensor)
        if values.size:
            with outside_blocks():
                source = arrays.to_tensor(np.require(values, requirements=["C", "W"]))
                internals.local_part(tensor).set_value(source)

    def finish(self, model: Any) -> None:
        """Join views to their bases, and take our guards off the layers that are filled."""
        with outside_blocks():
            places, found = members.walk(THIS_STAGE, model)
            for member in found:
                if not layouts.is_held_here(member.tensor):
                    guards.release_tensor(member.tensor)
            join_views(RealMemory(), found)
            waiting = {id(member.layer) for member in found if records.record_of(member.tensor)}
            for layer in (place.layer for place in places if id(place.layer) not in waiting):
                guards.release_layer(layer)
                ownership.release(THIS_STAGE, layer)
                if internals.lacks_fused_weight(layer) and all(
                    each.place.is_gpu_place() for each in layer.parameters()
                ):
                    layer.flatten_parameters()

    def spec_of(self, tensor: Any) -> TensorSpec:
        return layouts.layout_of(tensor)[0]

    def devices(self) -> Sequence[str]:
        found = paddle.device.get_available_device() + paddle.device.get_available_custom_device()
        # Paddle lists a device that is alone of its kind without an index.
        indexed = (name if ":" in name else f"{name}:0" for name in found if name != "cpu")
        return ["cpu", *dict.fromkeys(indexed)]

    def default_device(self) -> str:
        return str(paddle.get_device())

    def device_name(self, device: Any) -> str:
        return describing.device_name(device)

    def seed(self) -> int:
        return operands.take_seed()

    def rank(self) -> int | None:
        has_ranks = paddle.distributed.get_world_size() > 1
        return paddle.distributed.get_rank() if has_ranks else super().rank()

    def _layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        places = members.places(THIS_STAGE, members.Place(model))
        return [(place.prefix, place.layer) for place in places]

    def _load_hooks(self, model: Any) -> None:
        """Paddle has none. Its wrappers and libraries override the loader only for names."""
        if not getattr(type(model).set_state_dict, "__module__", "paddle").startswith("paddle"):
            warn(
                f"{type(model).__name__} has a set_state_dict of its own, which load does not "
                "call. If it converts the state, load a dictionary that is converted alike."
            )

    def _set_recipe(self, info: TensorInfo, recipe: Recipe) -> None:
        with outside_blocks():
            records.write(info.tensor, recipe)
            guards.guard_tensor(info.tensor)

    def _optimizer_state(
        self, thing: Any, stored: Mapping[str, Any], names: Mapping[int, Sequence[str]]
    ) -> Any:
        with outside_blocks():
            return optimizers.optimizer_state(thing, stored)

    def _broadcast(self, message: Array, sender: int) -> None:
        words = message.view("int32")
        with outside_blocks():
            sent = paddle.to_tensor(words)
            paddle.distributed.broadcast(sent, sender)
            words[...] = sent.numpy()

    def _all_gather(self, data: bytes) -> list[bytes] | None:
        if not paddle.distributed.is_initialized():
            return None
        messages: list[bytes] = []
        with outside_blocks():
            paddle.distributed.all_gather_object(messages, data)
        return messages
