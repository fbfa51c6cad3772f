"""The smallest backend: a model is a dictionary of NumPy arrays and recipes."""

from contextlib import nullcontext

import numpy as np

from hyperinit import TensorSpec
from hyperinit.plugins import Backend, BackendRegistration, Recipe, TensorInfo, trace_origins
from hyperinit.plugins.registry import KnownBackend, registry


class Tensor:
    """Real if given an array, deferred if given a recipe. ``options`` go into its TensorInfo."""

    def __init__(self, content, **options):
        self.recipe = content if isinstance(content, Recipe) else None
        self.array = None if self.recipe else np.array(content)
        self.options = options

    shape = property(lambda self: (self.recipe or self.array).shape)
    dtype = property(lambda self: (self.recipe or self.array).dtype)


class Model:
    """``Model({"a.weight": recipe, "b": Tensor(array, kind="buffer")})``; ``model[name]`` reads."""

    def __init__(self, contents):
        self.tensors = {n: c if isinstance(c, Tensor) else Tensor(c) for n, c in contents.items()}
        deferred = [(name, t, t.recipe) for name, t in self.tensors.items() if t.recipe]
        for name, origin in trace_origins(deferred).items():
            self.tensors[name].options["origin"] = origin

    def __getitem__(self, name):
        return self.tensors[name].array


class ToyBackend(Backend):
    types = (Model, Tensor)

    def init_on_device(self, device, include_buffers):
        return nullcontext()

    def describe(self, model):
        for name, tensor in model.tensors.items():
            options = {"spec": TensorSpec(tensor.shape, tensor.dtype), **tensor.options}
            yield TensorInfo(name=name, tensor=tensor, recipe=tensor.recipe, **options)

    def install(self, info, values, device):
        info.tensor.array, info.tensor.recipe = values, None

    def read(self, tensor):
        return tensor.array

    def write(self, tensor, values):
        tensor.array[...] = values


def register(monkeypatch):
    """Make the backend known for one test."""
    registration = BackendRegistration(name="toy", modules=["numpy"], interface=1, load=ToyBackend)
    monkeypatch.setitem(registry().backends, "toy", KnownBackend(registration))
