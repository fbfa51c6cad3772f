"""Layouts for tensors that no engine has sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hyperinit.core.errors import UsageTypeError
from hyperinit.core.layout.specs import Mesh, Placement, Shard, TensorSpec, as_placements


class ShardPlan:
    """Placements by tensor name, for sharding without a framework's engine.

    Args:
        mesh: The ranks.
        rules: Glob patterns over names, each with one placement per mesh axis. The first match
            wins, and unmatched tensors are replicated.
        rank: The rank to play. The default is the process's own.
        local: The model was built with local shapes, as hand-written parallel layers are.
    """

    def __init__(
        self,
        mesh: Mesh,
        rules: Mapping[str, Placement | Sequence[Placement]],
        rank: int | None = None,
        local: bool = False,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise UsageTypeError(f"A ShardPlan needs a hyperinit.Mesh, not {mesh!r}.")
        if not isinstance(rules, Mapping) or not all(isinstance(key, str) for key in rules):
            raise UsageTypeError(f"A ShardPlan's rules map name patterns to placements: {rules!r}.")
        if rank is not None:
            mesh.coordinates(rank)
        self.mesh = mesh
        self.rules = {
            pattern: as_placements(placements, mesh, f"The rule {pattern!r}")
            for pattern, placements in rules.items()
        }
        self.rank = rank
        self.local = local

    def __repr__(self) -> str:
        return f"ShardPlan({self.mesh}, {self.rules}, rank={self.rank}, local={self.local})"


def planned_spec(plan: ShardPlan, rule: str | None, built: TensorSpec, name: str) -> TensorSpec:
    """The global layout of a tensor that was built as ``built`` and falls under ``rule``."""
    placements = None if rule is None else plan.rules[rule]
    shape = list(built.shape)
    if plan.local and placements:
        for placement, parts in zip(placements, plan.mesh.shape, strict=True):
            if isinstance(placement, Shard) and -len(shape) <= placement.dim < len(shape):
                shape[placement.dim] *= parts
    return TensorSpec(shape, built.dtype, plan.mesh, placements, name)


def with_segments(spec: TensorSpec, segments: Mapping[int, Sequence[int]]) -> TensorSpec:
    """An engine's layout, in which the given dimensions are split piece by piece."""
    placements = tuple(
        Shard(each.dim, segments[each.dim])
        if type(each) is Shard and each.dim in segments
        else each
        for each in spec.placements or ()
    )
    return replace(spec, placements=placements) if placements else spec


def segments_of(spec: TensorSpec) -> dict[int, tuple[int, ...]]:
    """The sizes of the pieces of each fused dimension."""
    shards = (each for each in spec.placements or () if isinstance(each, Shard))
    return {shard.dim: shard.segments for shard in shards if shard.segments}
