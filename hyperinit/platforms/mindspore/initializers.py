"""Turns MindSpore's initialisers into recipes."""

from __future__ import annotations

import copy
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mindspore.common import initializer as native

from hyperinit.core.dtypes import FLOAT32, Array, DType, is_floating
from hyperinit.core.errors import warn
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.random.stream import Distribution
from hyperinit.platforms.mindspore import internals
from hyperinit.platforms.mindspore.innermost import outside_blocks
from hyperinit.plugins import (
    Constant,
    Draw,
    Normal,
    Recipe,
    RecipeError,
    Replay,
    Sampler,
    TruncatedNormal,
    Uniform,
    cast,
)
from hyperinit.recording.generators import generator_states, undisturbed


def _within(bound: float) -> Uniform:
    return Uniform(-abs(bound), abs(bound))


def _he_std(init: Any, shape: Shape) -> float:
    gain: float = internals.gain(init.nonlinearity, init.negative_slope)
    return gain / math.sqrt(internals.fan(shape, init.mode))


def _xavier_scale(init: Any, shape: Shape, numerator: float) -> float:
    return float(init.gain * math.sqrt(numerator / sum(internals.fans(shape))))


def _variance_scaling(init: Any, shape: Shape) -> Distribution:
    fan_in, fan_out = internals.fans(shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out}.get(init.mode, (fan_in + fan_out) / 2)
    variance = init.scale / max(1.0, fan)
    if init.distribution == "untruncated_normal":
        return Normal(0.0, math.sqrt(variance))
    return _within(math.sqrt(3 * variance))  # MindSpore's "truncated_normal" is uniform too.


_DISTRIBUTIONS: dict[type, Callable[[Any, Shape], Distribution]] = {
    native.Uniform: lambda init, _: _within(init.scale),
    native.Normal: lambda init, _: Normal(init.mean, init.sigma),
    native.TruncatedNormal: lambda init, _: TruncatedNormal(init.mean, init.sigma, init.a, init.b),
    native.XavierUniform: lambda init, shape: _within(_xavier_scale(init, shape, 6)),
    native.XavierNormal: lambda init, shape: Normal(0.0, _xavier_scale(init, shape, 2)),
    native.HeUniform: lambda init, shape: _within(math.sqrt(3) * _he_std(init, shape)),
    native.HeNormal: lambda init, shape: Normal(0.0, _he_std(init, shape)),
    native.VarianceScaling: _variance_scaling,
}
_CONSTANTS: dict[type, Callable[[Any], Any]] = {
    native.Zero: lambda _: 0,
    native.One: lambda _: 1,
    native.Constant: lambda init: init.value,
}
_PATTERNS = (native.Identity, native.Dirac)
_SAMPLERS = (native.Orthogonal, native.Sparse)

# By their code, so that a subclass that only presets arguments counts as its base.
_KINDS = {
    internals.fill_method(kind): kind
    for kind in (*_DISTRIBUTIONS, *_CONSTANTS, *_PATTERNS, *_SAMPLERS)
}

_global_generators = threading.RLock()


def recipe_from(initializer: Any, shape: Shape, dtype: DType) -> Recipe:
    """What an ``Initializer`` would write."""
    init = copy.copy(initializer)  # The model's code may go on to change its settings.
    kind = _KINDS.get(internals.fill_method(type(init)))
    name = type(init).__name__
    if kind in _CONSTANTS:
        return Constant(shape, dtype, _CONSTANTS[kind](init))
    if 0 in shape:
        return Constant(shape, dtype, 0)
    if kind in _DISTRIBUTIONS:
        drawn = dtype if is_floating(dtype) else FLOAT32
        return cast(Draw(shape, drawn, partial(_DISTRIBUTIONS[kind], init)), dtype)
    if kind is not None:  # A shape that it refuses is refused now, as in plain construction.
        _sample(init, dtype, (*shape[:1], *(1 for _ in shape[1:])), 0)
    if kind in _PATTERNS:
        return Replay(shape, dtype, name, partial(_run, init, dtype, shape))
    return Draw(shape, dtype, Sampler(name, partial(_sample, init, dtype)))


def _run(init: Any, dtype: DType, shape: Shape) -> Array:
    values = np.zeros(shape, dtype if dtype.kind != "V" else FLOAT32)
    with outside_blocks():
        init(values)
    return values


def _sample(initializer: Any, dtype: DType, shape: Shape, seed: int) -> Array:
    """Run an initialiser so that its values depend on the seed alone."""

    used_our_seed, name = False, type(initializer).__qualname__

    def attempt() -> Array:
        nonlocal used_our_seed
        init = _reseeded(initializer, seed)
        with _seeded(seed):
            before = generator_states()
            values = _run(init, dtype, shape)
            used_our_seed = before != generator_states()
        _warn_if_it_counts(initializer, init)
        return values

    values = undisturbed(name, attempt)
    if not used_our_seed and not np.array_equal(values, attempt(), equal_nan=True):
        raise RecipeError(
            f"The initialiser {name} gave different values for the same seed, so shards would not "
            "join. Let it draw from numpy.random's global generator, or from a generator that is "
            "one of its attributes."
        )
    return values


def _reseeded(initializer: Any, seed: int) -> Any:
    init = copy.copy(initializer)
    for name, value in vars(initializer).items():
        if isinstance(value, np.random.Generator):
            setattr(init, name, np.random.default_rng(seed))
        elif isinstance(value, np.random.RandomState):
            setattr(init, name, np.random.RandomState(divmod(seed, 1 << 32)))
        elif isinstance(value, random.Random):
            setattr(init, name, random.Random(seed))
    if getattr(init, "_seed", None) is None:
        init.seed = seed % (1 << 30)
    return init


def _warn_if_it_counts(before: Any, after: Any) -> None:
    for name, value in vars(before).items():
        if isinstance(value, int | float) and getattr(after, name, None) != value:
            warn(
                f"The initialiser {type(before).__qualname__} changes its own {name!r}. Every "
                "tensor is filled from the state that it had when the model was built."
            )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, and put each back afterwards."""
    with _global_generators, outside_blocks(), internals.operator_seeds(seed % (1 << 31)):
        numpy_state: Any = np.random.get_state(legacy=False)
        python_state = random.getstate()
        try:
            np.random.seed(divmod(seed, 1 << 32))
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
