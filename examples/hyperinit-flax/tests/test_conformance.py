import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hyperinit.testing import ConformanceSuite

INITIALIZERS = {
    "constant": nnx.initializers.constant(0.25),
    "uniform": lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -1, 3),
    "normal": lambda key, shape, dtype: 1 + 2 * jax.random.normal(key, shape, dtype),
    "truncated_normal": lambda key, shape, dtype: (
        1 + 0.5 * jax.random.truncated_normal(key, -2, 2, shape, dtype)
    ),
    "xavier_uniform": nnx.initializers.xavier_uniform(),
    "orthogonal": nnx.initializers.orthogonal(),
}


class Model(nnx.Module):
    pass


def rngs():
    return nnx.Rngs(random.getrandbits(31))


class TestFlax(ConformanceSuite):
    backend = "flax"

    def model(self):
        return Model()

    def parameter(self, shape, initializer):
        init = INITIALIZERS[initializer]
        return nnx.Linear(*shape, use_bias=False, kernel_init=init, rngs=rngs()).kernel

    def add_buffer(self, model, name, values):
        setattr(model, name, nnx.Variable(jnp.asarray(values)))

    def linear(self, inputs, outputs):
        return nnx.Linear(inputs, outputs, rngs=rngs())

    def batch_norm(self, features):
        return nnx.BatchNorm(features, rngs=rngs())

    def forward(self, layer, inputs):
        return layer(inputs)

    def to_numpy(self, tensor):
        return np.asarray(tensor[...])

    def seed(self, seed):
        random.seed(seed)

    def assign(self, tensor, values):
        tensor[...] = values

    def multiply(self, tensor, factor):
        return tensor * factor
