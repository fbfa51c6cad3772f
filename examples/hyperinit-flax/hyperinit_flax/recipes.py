"""Translates an initialiser into a recipe, by reading what JAX traces of it."""

import math
from dataclasses import asdict
from functools import partial

import jax
import numpy as np
from jax.extend.core import Literal

from hyperinit.plugins import Constant, Draw, Normal, Sampler, TruncatedNormal, Uniform


def recipe_of(init, shape, dtype):
    def sample(shape, seed):
        return np.asarray(init(jax.random.key(seed % 2**32), shape, dtype))

    if isinstance(found := traced(init, shape), float):
        return Constant(shape, dtype, found)
    return Draw(shape, dtype, partial(traced, init) if found else Sampler("JAX", sample))


def traced(init, shape):
    """The number or the distribution that every element has, or else ``None``."""

    def value_of(atom):
        return float(atom.val) if isinstance(atom, Literal) else known.get(atom)

    with jax.enable_x64():  # PyTorch, too, works out a deviation in double precision.
        program, known = jax.make_jaxpr(lambda key: init(key, shape, float))(jax.random.key(0)), {}
    for step in program.eqns:
        name, result = step.params.get("name", step.primitive.name), step.outvars[0]
        known[result] = result_of(
            name, list(map(value_of, step.invars)), result.aval.shape == shape
        )
    return value_of(program.jaxpr.outvars[0])


def result_of(name, inputs, is_whole):
    match name, inputs:
        case "_normal", [_] if is_whole:
            return Normal(0, 1)
        case "_uniform", [_, float(low), float(high)] if is_whole:
            return Uniform(low, high)
        case "_truncated_normal", [_, float(low), float(high)] if is_whole:
            return TruncatedNormal(0, 1, low, high)
        case "mul" | "add", [float(number), other] | [other, float(number)] if other is not None:
            return moved(other, number, 0) if name == "mul" else moved(other, 1, number)
        case "broadcast_in_dim", [float(number)]:
            return number
        case "div", [float(number), float(divisor)] if divisor:
            return number / divisor
        case "sqrt", [float(number)] if number >= 0:
            return math.sqrt(number)


def moved(value, scale, shift):
    if isinstance(value, float):
        return value * scale + shift
    fields = [x * scale + shift * (name != "std") for name, x in asdict(value).items()]
    return type(value)(*fields) if scale > 0 else None
