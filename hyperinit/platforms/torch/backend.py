"""The PyTorch backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from hyperinit import TensorSpec
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import UsageTypeError
from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.torch import (
    blocks,
    fsdp,
    hyper_parallel,
    internals,
    layouts,
    optimizers,
    storages,
    subclasses,
    tensors,
)
from hyperinit.platforms.torch.arrays import as_array, as_tensor, empty_array
from hyperinit.platforms.torch.host import HOST
from hyperinit.plugins import Backend, DeviceBuffer, Recipe, TensorInfo, UsageError
from hyperinit.recording.blocks import settle_open_block
from hyperinit.recording.members import Place, places


def _device(name: str) -> torch.device:
    return torch.device(name.replace("gpu", "cuda"))


def _plainly() -> AbstractContextManager[None]:
    """A tensor that is made under the caller's ``inference_mode`` could never be trained."""
    return _outside_inference() if torch.is_inference_mode_enabled() else internals.unrecorded()


@contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), internals.unrecorded():
        yield


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def _has_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class TorchBackend(Backend):
    types = (torch.nn.Module, torch.Tensor, torch.device)
    _tensors_take_attributes = True

    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[None]:
        return blocks.init_on_device(_device(device), include_buffers)

    def describe(self, model: Any) -> list[TensorInfo]:
        if not isinstance(model, torch.nn.Module):
            raise UsageTypeError(f"Expected a torch.nn.Module, not {type(model).__qualname__}.")
        for module in model.modules():
            fsdp.reshard(module)
            hyper_parallel.prepare(module)
        with _plainly():
            settle_open_block(HOST)
            return list(tensors.describe(model))

    def allocate(self, shape: Shape, dtype: DType, device: str) -> Array | DeviceBuffer:
        with _plainly():
            if device == "cpu":
                return empty_array(shape, dtype)
            from hyperinit.platforms.torch.accelerator import AcceleratorBuffer

            return AcceleratorBuffer(shape, dtype, _device(device))

    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        with _plainly():
            tensors.install(info, as_tensor(values) if device == "cpu" else values.tensor)

    def finish(self, model: Any) -> None:
        with _plainly():
            tensors.finish(model)
        with blocks.suspended():  # A shard of a wrapper subclass needs its own dispatch.
            fsdp.adopt_shards(model)

    def read(self, tensor: Any) -> Array:
        with internals.unrecorded():
            if tensor.is_meta:
                raise UsageError("A meta tensor has no values. Materialise or load it first.")
            local = internals.local_tensor(tensor)
            if not storages.has_storage(local):
                raise UsageError("A sparse, quantised or nested tensor cannot be read. Densify it.")
            return as_array(local)

    def write(self, tensor: Any, values: Array) -> None:
        if self._is_opaque(tensor):
            with blocks.suspended():
                subclasses.copy_into(tensor, as_tensor(values))
            return
        with internals.unrecorded(), torch.no_grad():
            if tensor.is_meta:
                raise UsageError("A meta tensor has no memory. Materialise or load it first.")
            if values.size:
                internals.local_tensor(tensor).copy_(as_tensor(values))

    def spec_of(self, tensor: Any) -> TensorSpec:
        if not isinstance(tensor, torch.Tensor):
            raise UsageTypeError(f"Expected a tensor, not {type(tensor).__qualname__}.")
        with internals.unrecorded():
            return layouts.spec_of(tensor)

    def devices(self) -> Sequence[str]:
        if (accelerator := _accelerator()) is None:
            return ["cpu"]
        count = torch.accelerator.device_count()
        return ["cpu", *(f"{accelerator.type}:{index}" for index in range(count))]

    def default_device(self) -> str:
        context = internals.device_context()
        return "cpu" if context is None or context.device.type == "meta" else str(context.device)

    def seed(self) -> int:
        return storages.take_seed()

    def rank(self) -> int | None:
        return int(torch.distributed.get_rank()) if _has_process_group() else super().rank()

    def _layers(self, model: Any) -> list[tuple[str, Any]]:
        return [(place.prefix, place.layer) for place in places(HOST, Place(model))]

    def _set_recipe(self, info: TensorInfo, recipe: Recipe) -> None:
        with _plainly():
            tensors.set_recipe(info, recipe)

    def _can_defer_again(self, info: TensorInfo) -> bool:
        with _plainly():
            storage = storages.storage_of(info.tensor)
            is_ours = storage is not None and storage.made_in and storage.holder
            return bool(storage and is_ours and len(storage.live_tensors(info.tensor)) == 1)

    def _load_hooks(self, model: Any) -> Any:
        from hyperinit.platforms.torch.load_hooks import TorchLoadHooks

        return TorchLoadHooks(model)

    def _is_opaque(self, tensor: Any) -> bool:
        return subclasses.is_opaque(tensor)

    def _check_load(self, info: TensorInfo, source: Any) -> None:
        tensors.refuse_values_kept_elsewhere(info)
        with blocks.suspended():
            subclasses.check_load(info.tensor, source)

    def _copy(self, tensor: Any, source: Any) -> None:
        with blocks.suspended():
            subclasses.copy_into(tensor, source)

    def _broadcast(self, message: Array, sender: int) -> None:
        accelerator = _accelerator()
        served = str(torch.distributed.get_backend_config())  # such as "cpu:gloo,cuda:nccl"
        with _plainly():
            host = as_tensor(message)
            sent = (
                host.to(accelerator) if accelerator and f"{accelerator.type}:" in served else host
            )
            torch.distributed.broadcast(sent, sender)
            if sent is not host:
                host.copy_(sent)

    def _optimizer_state(
        self, thing: Any, stored: Mapping[str, Any], names: Mapping[int, Sequence[str]]
    ) -> Any:
        return optimizers.optimizer_state(thing, stored, names)

    def _all_gather(self, data: bytes) -> list[bytes] | None:
        if not _has_process_group():
            return None
        messages = [b""] * torch.distributed.get_world_size()
        with internals.unrecorded():
            torch.distributed.all_gather_object(messages, data)
        return messages
