"""While a block is open, Keras makes weights on PyTorch's meta device, each with a recipe."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from keras import Layer, Variable, device, initializers
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER as thread_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from hyperinit import init_on_device
from hyperinit.plugins import Blocks, UsageError, patched
from hyperinit_keras.recipes import recipe_of

CPU = torch.device("cpu")  # Keras is given this very object, so that its calls can be told apart.


class KerasTensorsStayReal(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        by_keras = kwargs and kwargs.get("device") is CPU
        with init_on_device("cpu", backend="torch") if by_keras else nullcontext():
            return function(*args, **(kwargs or {}))


class Deferred(torch.nn.Parameter):
    """Keras computes with a meta tensor by putting ``empty_like`` of it in its place."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.empty_like and not in_symbolic_scope():
            raise UsageError("This weight is deferred. Materialize or load its model first.")
        # Parameter's own would give slices and the like as plain tensors.
        return torch.Tensor.__torch_function__.__func__(cls, function, types, args, kwargs)


@contextmanager
def patches():
    plain_add, plain_post_build = Layer.add_weight, Layer._post_build
    plain_initialize = Variable._initialize

    def add_weight(layer, shape=None, initializer=None, *args, trainable=True, **options):
        block = blocks.current
        if block is None or not (trainable or block.include_buffers):
            return plain_add(layer, shape, initializer, *args, trainable=trainable, **options)
        with device("meta"):
            weight = plain_add(layer, shape, "zeros", *args, trainable=trainable, **options)
        if initializer is None:
            initializer = "glorot_uniform" if "float" in weight.dtype else "zeros"
        weight.recipe = recipe_of(initializers.get(initializer), weight.shape, weight.dtype)
        weight.value.__class__ = Deferred
        return weight

    def post_build(layer):
        # This shows the weights to PyTorch, whose own block would defer them a second time.
        if blocks.current is None:
            plain_post_build(layer)

    def initialize(variable, value):
        with init_on_device("cpu", backend="torch") if blocks.current else nullcontext():
            plain_initialize(variable, value)

    with (
        patched(Layer, "add_weight", add_weight),
        patched(Layer, "_post_build", post_build),
        patched(Variable, "_initialize", initialize),
    ):
        yield


blocks = Blocks(patches)


@contextmanager
def block_on(place, include_buffers):
    block = SimpleNamespace(include_buffers=include_buffers) if place == "meta" else None
    with blocks.enter(block), patched(thread_state, "torch_device", CPU), KerasTensorsStayReal():
        yield
