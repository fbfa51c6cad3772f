"""Models of the toy backend, and weights for them."""

import numpy as np

from hyperinit.plugins import Draw, Normal
from tests.toy import Model, Tensor


def numbers(*shape, start=0, dtype="float32"):
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def drawn(*shape, dtype="float32", **options):
    return Tensor(Draw(shape, dtype, Normal(0.0, 1.0)), **options)


def model_for(weights):
    """A deferred model with the names, shapes and dtypes of some arrays."""
    return Model({name: drawn(*each.shape, dtype=each.dtype) for name, each in weights.items()})


def is_untouched(model):
    return all(tensor.array is None for tensor in model.tensors.values())


def assert_holds(model, weights):
    for name, values in weights.items():
        np.testing.assert_array_equal(model[name], values, err_msg=name, strict=True)
