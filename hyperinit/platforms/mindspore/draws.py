"""MindSpore's random operators as recipes, so that they follow the seed.

The CPU build has no kernel for most of them, so they cannot be left for MindSpore to replay.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from hyperinit.core.dtypes import FLOAT32, Array, is_floating
from hyperinit.core.errors import warn
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.random.stream import Distribution
from hyperinit.core.recipes.kinds import is_portable
from hyperinit.platforms.mindspore import internals
from hyperinit.platforms.mindspore.arrays import as_shape, numpy_dtype
from hyperinit.platforms.mindspore.records import recipe_of
from hyperinit.plugins import Draw, Normal, Pointwise, Recipe, Replay, Sampler, Uniform, cast

STANDARD_NORMAL, _UNIT = Normal(0.0, 1.0), Uniform(0.0, 1.0)

REAL_TARGET = "wrote to a real tensor, whose values must be fixed now"

_RANDOM = re.compile(r"Rand|Bernoulli|Cauchy|Multinomial|Poisson|Uniform|Normal(?!ize)")


def is_random(name: str, primitive: Any) -> bool:
    if name in internals.SEEDED_OPERATORS or _RANDOM.search(name):
        return True
    return primitive is not None and internals.has_effect(primitive, "hidden")


def recipe_for(
    name: str, primitive: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Recipe | None:
    """What a random operator draws, or ``None`` if it has to run now."""
    if name not in _FORMULAS:
        return None
    operands, own_seed = internals.without_seed(name, primitive, args, kwargs)
    recipe = _FORMULAS[name](*operands)
    if recipe and own_seed:
        if not is_portable(recipe):
            return None
        warn(
            f"The model's code gave {name} a seed or generator of its own, which is ignored: the "
            "values come from materialize's seed. To keep them, draw them outside the block."
        )
    return recipe


def drawn(distribution: Distribution, shape: Any, dtype: Any = None) -> Recipe:
    dtype = numpy_dtype(dtype or FLOAT32)
    draw = Draw(as_shape(shape), dtype if is_floating(dtype) else FLOAT32, distribution)
    return cast(draw, dtype)


def _sampled(name: str, shape: Any, dtype: Any, sample: Callable[[Any, Shape], Array]) -> Recipe:
    def seeded(size: Shape, seed: int) -> Array:
        return sample(np.random.RandomState(divmod(seed, 1 << 32)), size)  # Its stream is frozen.

    return Draw(as_shape(shape), numpy_dtype(dtype), Sampler(name, seeded))


def _integers(low: Any, high: Any, shape: Any, dtype: Any = None) -> Recipe | None:
    if high is None:
        return None
    if (low := int(low)) >= (high := int(high)):
        raise ValueError(f"Random integers need low < high, not {low} and {high}.")
    return _sampled("randint", shape, dtype or "int64", lambda r, n: r.randint(low, high, n, "i8"))


def _permutation(length: int, dtype: Any) -> Recipe:
    return _sampled("randperm", length, dtype, lambda rng, shape: rng.permutation(*shape))


def _exponential(x: Any, rate: float) -> Recipe:
    return _sampled("exponential", x.shape, x.dtype, lambda rng, n: rng.exponential(1 / rate, n))


def _bernoulli(x: Any, p: Any) -> Recipe:
    chances = recipe_of(p if isinstance(p, Tensor) else Tensor(float(p))).broadcast(x.shape)
    return Replay(x.shape, x.dtype, "bernoulli", np.less, [drawn(_UNIT, x.shape), chances])


def _normal_around(*moments: Any) -> Recipe:
    mean, std = (recipe_of(each) if isinstance(each, Tensor) else each for each in moments)
    tensors = [each for each in moments if isinstance(each, Tensor)]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    noise = drawn(STANDARD_NORMAL, shape, tensors[0].dtype)
    return Pointwise("add", Pointwise("mul", noise, std), mean)


def _uniform_like(x: Any, low: Any, high: Any) -> Recipe:
    return drawn(Uniform(float(low), float(high)), x.shape, x.dtype)


# By the operator's name. Each takes the operator's arguments, less its seed and device.
_FORMULAS: dict[str, Callable[..., Recipe | None]] = {
    "StandardNormal": lambda shape: drawn(STANDARD_NORMAL, shape),
    "Randn": lambda shape, dtype: drawn(STANDARD_NORMAL, shape, dtype),
    "RandnLike": lambda x, dtype: drawn(STANDARD_NORMAL, x.shape, dtype or x.dtype),
    "InplaceNormal": lambda x, mean, std: drawn(Normal(float(mean), float(std)), x.shape, x.dtype),
    "NormalFloatFloat": lambda mean, std, shape: drawn(Normal(float(mean), float(std)), shape),
    "NormalFloatTensor": _normal_around,
    "NormalTensorFloat": _normal_around,
    "NormalTensorTensor": _normal_around,
    "UniformReal": lambda shape: drawn(_UNIT, shape),
    "RandExt": lambda shape, dtype: drawn(_UNIT, shape, dtype),
    "RandLikeExt": lambda x, dtype: drawn(_UNIT, x.shape, dtype or x.dtype),
    "InplaceUniform": _uniform_like,
    "UniformExt": _uniform_like,
    "UniformInt": lambda shape, low, high: _integers(low, high, shape, "int32"),
    "RandInt": _integers,
    "RandIntLike": lambda x, low, high, dtype: _integers(low, high, x.shape, dtype or x.dtype),
    "InplaceRandom": lambda x, low, high: _integers(low, high, x.shape, x.dtype),
    "RandpermExt": _permutation,
    "Bernoulli": _bernoulli,
    "BernoulliExt": lambda x: _bernoulli(x, x),
    "InplaceBernoulliScalar": _bernoulli,
    "InplaceBernoulliTensor": _bernoulli,
    "InplaceExponential": _exponential,
}
