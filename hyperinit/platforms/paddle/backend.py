"""PaddlePaddle behind the `Backend` interface."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle

from hyperinit import TensorSpec
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.filling.memory import environment_at_start, thread_count
from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.paddle import arrays, blocks, internals, layouts, tensors
from hyperinit.platforms.paddle.current import outside_blocks, take_seed
from hyperinit.plugins import Backend, DeviceBuffer, Recipe, TensorInfo


class PaddleBackend(Backend):
    types = (paddle.nn.Layer, paddle.Tensor, internals.Place, paddle.device.Device)

    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[object]:
        return blocks.init_on_device(device, include_buffers)

    def describe(self, model: Any) -> Iterable[TensorInfo]:
        with outside_blocks():
            return tensors.describe(model)

    def allocate(self, shape: Shape, dtype: DType, device: str) -> Array | DeviceBuffer:
        arrays.paddle_dtype(dtype)  # Refuse before the work is done.
        return super().allocate(shape, dtype, device)

    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        with outside_blocks():
            tensors.install(info, values, device)

    def read(self, tensor: Any) -> Array:
        with outside_blocks():
            return tensors.read(tensor)

    def write(self, tensor: Any, values: Array) -> None:
        with outside_blocks():
            tensors.write(tensor, values)

    def finish(self, model: Any) -> None:
        with outside_blocks():
            tensors.finish(model)

    def spec_of(self, tensor: Any) -> TensorSpec:
        return layouts.layout_of(tensor)[0]

    def devices(self) -> Sequence[str]:
        found = [
            *paddle.device.get_available_device(),
            *paddle.device.get_available_custom_device(),
        ]
        # Paddle lists a device that is alone of its kind without an index.
        return list(dict.fromkeys(["cpu", *(d if ":" in d else f"{d}:0" for d in found if d != "cpu")]))

    def default_device(self) -> str:
        return str(paddle.get_device())

    def device_name(self, device: Any) -> str:
        return tensors.device_name(device)

    def seed(self) -> int:
        return take_seed()

    def rank(self) -> int | None:
        return (
            paddle.distributed.get_rank()
            if paddle.distributed.get_world_size() > 1
            else super().rank()
        )

    def _set_recipe(self, info: TensorInfo, recipe: Recipe) -> None:
        with outside_blocks():
            tensors.set_recipe(info, recipe)

    def _all_gather(self, data: bytes) -> list[bytes] | None:
        if not paddle.distributed.is_initialized():
            return None
        messages: list[bytes] = []
        with outside_blocks():
            paddle.distributed.all_gather_object(messages, data)
        return messages

    def _threads(self) -> int:
        """Importing Paddle sets ``OMP_NUM_THREADS`` to 1 if the user had not set it."""
        own_choice = os.environ.get("OMP_NUM_THREADS") != "1"
        return thread_count(os.environ if own_choice else environment_at_start())
