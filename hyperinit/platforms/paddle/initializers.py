"""Paddle's initialisers as recipes. Those that users write are recorded operation by operation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.nn import initializer

from hyperinit.core.dtypes import FLOAT32, Array, DType, is_floating
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.random.stream import Distribution
from hyperinit.platforms.paddle import arrays, internals
from hyperinit.platforms.paddle.replay import replaying
from hyperinit.plugins import (
    Draw,
    Normal,
    Recipe,
    Replay,
    Sampler,
    TruncatedNormal,
    Uniform,
    as_dtype,
)

# These write into a tensor's memory. The others give it new memory, which its views do not see.
IN_PLACE = (
    initializer.ConstantInitializer,
    initializer.NumpyArrayInitializer,
    initializer.Bilinear,
)


def recipe_for(kind: type, init: Any, tensor: Any) -> Recipe | None:
    """What ``init``, a ``kind`` of initialiser, does. ``None`` leaves it to Paddle's own code."""
    shape, dtype = tuple(tensor.shape), as_dtype(tensor.dtype)
    settings = [getattr(init, name) for name in internals.SETTINGS[kind]]
    if kind in _EXACT:
        return _EXACT[kind](shape, dtype, *settings)
    if not is_floating(dtype) or internals.has_own_seed(init):
        return None
    if kind is initializer.Orthogonal:
        return _orthogonal(shape, dtype, *settings)
    if kind in _BY_FANS:
        return Draw(shape, dtype, lambda whole: _BY_FANS[kind](*_fans(whole), *settings))
    return Draw(shape, dtype, _FIXED[kind](*map(float, settings)))


def draws(kind: type, init: Any) -> bool:
    """Whether it takes values from Paddle's generator."""
    return kind not in _EXACT and not internals.has_own_seed(init)


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    field = math.prod(shape[2:])
    return shape[1] * field, shape[0] * field


def _xavier(
    fan_in: float, fan_out: float, uniform: bool, given_in: Any, given_out: Any, gain: float
) -> Distribution:
    fan_in = fan_in if given_in is None else given_in
    fan_out = fan_out if given_out is None else given_out
    std = gain * math.sqrt(2 / (fan_in + fan_out)) if fan_in and fan_out else 0.0
    return _centred(std, uniform)


def _kaiming(
    fan_in: int, fan_out: int, uniform: bool, given: Any, mode: str, activation: str, slope: float
) -> Distribution:
    fan = fan_out if mode == "fan_out" else fan_in if given is None else given
    return _centred(initializer.calculate_gain(activation, slope) / math.sqrt(fan), uniform)


def _centred(std: float, uniform: bool) -> Distribution:
    bound = math.sqrt(3) * abs(std)
    return Uniform(-bound, bound) if uniform else Normal(0.0, abs(std))


def _orthogonal(shape: Shape, dtype: DType, gain: float) -> Recipe | None:
    """Paddle's method. Its generator is shared with other threads, and takes only 32 bits."""

    def sample(whole: Shape, seed: int) -> Array:
        rows, columns = whole[0], math.prod(whole[1:])
        size = (max(rows, columns), min(rows, columns))
        noise = np.random.default_rng(seed).standard_normal(size, precision)
        with replaying(), internals.one_thread():
            q, r = paddle.linalg.qr(arrays.to_tensor(noise))
            q = q * paddle.sign(paddle.diag(r)) * gain
            return arrays.to_array((q.T if rows < columns else q).reshape(whole))

    precision = dtype if dtype == np.float64 else FLOAT32
    return Draw(shape, dtype, Sampler("orthogonal", sample)) if len(shape) >= 2 else None


def _assigned(shape: Shape, dtype: DType, values: Array) -> Recipe | None:
    """The tensor takes the shape of the values, as in Paddle."""
    if dtype.itemsize == 2 or dtype.kind not in "fiu":
        if not is_floating(dtype):
            return None
        rounded = arrays.to_tensor(np.array(values, FLOAT32, order="C"))
        return arrays.recipe_of_values(arrays.to_array(rounded.cast(arrays.paddle_dtype(dtype))))
    return arrays.recipe_of_values(np.array(values, dtype, order="C"))


def _replayed(init: Any, shape: Shape, dtype: DType) -> Recipe:
    def run() -> Array:
        with replaying():
            tensor = arrays.untouched_zeros(shape, dtype)
            init.forward(tensor) if isinstance(init, initializer.Bilinear) else init(tensor)
            return arrays.to_array(tensor)

    return Replay(shape, dtype, type(init).__name__.lower(), run)


def _bilinear(shape: Shape, dtype: DType) -> Recipe | None:
    if len(shape) != 4 or shape[2] != shape[3]:
        return None
    return _replayed(initializer.Bilinear(), shape, FLOAT32)  # Paddle changes any dtype to this.


def _dirac(shape: Shape, dtype: DType, groups: int) -> Recipe | None:
    if len(shape) not in (3, 4, 5) or shape[0] % groups:
        return None
    return _replayed(initializer.Dirac(groups), shape, dtype)


_EXACT: dict[type, Callable[..., Recipe | None]] = {
    initializer.ConstantInitializer: lambda shape, dtype, v: arrays.constant(
        shape, dtype, float(v)
    ),
    initializer.NumpyArrayInitializer: _assigned,
    initializer.Bilinear: _bilinear,
    initializer.Dirac: _dirac,
}
_FIXED: dict[type, Callable[..., Distribution]] = {
    initializer.UniformInitializer: Uniform,
    initializer.NormalInitializer: Normal,
    initializer.TruncatedNormalInitializer: TruncatedNormal,
}
_BY_FANS: dict[type, Callable[..., Distribution]] = {
    initializer.XavierInitializer: _xavier,
    initializer.MSRAInitializer: _kaiming,
}
