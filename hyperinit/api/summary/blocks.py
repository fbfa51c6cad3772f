"""Cuts a layout into the grid of blocks that its picture shows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyperinit.api.summary import shares
from hyperinit.core.dtypes import Array
from hyperinit.core.layout.specs import Shard, TensorSpec

_MOST_BANDS = 12
_LEADING_BANDS = 4  # of more than that, before the gap and the last band


@dataclass(frozen=True)
class Band:
    """A run of indices along one dimension, and the part of the mesh that holds it."""

    span: range
    place: dict[int, int]  # mesh axis: coordinate


def split_dims(spec: TensorSpec) -> list[int]:
    axes = zip(spec.placements or (), spec.mesh.shape if spec.mesh else (), strict=True)
    return sorted({each.dim for each, parts in axes if isinstance(each, Shard) and parts > 1})


def drawn_dims(spec: TensorSpec) -> list[int]:
    """At most two dimensions, the split ones first."""
    return sorted(list(dict.fromkeys([*split_dims(spec), *range(len(spec.shape))]))[:2])


def bands(spec: TensorSpec, dim: int) -> list[Band | int]:
    """A dimension's bands in order. A number stands for so many that are left out."""
    runs: Array = np.array(shares.held_runs(spec, dim))  # [run, start or stop, *mesh]
    starts, stops = runs[:, 0], runs[:, 1]
    filled = np.flatnonzero(starts < stops)
    order = filled[np.argsort(starts.flat[filled])]

    def band(position: int) -> Band:
        _, *coordinates = map(int, np.unravel_index(position, starts.shape))
        place = {axis: at for axis, at in enumerate(coordinates) if starts.shape[axis + 1] > 1}
        return Band(range(starts.flat[position], stops.flat[position]), place)

    if len(order) <= _MOST_BANDS:
        return list(map(band, order))
    return [*map(band, order[:_LEADING_BANDS]), len(order) - _LEADING_BANDS - 1, band(order[-1])]


def holders(grid: Array, held: Array, *crossing: Band) -> list[int]:
    """The ranks that hold the block where bands cross, given the mesh's ranks and their bytes."""
    place = {axis: at for band in crossing for axis, at in band.place.items()}
    index = (*(place.get(axis, slice(None)) for axis in range(grid.ndim)), ...)
    filled = np.broadcast_to(held, grid.shape)[index] > 0
    return sorted(grid[index][filled].tolist())
