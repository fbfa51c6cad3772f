"""The few functions and attributes that get past the dispatcher, and so past the recorder."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperinit.platforms.torch import (
    hyper_parallel,
    initializers,
    internals,
    records,
    shortcuts,
    storages,
)
from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.calls import swapped
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.platforms.torch.recording import TorchRecording
from hyperinit.platforms.torch.seeding import warn_of_ignored_seed
from hyperinit.platforms.torch.storage_guards import guard_storage
from hyperinit.recording.conditions import is_guard

_PICKLED = (
    "was pickled or saved while it was deferred, which keeps no values. Copy it with "
    "copy.deepcopy, or save it after materialize."
)


class Functions(TorchFunctionMode):
    def __init__(self, recording: TorchRecording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA or BLOCKS.current is None:
            return func(*args, **kwargs)
        # A `with torch.device(...)` leaves the stack of modes while it calls us.
        caller = sys._getframe(1)
        self.recording.call_context = (internals.device_context(caller),)
        try:
            if handler := _HANDLERS.get(func):
                result = handler(self.recording, func, *args, **kwargs)
            elif (result := shortcuts.take(self.recording, caller, func, args, kwargs)) is None:
                result = func(*args, **kwargs)
            if not initializers.ALL_ASK_FIRST and _is_a_write(func):
                _record_initializer(self.recording)  # The last of its writes is replaced too.
            return result
        except RuntimeError as error:
            if _is_a_write(func) or "out" in kwargs or "same device" not in str(error):
                raise
            return _on_stand_ins(self.recording, func, args, kwargs)
        finally:
            self.recording.call_context = None


def _is_a_write(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _on_stand_ins(recording: TorchRecording, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some functions compare the devices of their arguments, and of tensors that they make."""

    def on_meta(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_meta else recording.host.stand_in(tensor)

    with internals.unrecorded():
        args, kwargs = internals.tree_map_only(Tensor, on_meta, (args, kwargs))
    return func(*args, **kwargs)


def _computed(recording: TorchRecording, tensor: Tensor) -> Tensor:
    with internals.unrecorded():
        storage = recording.pending(tensor)
        return storages.compute(tensor, storage) if storage else tensor


def _read_value(recording: TorchRecording, func: Any, tensor: Tensor, /) -> Any:
    return func(_computed(recording, tensor))


def _format(recording: TorchRecording, func: Any, tensor: Tensor, spec: str, /) -> Any:
    return func(_computed(recording, tensor) if spec else tensor, spec)


def _use_storage(recording: TorchRecording, func: Any, tensor: Tensor, /) -> Any:
    """A tensor that passes for real must be so for code that takes its address, or saves it."""
    with internals.unrecorded():
        if (storage := recording.pending(tensor)) and storage.looks_real:
            storages.make_real(storage, tensor)
    result = func(tensor)
    guard_storage(result, tensor)  # It may be kept, and written after the block.
    return result


def _use_memory(
    recording: TorchRecording, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    with internals.unrecorded():
        storage = recording.pending(tensor)
        real = storages.lend(tensor, storage) if storage else tensor
        if not internals.is_wrapper(real):
            result = func(real, *swapped(args, lambda each: _computed(recording, each)), **kwargs)
            return tensor if result is real else result
    return func(tensor, *args, **kwargs)


def _from_data(recording: TorchRecording, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Data that is sent to the meta device would be dropped, so it goes where that stands for."""
    template = args[0] if func is Tensor.new_tensor else None
    device = kwargs.get("device")
    if device is None:
        context = template if template is not None else internals.device_context()
        device = CPU if context is None else context.device
    if torch.device(device).type == "meta":
        kwargs["device"] = recording.reported_home
    if func in (torch.as_tensor, torch.asarray) and args and isinstance(args[0], Tensor):
        return _convert(recording, func, *args, **kwargs)
    try:
        return func(*args, **kwargs)
    except (RuntimeError, ValueError):  # The data may be a list that holds deferred tensors.
        listed = internals.tree_map_only(Tensor, lambda each: _computed(recording, each), args[-1:])
        return func(*args[:-1], *listed, **kwargs)


def _new(recording: TorchRecording, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) in (list, tuple, np.ndarray):
        return _from_data(recording, Tensor.new_tensor, tensor, *args, **kwargs)
    return func(tensor, *args, **kwargs)


def _index(recording: TorchRecording, func: Any, tensor: Tensor, index: Any, /, *value: Any) -> Any:
    """PyTorch would make a meta tensor of a list of indices."""

    def as_index(part: Any) -> Any:
        if not isinstance(part, list | tuple | range | np.ndarray):
            return part
        indices = _from_data(recording, torch.tensor, part, device=CPU)
        return indices if indices.numel() else indices.long()

    if tensor.is_meta:
        # PyTorch takes a short list of anything but numbers for a tuple.
        nested = (list, tuple, slice, Tensor, type(None), type(...))
        if isinstance(index, list) and len(index) < 32:
            index = tuple(index) if any(isinstance(part, nested) for part in index) else index
        index = tuple(map(as_index, index)) if isinstance(index, tuple) else as_index(index)
    return func(tensor, index, *value)


def _convert(
    recording: TorchRecording, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """A move to the device where a tensor would have been is no copy: writes must reach it."""
    result = func(tensor, *args, **kwargs)
    if result is tensor or kwargs.get("copy") or sum(a is True for a in args) > 1:
        return result
    with internals.unrecorded():
        before, after = recording.storage_of(tensor), recording.storage_of(result)
        same = result.dtype == tensor.dtype
        same &= "memory_format" not in kwargs or result.stride() == tensor.stride()
    return tensor if same and before and after and before.home == after.home else result


def _type(
    recording: TorchRecording, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch does not accept the name that it gives to the type of a meta tensor."""
    if args or kwargs:
        return _convert(recording, func, tensor, *args, **kwargs)
    with internals.unrecorded():
        storage = recording.pending(tensor)
        return func(torch.empty(0, dtype=tensor.dtype, device=storage.home) if storage else tensor)


def _set_data(recording: TorchRecording, func: Any, tensor: Tensor, data: Any, /) -> None:
    with hyper_parallel.keeping_the_whole(tensor, data):
        with internals.unrecorded():
            if (
                isinstance(data, Tensor)
                and storages.has_storage(tensor)
                and storages.has_storage(data)
            ):
                if (
                    data.is_meta
                    and not tensor.is_meta
                    and (recording.storage_of(tensor) or not tensor.numel())
                ):
                    internals.become(tensor, torch.empty(0, dtype=tensor.dtype, device=META))
                data = recording.to_share(tensor, data)
        func(tensor, data)
        with internals.unrecorded():
            recording.follow(tensor)


def _get_data(recording: TorchRecording, func: Any, tensor: Tensor, /, *args: Any) -> Any:
    result = func(tensor, *args)
    with internals.unrecorded():
        return recording.follow(result)


def _device(recording: TorchRecording, func: Any, tensor: Tensor, /) -> Any:
    with internals.unrecorded():
        storage = recording.pending(tensor)
        if storage and (storage.looks_real or is_guard("torch", torch.nn.Module)):
            return func(torch.empty(0, device=storage.home))
        if storage:
            recording.reported_home = storage.home
        return func(tensor)


def _is_meta(recording: TorchRecording, func: Any, tensor: Tensor, /) -> Any:
    if internals.caller(internals.STATE_LOADER, "torch.nn.modules.module", depth=3):
        return False  # It asks in order to warn that its copy is lost, but here that is recorded.
    recorded = _record_initializer(recording)
    return _device(recording, func, tensor) if recorded is None else recorded


def _record_initializer(recording: TorchRecording) -> bool | None:
    """Give the running initialiser's tensor its recipe. False: that initialiser has to run."""
    with internals.unrecorded():
        if running := initializers.running_recipe():
            tensor, recipe, own_generator = running
            target = tensor if (whole := recording.whole(tensor)) is None else whole
            if own_generator and not recording.is_parameter(target):
                return False  # Its draws then have that generator's values.
            if recording.deferrable(target):
                if own_generator and recipe.random:
                    warn_of_ignored_seed()
                recording.write(target, recipe)
                return True
    return None


def _deepcopy(recording: TorchRecording, func: Any, tensor: Tensor, memo: dict[int, Any], /) -> Any:
    """PyTorch copies a real tensor through its storage."""
    with internals.unrecorded():
        if storage := recording.pending(tensor):
            storages.make_meta(storage, tensor)
        elif not internals.is_wrapper(tensor):
            result = func(tensor, memo)
            if recording.storage_of(tensor):
                recording.add_real(result, [tensor])
            return result
        elif internals.is_dtensor(tensor):
            # Its mesh holds real tensors, whose copying inside `func` would not come by here.
            copy.deepcopy(tensor.device_mesh, memo)
    return func(tensor, memo)


def _empty_strided(recording: TorchRecording, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unpickling a meta tensor makes one so, whose values would pass for never written."""
    tensor = func(*args, **kwargs)
    if internals.caller(internals.META_UNPICKLER, "torch._utils", depth=3):
        with internals.unrecorded():
            records.spoil(tensor, _PICKLED)
    return tensor


_METADATA = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("dtype", "grad_fn", "is_leaf", "ndim", "shape")),
}
_READS = ("item", "tolist", "__bool__", "__complex__", "__float__", "__index__", "__int__")
_ADDRESSES = ("data_ptr", "share_memory_", "storage", "untyped_storage")
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name): _read_value for name in _READS},
    **dict.fromkeys([Tensor.numpy, Tensor.__array__, Tensor.apply_, Tensor.map_], _use_memory),
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor], _from_data),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _index),
    **dict.fromkeys([Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as], _convert),
    **dict.fromkeys([Tensor.data.__get__, Tensor.as_subclass], _get_data),
    Tensor.data.__set__: _set_data,
    **dict.fromkeys(
        [Tensor.device.__get__, Tensor.is_cpu.__get__, Tensor.is_cuda.__get__], _device
    ),
    **{getattr(Tensor, name): _use_storage for name in _ADDRESSES},
    torch.empty_strided: _empty_strided,
    Tensor.__format__: _format,
    Tensor.type: _type,
    Tensor.new: _new,
    Tensor.is_meta.__get__: _is_meta,
    Tensor.__deepcopy__: _deepcopy,
}
