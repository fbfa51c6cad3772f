"""A DTensor's layout in hyperinit's terms."""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Any

import torch

from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.core.layout.specs import Placement
from hyperinit.platforms.torch import internals
from hyperinit.plugins import UsageError

_meshes: dict[int, Mesh] = {}


def spec_of(tensor: torch.Tensor, name: str | None = None) -> TensorSpec:
    if not internals.is_dtensor(tensor):
        return TensorSpec(tensor.shape, tensor.dtype, name=name)
    mesh = _mesh(tensor.device_mesh)
    placements: list[Placement] = []
    orders: dict[int, list[int]] = {}
    # From the right: a strided shard counts the parts that the axes after it have made first.
    for axis, theirs in reversed(list(enumerate(tensor.placements))):
        factor = internals.split_factor(theirs)
        if factor is None:
            if not (theirs.is_replicate() or theirs.is_partial()):
                raise UsageError(f"Tensor {name!r} has the placement {theirs}, which is unknown.")
            placements.insert(0, Replicate() if theirs.is_replicate() else Partial())
            continue
        dim = theirs.dim % tensor.ndim
        order = orders.setdefault(dim, [])
        made = list(itertools.accumulate((mesh.shape[a] for a in order), operator.mul, initial=1))
        segments = None if factor in made else _chunks(tensor.shape[dim], factor)
        order.insert(made.index(factor) if factor in made else 0, axis)
        placements.insert(0, Shard(dim, segments))
    split_order = [
        orders[each.dim].pop(0) if isinstance(each, Shard) else axis
        for axis, each in enumerate(placements)
    ]
    return TensorSpec(tensor.shape, tensor.dtype, mesh, placements, name, split_order=split_order)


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
