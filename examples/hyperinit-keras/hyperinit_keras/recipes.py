"""Translates Keras's initialisers into recipes."""

import math
from functools import partial

from keras import initializers, ops
from keras.src.initializers.random_initializers import compute_fans

from hyperinit.plugins import Constant, Draw, Normal, Replay, Sampler, TruncatedNormal, Uniform


def recipe_of(init, shape, dtype):
    def run(init, shape):
        return ops.convert_to_numpy(init(shape, dtype=dtype))

    def sample(shape, seed):
        return run(init.from_config({**init.get_config(), "seed": seed % 2**31}), shape)

    # By the method, not the class: a subclass that overrides it may do anything.
    match type(init).__call__:
        case initializers.Zeros.__call__ | initializers.Ones.__call__:
            return Constant(shape, dtype, int(isinstance(init, initializers.Ones)))
        case initializers.RandomUniform.__call__:
            return Draw(shape, dtype, Uniform(init.minval, init.maxval))
        case initializers.RandomNormal.__call__:
            return Draw(shape, dtype, Normal(init.mean, init.stddev))
        case initializers.TruncatedNormal.__call__:
            return Draw(shape, dtype, within_two_stds(init.mean, init.stddev))
        case initializers.VarianceScaling.__call__:
            return Draw(shape, dtype, partial(scaled_by_fans, init))
    if hasattr(init, "seed"):
        return Draw(shape, dtype, Sampler(type(init).__name__, sample))
    return Replay(shape, dtype, type(init).__name__, partial(run, init, shape))


def within_two_stds(mean, std):
    return TruncatedNormal(mean, std, mean - 2 * std, mean + 2 * std)


def scaled_by_fans(init, shape):
    fan_in, fan_out = compute_fans(shape, init.input_axes, init.output_axes)
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[init.mode]
    std = math.sqrt(init.scale / max(fan, 1))
    return {
        "uniform": Uniform(-math.sqrt(3) * std, math.sqrt(3) * std),
        "untruncated_normal": Normal(0, std),
        "truncated_normal": within_two_stds(0, std / 0.8796256610342398),  # undoes the narrowing
    }[init.distribution]
