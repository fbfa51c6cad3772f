"""The smallest framework that recording can run on: NumPy arrays in dictionaries."""

from contextlib import contextmanager

import numpy as np

from hyperinit import TensorSpec
from hyperinit.core.filling.keys import draw_keys
from hyperinit.core.filling.targets import find_targets
from hyperinit.core.recipes.base import Context
from hyperinit.plugins import TensorInfo, Values
from hyperinit.recording.blocks import Block, Recording, recording_for
from hyperinit.recording.host import Host
from hyperinit.recording.members import walk
from hyperinit.recording.patching import Innermost
from hyperinit.recording.records import Storage, ViewRecord
from tests.toy import ToyBackend

BLOCKS = Innermost()


class Tensor:
    """It is real while it has an array. A block knows of those that it made."""

    def __init__(self, values, **flags):
        is_real = isinstance(values, np.ndarray)
        self.array = values if is_real else None
        self.record = ViewRecord(Storage(None if is_real else values, **flags))
        if BLOCKS.current:
            BLOCKS.current.recording.note_storage(self.record.storage, self, new=True)


class Layer:
    def __init__(self):
        self.tensors, self.children, self.held = {}, {}, None
        if BLOCKS.current:
            BLOCKS.current.recording.note_layer(self)

    def add_buffer(self, name, tensor):
        block = BLOCKS.current
        self.tensors[name] = block.recording.register_buffer(self, tensor, block.include_buffers)


class ToyHost(Host):
    layer_type, tensor_type, blocks = Layer, Tensor, BLOCKS

    def children(self, layer):
        return layer.children

    def registered(self, layer):
        return [(name, tensor, "parameter") for name, tensor in layer.tensors.items()]

    def attributes(self, layer):
        return [("held", layer.held)]

    def tables(self, layer):
        return ["tensors", "children"]

    def is_deferred(self, tensor):
        return tensor.array is None

    def record_of(self, layer, leaf, tensor):
        return tensor.record if tensor.array is None else None

    def storage_of(self, tensor):
        return tensor.record.storage

    def defer(self, tensor):
        storage = tensor.record.storage
        if tensor.array is not None:
            storage.recipe, tensor.array = Values(tensor.array), None
        return storage

    def stand_in(self, tensor):
        return Tensor(Values(tensor.array.copy()))

    def make_real(self, storage, tensors):
        array, storage.recipe = storage.recipe.compute(Context()), None
        for tensor in tensors:
            tensor.array = array

    def keep_deferred(self, storage, tensors):
        pass

    def unrecorded(self):
        return BLOCKS.enter(None)


HOST = ToyHost()


@contextmanager
def block(include_buffers=False):
    with (
        recording_for(HOST, "meta", Recording) as recording,
        BLOCKS.enter(Block("meta", include_buffers, recording)),
    ):
        yield recording


class Describer(ToyBackend):
    def describe(self, model):
        for member in walk(HOST, model)[1]:
            if record := HOST.record_of(member.layer, member.leaf, member.tensor):
                spec = TensorSpec(record.recipe.shape, record.recipe.dtype)
                known = {"spec": spec, "recipe": record.recipe, "origin": record.origin}
                yield TensorInfo(name=member.name, tensor=member.tensor, **known)


def weights(model):
    """What seed 0 gives each deferred tensor, under each of its names."""
    targets = find_targets(Describer(), model)
    context = Context(draw_keys(targets, 0))
    return {name: t.info.recipe.compute(context).tolist() for t in targets for name in t.names}
