"""The functions of ``torch.nn.init`` that operators alone do not explain.

They are recognised on the call stack. Patching them would miss the many modules that import
them by name.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, NamedTuple

import torch

from hyperinit.core.dtypes import Array
from hyperinit.core.layout.boxes import Shape
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, as_array
from hyperinit.platforms.torch.replay import one_thread
from hyperinit.platforms.torch.seeding import has_own_seed
from hyperinit.plugins import Draw, Normal, Recipe, Replay, Sampler, TruncatedNormal, Uniform
from hyperinit.recording.generators import undisturbed

WITH_FANS = {"kaiming_uniform_", "kaiming_normal_", "xavier_uniform_", "xavier_normal_"}
INIT = vars(torch.nn.init)
# Each of these is one recipe, whatever operators a version of PyTorch makes it of.
WHOLE = (internals.TRUNCATED_NORMAL, "orthogonal_", "sparse_", "dirac_")
# In newer versions they all start by asking whether the tensor is on the meta device.
ALL_ASK_FIRST = all("is_meta" in inspect.unwrap(INIT[n]).__code__.co_names for n in WHOLE)


class _Running(NamedTuple):
    function: Callable[..., Any]
    tensor: torch.Tensor
    arguments: dict[str, Any]  # without the tensor
    generator: torch.Generator | None


def _running(names: Collection[str]) -> _Running | None:
    """The named function of ``torch.nn.init``, if it is what called into PyTorch."""
    frame = sys._getframe(2)
    for _ in range(14):
        code = frame.f_code
        if frame.f_globals is INIT and code.co_name in names:
            values = frame.f_locals
            arguments = {name: values[name] for name in code.co_varnames[1 : code.co_argcount]}
            if "generator" in arguments:
                arguments["generator"] = None
            tensor = values[code.co_varnames[0]]
            return _Running(FunctionType(code, INIT), tensor, arguments, values.get("generator"))
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None


def with_fans(shape: Shape, drawn: Uniform | Normal) -> Any:
    """The distribution as a function of the shape, if Kaiming's or Xavier's rule chose it."""
    running = _running(WITH_FANS)
    if running is None:
        return drawn
    function, _, arguments, _ = running
    return lambda other: drawn if other == shape else asked_for(function, arguments, other)


def asked_for(function: Callable[..., Any], arguments: dict[str, Any], shape: Shape) -> Any:
    """The distribution that an initialiser would draw from, for a tensor of this shape."""
    with internals.unrecorded():
        return function(_Listener(shape), **arguments)


class _Listener:
    """Stands in for a tensor, and answers an initialiser with the distribution that it asks for."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def uniform_(self, low: float, high: float, generator: None) -> Uniform:
        return Uniform(float(low), float(high))

    def normal_(self, mean: float, std: float, generator: None) -> Normal:
        return Normal(float(mean), float(std))


def running_recipe() -> tuple[torch.Tensor, Recipe, bool] | None:
    """The tensor and the recipe of the running initialiser, if that is recorded as a whole.

    With them comes whether the initialiser was given a generator of the model's own.
    """
    running = _running(WHOLE)
    if running is None:
        return None
    return running.tensor, _recipe(running), has_own_seed(running.generator)


def _recipe(running: _Running) -> Recipe:
    function, tensor, arguments, _ = running
    shape, dtype = tuple(tensor.shape), tensor.dtype
    name = function.__name__.rstrip("_")
    if "mean" in arguments:
        bounded = TruncatedNormal(*(float(arguments[key]) for key in ("mean", "std", "a", "b")))
        return Draw(shape, dtype, bounded)

    def run(shape: Shape, **changes: Any) -> Array:
        with internals.unrecorded(), one_thread():
            blank = torch.empty(shape, dtype=dtype, device=CPU)
            return as_array(function(blank, **arguments | changes))

    def on_global_generator(shape: Shape, seed: int) -> Array:
        with internals.unrecorded(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return run(shape)

    def sample(shape: Shape, seed: int) -> Array:
        if name == "sparse":  # It uses the global generator whichever it is given.
            return undisturbed(name, lambda: on_global_generator(shape, seed))
        return run(shape, generator=torch.Generator().manual_seed(seed))

    if "generator" in arguments:
        return Draw(shape, dtype, Sampler(name, sample))
    return Replay(shape, dtype, name, lambda: run(shape))
