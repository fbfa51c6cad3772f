"""The adapter's face towards the core."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from mindspore import Parameter, Tensor, nn

from hyperinit import TensorSpec
from hyperinit.core.dtypes import Array
from hyperinit.platforms.mindspore import arrays, blocks, layouts, ranks, records, tensors
from hyperinit.platforms.mindspore.innermost import outside_blocks
from hyperinit.plugins import Backend, Recipe, TensorInfo


class MindSporeBackend(Backend):
    types = (nn.Cell, Parameter, Tensor)
    _tensors_take_attributes = True

    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[object]:
        return blocks.init_on_device(device, include_buffers)

    def describe(self, model: Any) -> Iterable[TensorInfo]:
        return tensors.describe(model)

    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        tensors.install(info, values, device)

    def read(self, tensor: Any) -> Array:
        with outside_blocks():
            return arrays.to_array(arrays.local_tensor(tensor))

    def write(self, tensor: Any, values: Array) -> None:
        tensors.write(tensor, values)

    def finish(self, model: Any) -> None:
        tensors.finish(model)

    def spec_of(self, tensor: Any) -> TensorSpec:
        return layouts.spec_of(tensor)

    def devices(self) -> Sequence[str]:
        return list(dict.fromkeys(["cpu", arrays.process_device()]))

    def default_device(self) -> str:
        return arrays.process_device()

    def seed(self) -> int:
        return records.take_seed()

    def rank(self) -> int | None:
        return ranks.process_rank()

    def _layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        places = sorted(tensors.contents(model)[0], key=lambda place: place.raw_prefix.count("."))
        return [(place.prefix, place.layer) for place in places]

    def _set_recipe(self, info: TensorInfo, recipe: Recipe) -> None:
        tensors.set_recipe(info, recipe)

    def _can_defer_again(self, info: TensorInfo) -> bool:
        return tensors.is_unfilled_statistic(info)

    def _load_hooks(self, model: Any) -> Any:
        from hyperinit.platforms.mindspore.load_hooks import MindSporeLoadHooks

        return MindSporeLoadHooks()

    def _broadcast(self, message: Array, sender: int) -> None:
        with outside_blocks():
            ranks.broadcast(message, sender)

    def _all_gather(self, data: bytes) -> list[bytes] | None:
        with outside_blocks():
            return ranks.all_gather(data)
