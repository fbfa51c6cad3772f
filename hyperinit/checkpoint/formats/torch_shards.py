"""A pickled ``DTensor`` or ``ShardedTensor``: which part of the whole one rank's file holds.

The names of those classes' attributes stand here, and nowhere else among the formats.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hyperinit.checkpoint.formats.pickles import Instance, maker_of
from hyperinit.checkpoint.formats.torch_tensors import Saved
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Unreadable, unreadable_in
from hyperinit.checkpoint.stored.tensors import recipe_of, sizes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.joining import joined

MAX_RUNS = 64  # into which strided placements cut one rank's part

Chunk = tuple[Shape, Recipe]  # with its corner in the whole tensor


class _Cut(NamedTuple):
    """A mesh axis cuts a dimension. A strided one cuts each of its ``pieces``."""

    axis: int
    dim: int
    pieces: int


@dataclass(frozen=True, eq=False)
class Held:
    """One rank's share of a distributed tensor."""

    file: CheckpointPath
    kind: str
    shape: Shape
    local: Sequence[Recipe] = ()
    corners: Sequence[Shape] = ()  # A ShardedTensor gives them.
    coordinates: Shape = ()  # A DTensor gives its rank's place in the mesh, and the cuts.
    cuts: tuple[_Cut, ...] = ()

    @property
    def position(self) -> tuple[object, ...]:
        """Equal for replicas."""
        return (*self.corners, *(self.coordinates[cut.axis] for cut in self.cuts))

    @property
    def unreadable(self) -> Unreadable | None:
        return next(filter(None, map(unreadable_in, self.local)), None)

    def chunks(self, mesh: Shape) -> list[Chunk] | None:
        """``None`` if a mesh of this shape does not give the rank a part of the size it has."""
        if self.corners:
            return list(zip(self.corners, self.local, strict=True))
        held = [[range(size)] for size in self.shape]
        for axis, dim, pieces in _in_order(self.cuts, mesh):
            parts = (_part(held[dim], piece, pieces) for piece in range(pieces))
            held[dim] = [
                r for part in parts for r in _part(part, self.coordinates[axis], mesh[axis])
            ]
        [local] = self.local
        if tuple(sum(map(len, runs)) for runs in held) != local.shape:
            return None
        return [(tuple(run.start for run in box), local.window(own)) for box, own in joined(held)]


def _in_order(cuts: Sequence[_Cut], mesh: Shape) -> Sequence[_Cut]:
    """FSDP2 cuts what tensor parallelism has cut, and says so by a stride of that many pieces."""
    ordered: list[_Cut] = []
    for dim in {cut.dim for cut in cuts}:
        along, plain = [cut for cut in cuts if cut.dim == dim], list[_Cut]()
        for cut in reversed(along):
            made = list(
                itertools.accumulate((mesh[c.axis] for c in plain), operator.mul, initial=1)
            )
            if cut.pieces in made:
                plain.insert(made.index(cut.pieces), cut._replace(pieces=1))
        ordered += plain if len(plain) == len(along) else along
    return ordered


def is_ambiguous(cuts: Sequence[_Cut], mesh: Shape) -> bool:
    """FSDP2 and ``distribute_tensor`` mean different rows by two strides along one dimension."""
    strided = [cut for cut in _in_order(cuts, mesh) if cut.pieces > 1]
    too_many = math.prod(cut.pieces for cut in strided) > MAX_RUNS
    return too_many or len({cut.dim for cut in strided}) < len(strided)


def _part(runs: Sequence[range], index: int, count: int) -> list[range]:
    """What ``torch.chunk`` gives as one of ``count`` parts of the runs laid end to end."""
    length = -(-sum(map(len, runs)) // count)
    ends = itertools.accumulate(map(len, runs), initial=-index * length)
    parts = (run[max(-at, 0) : max(length - at, 0)] for run, at in zip(runs, ends, strict=False))
    return [part for part in parts if part]


def held_in(saved: Saved, value: Any) -> Held | None:
    """The share that a value in the pickle stands for, if it is a distributed tensor."""
    if not (maker_of(value, "torch") or "").startswith("_rebuild_from_type"):
        return None
    _, kind, wrapped, state = value.args
    if not kind.module.startswith("torch.") or kind.name not in ("DTensor", "ShardedTensor"):
        return None
    shape = sizes(saved.file, wrapped[2])
    if kind.name == "ShardedTensor":
        shards = state[0].take()
        corners = [
            sizes(saved.file, s.attribute("metadata").attribute("shard_offsets")) for s in shards
        ]
        local = [_local(saved, shard.attribute("tensor")) for shard in shards]
        return Held(saved.file, kind.name, shape, local, corners)
    dtensor = Instance(kind, wrapped)
    dtensor.state = state
    return _held_of_dtensor(saved, shape, dtensor)


def _held_of_dtensor(saved: Saved, shape: Shape, dtensor: Instance) -> Held:
    file, spec = saved.file, dtensor.attribute("_spec")
    if (coordinates := spec.attribute("mesh").attribute("_coordinate_on_dim")) is None:
        return Held(file, "DTensor", shape)  # This rank is outside the mesh.
    coordinates, cuts = sizes(file, coordinates, bounded=False), []
    local = _local(saved, dtensor.attribute("_local_tensor"))
    for axis, (placement, _) in enumerate(
        zip(spec.attribute("placements"), coordinates, strict=True)
    ):
        if (kind := placement.maker.name) in ("Shard", "_StridedShard"):
            [pieces] = sizes(file, [placement.attribute("split_factor") or 1])
            cuts.append(_Cut(axis, range(len(shape))[placement.attribute("dim")], pieces))
        elif kind != "Replicate":
            advice = "Redistribute it to Shard or Replicate before saving."
            local = Unreadable(file, shape, f"a DTensor placed as {kind[:40]}", advice)
    orders = (sizes(file, entry.args[1]) for entry in (spec.attribute("shard_order") or [])[:32])
    if any(list(order) != sorted(order) for order in orders):
        local = Unreadable(file, shape, "a DTensor with its own shard_order", "Save it whole.")
    return Held(file, "DTensor", shape, [local], (), coordinates, tuple(cuts))


def _local(saved: Saved, value: Any) -> Recipe:
    if (tensor := saved.tensor_of(value)) is None:
        raise damaged(saved.file, "a distributed tensor has no values")
    return recipe_of(tensor)
