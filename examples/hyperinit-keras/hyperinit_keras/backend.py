"""Describes a Keras model's weights to hyperinit, and installs their values."""

import random

import keras

from hyperinit.plugins import Backend, BackendError, TensorInfo, Unknown, UsageError
from hyperinit_keras.deferring import block_on

ASSIGNED = "was assigned to while deferred. Use an initialiser, or assign after materialize."


class KerasBackend(Backend):
    types = (keras.Layer, keras.Variable)

    def __init__(self):
        if keras.backend.backend() != "torch":
            raise BackendError("it needs Keras to run on PyTorch. Set KERAS_BACKEND=torch.")

    def init_on_device(self, device, include_buffers):
        return block_on(device, include_buffers)

    def describe(self, model, prefix=""):
        parameters, buffers = model._trainable_variables, model._non_trainable_variables
        for name, weight in named(model, parameters + buffers, "weights"):
            recipe = getattr(weight, "recipe", None)
            if recipe and weight.value._version:
                recipe = Unknown(weight.shape, weight.dtype, ASSIGNED)
            is_kernel = isinstance(model, keras.layers.Dense) and name == "kernel"
            yield TensorInfo(
                name=prefix + name,
                tensor=weight,
                spec=self.spec_of(weight),
                recipe=recipe,
                kind="buffer" if id(weight) in map(id, buffers) else "parameter",
                role="linear.weight" if is_kernel else None,
            )
        layers = model.layers if isinstance(model, keras.Model) else model._layers
        for name, layer in named(model, layers, "layers"):
            yield from self.describe(layer, f"{prefix}{name}.")

    def install(self, info, values, device):
        weight = info.tensor
        weight._dtype = values.dtype.name
        weight._initialize(values)
        weight.recipe = None

    def finish(self, model):
        for layer in model._flatten_layers():
            layer._track_variables()

    def read(self, tensor):
        if tensor.value.is_meta:
            raise UsageError(f"{tensor.path} is deferred. Materialize or load its model first.")
        return tensor.numpy()

    def write(self, tensor, values):
        tensor.assign(values)

    def seed(self):
        return random.getrandbits(63)  # Keras seeds its initialisers from here too.


def named(layer, members, group):
    """By attribute, or else by position: Keras's own names hold process-wide counters."""
    attributes = {id(each): name for name, each in {**layer._modules, **vars(layer)}.items()}
    for index, member in enumerate(members):
        yield attributes.get(id(member), f"{group}.{index}").lstrip("_"), member
