"""Records the few calls that nearly every layer makes, without going through the dispatcher.

That detour is most of what deferring a small layer costs. A shortcut does what the `Recorder`
would, and returns ``None`` for any call that is out of the ordinary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.torch import internals, storages
from hyperinit.platforms.torch.arrays import CPU, META, numpy_dtype
from hyperinit.platforms.torch.calls import tensors_in
from hyperinit.platforms.torch.initializers import INIT, WITH_FANS, asked_for
from hyperinit.platforms.torch.recording import TorchRecording
from hyperinit.platforms.torch.seeding import has_own_seed
from hyperinit.platforms.torch.writes import filled
from hyperinit.plugins import Constant, Draw, Normal, Uniform, Unwritten

_NUMBERS_AND_NAMES = frozenset({int, float, str, type(None)})
_FACTORIES = {torch.empty: None, torch.zeros: 0, torch.ones: 1}
# Engines cut their shards with these.
_VIEWS = {
    *(torch.as_strided, torch.chunk, Tensor.chunk, Tensor.detach),
    *(Tensor.narrow, Tensor.split, Tensor.view),
}
# By their code, since model libraries replace the functions' names with wrappers.
_DRAWING = frozenset(INIT[name].__code__ for name in ("uniform_", "normal_", "kaiming_uniform_"))


def take(
    recording: TorchRecording, caller: FrameType, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Record a call that the function mode got from ``caller``, and return its result."""
    if internals.has_other_modes():
        return None
    if func in _FACTORIES:
        return _make(recording, _FACTORIES[func], args, kwargs)
    if func in _VIEWS:
        return _view(recording, func, args, kwargs)
    if func is Tensor.zero_ or (func is Tensor.fill_ and not kwargs):
        return _fill(recording, *args)
    # An initialiser hands itself over through `handle_torch_function`.
    if "tensor" in kwargs and (origin := caller.f_back) and origin.f_code in _DRAWING:
        return _draw(recording, origin.f_code, **kwargs)
    return None


def _make(
    recording: TorchRecording, value: int | None, sizes: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    device = kwargs.get("device")
    on_cpu = device is None and recording.defers() and internals.default_device_type() == "cpu"
    if not (on_cpu or device == META) or kwargs.keys() - {"device", "dtype"}:
        return None
    with internals.unrecorded():
        tensor = torch.empty(*sizes, dtype=kwargs.get("dtype"), device=META)
        if not (tensor.numel() and tensor.is_floating_point()):
            return None
        form = tensor.shape, numpy_dtype(tensor.dtype)
        recipe = Unwritten(*form) if value is None else Constant(*form, value)
        home = CPU if on_cpu else recording.reported_home
        recording.add(tensor, recipe, home).incidental = on_cpu
    return tensor


def _view(recording: TorchRecording, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not internals.is_ordinary(args[0]) or tensors_in([*args[1:], *kwargs.values()]):
        return None
    with internals.unrecorded():
        return recording.follow(func(*args, **kwargs)) if storages.has_storage(args[0]) else None


def _fill(recording: TorchRecording, tensor: Tensor, value: Any = 0) -> Tensor | None:
    with internals.unrecorded():
        is_tracked = tensor.requires_grad and torch.is_grad_enabled()
        if is_tracked or type(value) not in (int, float) or not _is_simple(recording, tensor):
            return None
        recording.write(tensor, filled(tensor, value))
    return tensor


def _draw(
    recording: TorchRecording, code: CodeType, /, tensor: Tensor, **arguments: Any
) -> Tensor | None:
    if not _NUMBERS_AND_NAMES.issuperset(map(type, arguments.values())) or has_own_seed(None):
        return None
    with internals.unrecorded():
        if not _is_simple(recording, tensor):
            return None
        shape, rule = tuple(tensor.shape), _rule(code, *arguments.items())
        distribution = rule if code.co_name in WITH_FANS else rule(shape)
        recording.write(tensor, Draw(shape, numpy_dtype(tensor.dtype), distribution))
    return tensor


def _is_simple(recording: TorchRecording, tensor: Tensor) -> bool:
    is_deferred = internals.is_ordinary(tensor) and recording.pending(tensor)
    return bool(is_deferred and tensor.is_floating_point() and tensor.numel())


@functools.lru_cache(maxsize=256)
def _rule(code: CodeType, *arguments: tuple[str, Any]) -> Callable[[Shape], Uniform | Normal]:
    """The distribution that an initialiser asks for, as a function of the shape."""
    rule = functools.partial(asked_for, FunctionType(code, INIT), dict(arguments))
    return functools.lru_cache(maxsize=256)(rule)
