"""Works out, for each tensor of a model, which part this rank gets, in what dtype, and where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hyperinit.core.devices import neutral_device
from hyperinit.core.dtypes import DType, as_dtype, is_floating
from hyperinit.core.errors import UsageError, UsageTypeError, listing, warn
from hyperinit.core.filling.backend import Backend, TensorInfo
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.layout.plans import ShardPlan, matching_rules, planned_spec
from hyperinit.core.layout.specs import Mesh, Partial, Replicate, Shard, TensorSpec, held_spans
from hyperinit.core.names import Rename, carried, renamed
from hyperinit.core.origins import renumbered

_PLANNED = "_hyperinit_layout"


@dataclass(eq=False)
class Target:
    """One tensor, with all its names, and what it is to become."""

    infos: list[TensorInfo]
    names: list[str]  # in the whole model: one for each info, after renaming
    spec: TensorSpec
    rank: int
    device: str
    local: bool  # The tensor, or its recipe, has the local shape already.
    planned: bool  # The layout is a plan's, so the tensor will not know it by itself.

    @property
    def info(self) -> TensorInfo:
        return self.infos[0]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def deferred(self) -> bool:
        return self.info.recipe is not None

    @cached_property
    def spans(self) -> list[list[range]]:
        """For each dimension, the runs of indices that this rank holds."""
        if any(isinstance(placement, Partial) for placement in self.spec.placements or ()):
            raise UsageError(
                f"Tensor {self.name!r} is Partial, which can be described but not filled. "
                "Make it sharded or replicated."
            )
        return held_spans(self.spec, self.rank)

    @cached_property
    def local_shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.spans)

    @property
    def needs_cutting(self) -> bool:
        """Whether it is real and whole, while this rank is to keep a part."""
        return not self.deferred and not self.local and self.local_shape != self.spec.shape

    def tied_names(self) -> list[str]:
        """Its names, and those of holders that were deleted after the block."""
        built = self.info.origin.names if self.info.origin else []
        if len(built) <= len(self.names):
            return self.names
        return list(dict.fromkeys(self.names + [carried(n, built, self.names) for n in built]))


def find_targets(
    backend: Backend,
    model: Any,
    *,
    device: str | None = None,
    dtype: object = None,
    plan: ShardPlan | None = None,
    rename: Rename = None,
    rank: int | None = None,
) -> list[Target]:
    """Every tensor of the model, real ones too. ``rank`` stands in for the plan's."""
    if plan is not None and not isinstance(plan, ShardPlan):
        raise UsageTypeError(f"plan must be a hyperinit.ShardPlan, not {plan!r}.")
    float_type = _float_type(dtype)
    tied: dict[int, list[TensorInfo]] = {}
    for info in backend.describe(model):
        tied.setdefault(id(info.tensor), []).append(info)
    if plan and rank is None:
        rank = _rank_in(plan, backend)
    engine_devices = (i.device for i, *_ in tied.values() if i.spec.mesh and i.device)
    default_device = neutral_device(next(engine_devices, None) or backend.default_device())

    targets, matched = [], set[str]()
    for infos in tied.values():
        info = infos[0]
        spec, own_rank = recall_layout(info.tensor) or (info.spec, info.rank)
        own_rank = rank if own_rank is None else own_rank  # An engine without a process group.
        local = info.local or (spec.mesh is not None and info.recipe is None)
        planned = plan is not None and spec.mesh is None
        if plan:
            rules = matching_rules(plan, [each.name for each in infos])
            matched.update(rules)
            if planned:
                spec = planned_spec(plan, rules[0] if rules else None, spec, info.name)
                own_rank, local = rank, plan.local
            elif rules:
                _check_same_layout(plan, rules[0], rank, spec, own_rank, info.name)
        if float_type is not None and info.kind == "parameter" and is_floating(spec.dtype):
            spec = replace(spec, dtype=float_type)
        names = [renamed(each.name, rename) for each in infos]
        place = device or default_device
        targets.append(Target(infos, names, spec, own_rank or 0, place, local, planned))

    if rename is not None:
        _check_renaming(targets, rename)
    if plan and (idle := [rule for rule in plan.rules if rule not in matched]):
        warn(f"The plan's pattern {listing(idle)} matches no tensor of the model.")
    return targets


