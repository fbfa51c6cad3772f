"""The few functions and attributes that get past the dispatcher, and so past the recorder."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperinit.platforms.torch import cells, internals
from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.calls import swapped
from hyperinit.platforms.torch.conditions import is_guard
from hyperinit.platforms.torch.initializers import skipped_recipe
from hyperinit.platforms.torch.tracker import Tracker


class Functions(TorchFunctionMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker
        self._calling = False
        self._device_context: TorchFunctionMode | None = None

    def device_context(self) -> TorchFunctionMode | None:
        """The ``with torch.device(...)`` in force, which leaves the stack during a call."""
        return self._device_context if self._calling else internals.device_context()

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._calling, self._device_context = True, internals.device_context(sys._getframe(1))
        try:
            if handler := _HANDLERS.get(func):
                return handler(self.tracker, func, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))
        finally:
            self._calling = False


def _computed(tracker: Tracker, tensor: Tensor) -> Tensor:
    with internals.unrecorded():
        cell = tracker.pending(tensor)
        return cells.compute(tensor, cell) if cell else tensor


def _read_value(tracker: Tracker, func: Any, tensor: Tensor, /) -> Any:
    return func(_computed(tracker, tensor))


def _format(tracker: Tracker, func: Any, tensor: Tensor, spec: str, /) -> Any:
    return func(_computed(tracker, tensor) if spec else tensor, spec)


def _use_storage(tracker: Tracker, func: Any, tensor: Tensor, /) -> Any:
    """A tensor that passes for real must be so for code that takes its address, or saves it."""
    with internals.unrecorded():
        if (cell := tracker.pending(tensor)) and cell.looks_real:
            tracker.realize(cell, tensor)
    return func(tensor)


def _use_memory(tracker: Tracker, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with internals.unrecorded():
        cell = tracker.pending(tensor)
        real = cells.lend(tensor, cell) if cell else tensor
        if not internals.is_wrapper(real):
            result = func(real, *swapped(args, lambda each: _computed(tracker, each)), **kwargs)
            return tensor if result is real else result
    return func(tensor, *args, **kwargs)


def _from_data(tracker: Tracker, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Data that is sent to the meta device would be dropped, so it stays on the host."""
    template = args[0] if func is Tensor.new_tensor else None
    device = kwargs.get("device")
    if device is None:
        context = template if template is not None else internals.device_context()
        device = CPU if context is None else context.device
    if torch.device(device).type == "meta":
        kwargs["device"] = CPU
    if func in (torch.as_tensor, torch.asarray) and args and isinstance(args[0], Tensor):
        return _convert(tracker, func, *args, **kwargs)
    try:
        return func(*args, **kwargs)
    except (RuntimeError, ValueError):  # The data may be a list that holds deferred tensors.
        listed = internals.tree_map_only(Tensor, lambda each: _computed(tracker, each), args[-1:])
        return func(*args[:-1], *listed, **kwargs)


def _new(tracker: Tracker, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) in (list, tuple, np.ndarray):
        return _from_data(tracker, Tensor.new_tensor, tensor, *args, **kwargs)
    return func(tensor, *args, **kwargs)


def _index(tracker: Tracker, func: Any, tensor: Tensor, index: Any, /, *value: Any) -> Any:
    """PyTorch would make a meta tensor of a list of indices."""

    def as_index(part: Any) -> Any:
        if not isinstance(part, list | tuple | range | np.ndarray):
            return part
        indices = _from_data(tracker, torch.tensor, part, device=CPU)
        return indices if indices.numel() else indices.long()

    if tensor.is_meta:
        # PyTorch takes a short list of anything but numbers for a tuple.
        nested = (list, tuple, slice, Tensor, type(None), type(...))
        if isinstance(index, list) and len(index) < 32:
            index = tuple(index) if any(isinstance(part, nested) for part in index) else index
        index = tuple(map(as_index, index)) if isinstance(index, tuple) else as_index(index)
    return func(tensor, index, *value)


def _convert(tracker: Tracker, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A move to the device where a tensor would have been is no copy: writes must reach it."""
    result = func(tensor, *args, **kwargs)
    if result is tensor or kwargs.get("copy") or sum(a is True for a in args) > 1:
        return result
    with internals.unrecorded():
        before, after = tracker.cell(tensor), tracker.cell(result)
        same = result.dtype == tensor.dtype
        same &= "memory_format" not in kwargs or result.stride() == tensor.stride()
    return tensor if same and before and after and before.home == after.home else result


def _type(tracker: Tracker, func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch does not accept the name that it gives to the type of a meta tensor."""
    if args or kwargs:
        return _convert(tracker, func, tensor, *args, **kwargs)
    with internals.unrecorded():
        cell = tracker.pending(tensor)
        return func(torch.empty(0, dtype=tensor.dtype, device=cell.home) if cell else tensor)


def _set_data(tracker: Tracker, func: Any, tensor: Tensor, data: Any, /) -> None:
    with internals.unrecorded():
        if isinstance(data, Tensor) and cells.has_storage(tensor) and cells.has_storage(data):
            if data.is_meta and not tensor.is_meta and (tracker.cell(tensor) or not tensor.numel()):
                internals.become(tensor, torch.empty(0, dtype=tensor.dtype, device=META))
            data = tracker.to_share(tensor, data)
    func(tensor, data)
    with internals.unrecorded():
        tracker.follow(tensor)


def _get_data(tracker: Tracker, func: Any, tensor: Tensor, /, *args: Any) -> Any:
    result = func(tensor, *args)
    with internals.unrecorded():
        return tracker.follow(result)


def _device(tracker: Tracker, func: Any, tensor: Tensor, /) -> Any:
    with internals.unrecorded():
        cell = tracker.pending(tensor)
        if cell and (cell.looks_real or is_guard()):
            return func(torch.empty(0, device=cell.home))
        return func(tensor)


def _is_meta(tracker: Tracker, func: Any, tensor: Tensor, /) -> Any:
    with internals.unrecorded():
        if skipped := skipped_recipe(tensor):
            (recipe, own_generator), whole = skipped, tracker.whole(tensor)
            target = tensor if whole is None else whole
            if own_generator and not tracker.is_parameter(target):
                return False  # The initialiser runs, and its draws have that generator's values.
            if tracker.deferrable(target):
                tracker.write(target, recipe)
                return True
    return _device(tracker, func, tensor)


def _deepcopy(tracker: Tracker, func: Any, tensor: Tensor, memo: dict[int, Any], /) -> Any:
    """PyTorch copies a real tensor through its storage."""
    with internals.unrecorded():
        if cell := tracker.pending(tensor):
            cells.make_meta(cell, tensor)
        elif not internals.is_wrapper(tensor):
            result = func(tensor, memo)
            if tracker.cell(tensor):
                tracker.add_real(result, [tensor])
            return result
    return func(tensor, memo)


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
    Tensor.__format__: _format,
    Tensor.type: _type,
    Tensor.new: _new,
    Tensor.is_meta.__get__: _is_meta,
    Tensor.__deepcopy__: _deepcopy,
}
