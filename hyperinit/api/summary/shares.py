"""What each rank holds, for all ranks at once. `core.layout` answers for one rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.layout.specs import Mesh, Replicate, Shard, TensorSpec


class Run(NamedTuple):
    """Consecutive indices for each rank, as arrays that broadcast over the mesh."""

    start: Array
    stop: Array


def rank_grid(mesh: Mesh) -> Array:
    ranks = np.arange(mesh.size) if isinstance(mesh.ranks, range) else np.array(mesh.ranks)
    return ranks.reshape(mesh.shape)


def held_runs(spec: TensorSpec, dim: int) -> list[Run]:
    """The runs that ranks hold along a dimension. Axes that do not split it have size 1."""
    sizes, placements = spec.mesh.shape if spec.mesh else (), spec.placements or ()
    parts = np.indices(sizes, np.int64, sparse=True)
    zero = np.zeros([1] * len(sizes), np.int64)
    runs = [Run(zero, zero + spec.shape[dim])]
    for axis in spec.split_order:
        if isinstance(shard := placements[axis], Shard) and shard.dim == dim:
            ends = itertools.accumulate(shard.segments or [spec.shape[dim]], initial=0)
            runs = [
                run
                for low, high in itertools.pairwise(ends)
                for run in _chunks(_clipped(runs, low, high), parts[axis], sizes[axis])
            ]
    return runs


def _clipped(runs: list[Run], low: int, high: int) -> list[Run]:
    clipped = (Run(np.clip(run.start, low, high), np.clip(run.stop, low, high)) for run in runs)
    return [run for run in clipped if np.any(run.start < run.stop)]


def _chunks(runs: list[Run], part: Array, parts: int) -> list[Run]:
    """Each rank's ``torch.chunk`` part of its runs laid end to end."""
    size = -(-sum(stop - start for start, stop in runs) // parts)
    skipped, chunks = part * size, []
    for start, stop in runs:
        first = start + skipped
        chunks.append(Run(np.clip(first, start, stop), np.clip(first + size, start, stop)))
        skipped = skipped - (stop - start)
    return chunks


def held_bytes(spec: TensorSpec) -> Array:
    """The size of each rank's shard, as an array that broadcasts over the mesh."""
    lengths = (
        sum(stop - start for start, stop in held_runs(spec, dim)) for dim in range(len(spec.shape))
    )
    return np.asarray(math.prod(lengths) * spec.dtype.itemsize, np.int64)


def enclosing_mesh(mesh: Mesh, meshes: Collection[Mesh], rank: int) -> Mesh:
    """The model's largest mesh of which ``mesh`` is this rank's slice, or else ``mesh`` itself.

    With FSDP2 over tensor parallelism, each process sees its norms on its own data-parallel group
    only, and the other groups hold theirs alike. A model that names several slices, as pipeline
    stages do, means each of them literally.
    """
    if any(other.names == mesh.names and other != mesh for other in meshes):
        return mesh
    for outer in sorted(meshes, key=lambda other: -other.size):
        if outer.size > mesh.size and set(mesh.names) < set(outer.names) and rank in outer.ranks:
            place = zip(outer.names, outer.coordinates(rank), strict=True)
            index = tuple(slice(None) if name in mesh.names else at for name, at in place)
            if np.array_equal(rank_grid(outer)[index], rank_grid(mesh)):
                return outer
    return mesh


def widened(spec: TensorSpec, outer: Mesh) -> TensorSpec:
    """The same layout, repeated along the other axes of an enclosing mesh."""
    names = spec.mesh.names if spec.mesh else ()
    placed = dict(zip(names, spec.placements or (), strict=True))
    order = [outer.names.index(names[axis]) for axis in spec.split_order]
    order += [axis for axis, name in enumerate(outer.names) if name not in placed]
    placements = [placed.get(name, Replicate()) for name in outer.names]
    return TensorSpec(spec.shape, spec.dtype, outer, placements, split_order=order)