def warn_if_renumbered(targets: Sequence[Target]) -> None:
    """For a caller that was given no ``rename``."""
    moved = renumbered((name, target.info.origin) for target in targets for name in target.names)
    for target in targets:
        if target.deferred and (origin := target.info.origin) and origin in moved:
            warn(
                f"Layers were renumbered: {target.name!r} was built as {origin.names[0]!r}, and "
                "would get another layer's weights. Pass rename= to give its name in the whole "
                "model, or rename={} if the new names are meant."
            )
            return


def _check_renaming(targets: Sequence[Target], rename: Rename) -> None:
    if isinstance(rename, Mapping) and rename and targets:
        prefixes = tuple(prefix.rstrip(".") + "." if prefix else "" for prefix in rename)
        if not any(f"{info.name}.".startswith(prefixes) for t in targets for info in t.infos):
            warn(
                f"rename's prefix {listing(rename)} matches no tensor. Its keys are the model's "
                f"own names, such as {targets[0].info.name!r}."
            )
    counts = Counter(name for target in targets for name in set(target.names))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UsageError(
            f"Several tensors are named {listing(twice)}, and would get the same values. "
            "rename must keep names distinct."
        )


def _float_type(dtype: object) -> DType | None:
    if dtype is None:
        return None
    if not is_floating(float_type := as_dtype(dtype)):
        raise UsageError(f"dtype must be a floating-point type, not {float_type}.")
    return float_type


def _rank_in(plan: ShardPlan, backend: Backend) -> int:
    rank = plan.rank
    if rank is None:
        rank = plan.mesh.ranks[0] if plan.mesh.size == 1 else backend.rank()
    if rank is None:
        raise UsageError(
            f"This process has no rank in {plan.mesh}. Start a process group, or pass rank= to "
            "the ShardPlan."
        )
    plan.mesh.coordinates(rank)
    return rank


def _check_same_layout(
    plan: ShardPlan, rule: str, rank: int | None, spec: TensorSpec, own_rank: int | None, name: str
) -> None:
    asked = TensorSpec(spec.shape, spec.dtype, plan.mesh, plan.rules[rule], name)
    if held_spans(asked, rank or 0) != held_spans(spec, own_rank or 0):
        raise UsageError(
            f"Tensor {name!r} already holds rank {own_rank}'s part of {spec.placements} on "
            f"{spec.mesh}, and the plan's rule {rule!r} asks for another part. Leave it out of "
            "the plan, or build the model again."
        )


def remember_layout(target: Target) -> None:
    """Note a plan's layout on the tensor, in built-in types so that it pickles on its own."""
    spec = target.spec
    if target.planned and spec.mesh and spec.placements and max(spec.dims_mapping, default=-1) >= 0:
        ranks = spec.mesh.ranks if isinstance(spec.mesh.ranks, tuple) else None
        shards = [(p.dim, p.segments) if isinstance(p, Shard) else None for p in spec.placements]
        note = (spec.shape, spec.mesh.names, spec.mesh.shape, ranks, shards, target.rank)
        setattr(target.info.tensor, _PLANNED, note)


def recall_layout(tensor: Any) -> tuple[TensorSpec, int] | None:
    """The layout and rank of a tensor that was filled under a plan."""
    note = getattr(tensor, _PLANNED, None)
    if note is None:
        return None
    shape, names, sizes, ranks, shards, rank = note
    if ranks is None:
        mesh = Mesh(**dict(zip(names, sizes, strict=True)))
    else:
        mesh = Mesh.from_ranks(np.reshape(ranks, sizes), names)
    placements = [Replicate() if shard is None else Shard(*shard) for shard in shards]
    spec = TensorSpec(shape, tensor.dtype, mesh, placements)
    return (spec, rank) if spec.local_shape(rank) == tuple(tensor.shape) else None
