"""Describes an NNX model's variables to hyperinit, and installs their values."""

import random

import jax
import numpy as np
from flax import nnx

from hyperinit import Mesh, Replicate, Shard, TensorSpec
from hyperinit.plugins import Backend, TensorInfo
from hyperinit_flax.deferring import block_on, variables

LAYERS = {nnx.Linear: "linear", nnx.Embed: "embedding", nnx.BatchNorm: "batch_norm"}
LAYERS |= {nnx.LayerNorm: "layer_norm", nnx.RMSNorm: "rms_norm"}
PARTS = {"bias": "bias", "mean": "running_mean", "var": "running_var"}
PARTS |= dict.fromkeys(["kernel", "embedding", "scale"], "weight")


class FlaxBackend(Backend):
    types = (nnx.Module, nnx.Variable)

    def init_on_device(self, device, include_buffers):
        return block_on(device, include_buffers)

    def describe(self, model):
        for name, variable, layer in variables(model):
            yield TensorInfo(
                name=name,
                tensor=variable,
                spec=self.spec_of(variable),
                recipe=getattr(variable.get_raw_value(), "recipe", None),
                origin=getattr(variable.get_raw_value(), "origin", None),
                kind="parameter" if isinstance(variable, nnx.Param) else "buffer",
                role=role_of(layer, name.rpartition(".")[2]),
            )

    def spec_of(self, tensor):
        if (sharding := sharding_of(tensor)) is None:
            return TensorSpec(tensor.shape, tensor.dtype)
        sharding.shard_shape(tensor.shape)  # It raises for an uneven split, which JAX has not.
        axes, splits = sharding.mesh.axis_names, {}
        for dim, names in enumerate(sharding.spec):
            splits |= dict.fromkeys(jax.tree.leaves(names), Shard(dim))
        mesh = Mesh.from_ranks(sharding.mesh.device_ids, axes)
        placements = [splits.get(axis, Replicate()) for axis in axes]
        order = [axes.index(axis) for axis in {**splits, **dict.fromkeys(axes)}]
        return TensorSpec(tensor.shape, tensor.dtype, mesh, placements, split_order=order)

    def local_ranks(self):
        return [device.id for device in jax.local_devices()]

    def install(self, info, values, device):
        self.write(info.tensor, values)

    def read(self, tensor):
        return np.asarray(tensor.get_raw_value())

    def write(self, tensor, values):
        if sharding := sharding_of(tensor):
            values = jax.make_array_from_process_local_data(sharding, values, tensor.shape)
        tensor.set_raw_value(jax.device_put(values))

    def keep_layout(self, tensor, note):
        tensor.set_metadata("hyperinit_layout", note)  # A variable allows no weak reference.

    def kept_layout(self, tensor):
        return tensor.get_metadata("hyperinit_layout", None)

    def seed(self):
        return random.getrandbits(63)  # JAX has no global generator.


def sharding_of(variable):
    sharding = getattr(variable.get_raw_value(), "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


def role_of(layer, leaf):
    kind = next((name for base, name in LAYERS.items() if isinstance(layer, base)), None)
    if isinstance(layer, nnx.Conv):
        kind = f"conv{len(layer.kernel_size)}d"
    return f"{kind}.{PARTS[leaf]}" if kind and leaf in PARTS else None
