"""A DTensor's layout in hyperinit's terms."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from dataclasses import replace
from typing import Any

import torch

from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.core.layout.specs import Placement, StridedShard
from hyperinit.platforms.torch import hyper_parallel, internals
from hyperinit.platforms.torch.arrays import numpy_dtype
from hyperinit.plugins import UsageError

_meshes: dict[int, Mesh] = {}


def spec_of(tensor: torch.Tensor, name: str | None = None) -> TensorSpec:
    if grid := hyper_parallel.grid_of(tensor, name):
        local = internals.local_tensor(tensor)
        return replace(grid.spec(grid.grown(local.shape), local.dtype), name=name)
    if not internals.is_dtensor(tensor):
        return TensorSpec(tensor.shape, numpy_dtype(tensor.dtype), name=name)
    mesh = _mesh(tensor.device_mesh)
    factors = [internals.split_factor(theirs) for theirs in tensor.placements]
    placements: list[Placement] = []
    for theirs, factor in zip(tensor.placements, factors, strict=True):
        if factor is not None:
            placements.append(Shard(theirs.dim % tensor.ndim))
        elif theirs.is_replicate() or theirs.is_partial():
            placements.append(Replicate() if theirs.is_replicate() else Partial())
        else:
            raise UsageError(f"Tensor {name!r} has the placement {theirs}, which is unknown.")
    split_order = list(range(len(placements)))
    for dim, size in enumerate(tensor.shape):
        axes = [axis for axis, each in enumerate(placements) if each == Shard(dim)]
        strided = {axis: factor for axis in axes if (factor := factors[axis] or 1) > 1}
        if order := _as_an_order(mesh, axes, strided, size):
            for place, axis in zip(axes, order, strict=True):
                split_order[place] = axis
            continue
        for axis, factor in strided.items():
            is_first = axis == axes[0]
            placements[axis] = (
                Shard(dim, _chunks(size, factor)) if is_first else StridedShard(dim, factor)
            )
    return TensorSpec(tensor.shape, tensor.dtype, mesh, placements, name, split_order=split_order)


def _as_an_order(
    mesh: Mesh, axes: list[int], strided: dict[int, int], size: int
) -> list[int] | None:
    """The order in which axes split one dimension, if that is all that their strides mean.

    That is how FSDP2 says that tensor parallelism came first.
    """
    if len(strided) > 1 and size % math.prod(mesh.shape[axis] for axis in axes):
        return None
    order: list[int] = []
    for axis in reversed(axes):  # A stride counts the parts that later axes have made first.
        made = list(itertools.accumulate((mesh.shape[a] for a in order), operator.mul, initial=1))
        if strided.get(axis, 1) not in made:
            return None
        order.insert(made.index(strided.get(axis, 1)), axis)
    return order


def _mesh(device_mesh: Any) -> Mesh:
    """Listing a large mesh for every tensor would be slow. Equal meshes can differ in ranks."""
    key = id(device_mesh)
    if key not in _meshes:
        _meshes[key] = Mesh.from_ranks(device_mesh.mesh.numpy(), device_mesh.mesh_dim_names)
        weakref.finalize(device_mesh, _meshes.pop, key)
    return _meshes[key]


def _chunks(size: int, parts: int) -> list[int]:
    split = TensorSpec((size,), "bool", Mesh(parts=parts), Shard(0))
    return [split.local_shape(part)[0] for part in range(parts)]
