"""Layouts as MindSpore and hyper-parallel write them: the mesh axes that split each dimension."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hyperinit.core.errors import UsageError
from hyperinit.core.layout.specs import Mesh, Placement, Replicate, Shard, TensorSpec

_VIRTUAL_AXIS = "interleaved_parallel"


class Grid(NamedTuple):
    mesh: Mesh
    splits: list[list[int]]  # for each dimension, the axes that split it, outermost first
    rank: int | None

    def spec(self, shape: Sequence[int], dtype: object) -> TensorSpec:
        dims = {axis: dim for dim, axes in enumerate(self.splits) for axis in axes}
        every = range(len(self.mesh.shape))
        placements: list[Placement] = [Shard(dims[a]) if a in dims else Replicate() for a in every]
        nested = any(axes != sorted(axes) for axes in self.splits)
        order = [*dims, *(axis for axis in every if axis not in dims)] if nested else None
        return TensorSpec(shape, dtype, self.mesh, placements, split_order=order)

    def grown(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The global shape that even parts of this shape make."""
        counts = (math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.splits)
        return tuple(size * count for size, count in zip(shape, counts, strict=True))

    def with_blocks(self, count: int) -> Grid:
        """``hsdp`` divides a part's rows among its replicas. Ranks become places in the mesh."""
        if count == 1:
            return self
        mesh, (rows, *rest), rank = self
        used, replica = {axis for axes in self.splits for axis in axes}, 0
        for axis, place in enumerate(mesh.coordinates(rank or 0)):
            replica = replica if axis in used else replica * mesh.shape[axis] + place
        finer = Mesh(**dict(zip(mesh.names, mesh.shape, strict=True)), hsdp_block=count)
        place = mesh.ranks.index(rank or 0) * count + replica % count
        return Grid(finer, [[*rows, len(mesh.shape)], *rest], place)


def block_grid(ndim: int, index: int, count: int) -> Grid:
    """For one of the blocks into which ``hsdp`` cuts the rows of a tensor without a layout."""
    return Grid(Mesh(hsdp=count), [[0], *([] for _ in range(1, ndim))], index)


def layout_grid(layout: Any, ndim: int, rank: int | None, what: str) -> Grid:
    """From either library's ``Layout``, or a mapping as from MindSpore's ``Layout.to_dict``."""
    fields = layout if isinstance(layout, Mapping) else _fields(layout, what)
    sizes, tensor_map = list(fields["device_matrix"]), list(fields["tensor_map"])
    names, ranks = list(fields.get("alias_name") or ()), fields.get("rank_list")
    entries = [entry if isinstance(entry, list | tuple) else [entry] for entry in tensor_map]
    used = [axis for entry in entries for axis in entry if axis != -1]
    distinct = len(set(used)) == len(used) and all(axis in range(len(sizes)) for axis in used)
    if len(entries) != ndim or not distinct:
        raise UsageError(
            f"{what} has {ndim} dimensions on a mesh of shape {tuple(sizes)}, which the tensor_map "
            f"{tuple(tensor_map)} does not fit. It needs -1 or unused axes for each dimension."
        )
    # Mesh axes are counted from the right.
    splits = [[len(sizes) - 1 - axis for axis in entry if axis != -1] for entry in entries]
    if _VIRTUAL_AXIS in names:  # The last axis then divides a rank's work, not the ranks.
        del sizes[-1], names[-1]
        splits = [[axis for axis in axes if axis < len(sizes)] for axes in splits]
        ranks = ranks and ranks[: math.prod(sizes)]
    size = math.prod(sizes)
    if ranks is None or list(ranks) == list(range(size)):  # It stands for each pipeline stage.
        first = (rank or 0) // size * size
        ranks = range(first, first + size)
    return Grid(_mesh(tuple(ranks), tuple(sizes), tuple(names)), splits, rank)


@cache
def _mesh(ranks: tuple[int, ...], sizes: tuple[int, ...], names: tuple[str, ...]) -> Mesh:
    return Mesh.from_ranks(np.reshape(ranks, sizes), names)


def _fields(layout: Any, what: str) -> Mapping[str, Any]:
    if hasattr(layout, "mesh_shape") and getattr(layout, "tensor_map", None) is not None:
        optional = {key: getattr(layout, key, None) for key in ("alias_name", "rank_list")}
        return {"device_matrix": layout.mesh_shape, "tensor_map": layout.tensor_map, **optional}
    try:
        mapping: Mapping[str, Any] = layout.to_dict()
    except (AttributeError, ValueError) as error:
        raise UsageError(
            f"{what} has the layout {layout!r}, which maps no dimensions. Give it a called "
            'Layout, as in Layout((2,), ("tp",))("tp", "None"), or an object with mesh_shape and '
            "tensor_map."
        ) from error
    return mapping
