"""Works out, for each tensor of a model, which part this rank gets, in what dtype, and where."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hyperinit.core.devices import is_among, neutral_device
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import UsageError, UsageTypeError, listing, warn
from hyperinit.core.filling.backend import Backend, TensorInfo
from hyperinit.core.filling.casts import Casts
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.layout.patterns import Patterns
from hyperinit.core.layout.plans import ShardPlan, planned_spec, segments_of, with_segments
from hyperinit.core.layout.specs import (
    Mesh,
    Partial,
    Replicate,
    Shard,
    TensorSpec,
    held_spans,
    joined_spans,
)
from hyperinit.core.names import Rename, carried, renamed
from hyperinit.core.origins import renumbered

_log = logging.getLogger(__name__)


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
    local_ranks: Sequence[int] = ()  # all whose shards this process holds, if it has several

    def __post_init__(self) -> None:
        self.info, self.name = self.infos[0], self.names[0]
        self.deferred = self.info.recipe is not None

    @property
    def own_names(self) -> list[str]:
        """As the model has them, before renaming."""
        return [info.name for info in self.infos]

    @property
    def has_values(self) -> bool:
        """Whether it is real, or will get its values from a checkpoint."""
        return self.info.recipe is None or self.info.recipe.external

    @property
    def changes_dtype(self) -> bool:
        return self.spec.dtype != self.info.spec.dtype

    @property
    def final_dtype(self) -> DType:
        """A real tensor keeps its own."""
        return (self.spec if self.deferred else self.info.spec).dtype

    @cached_property
    def spans(self) -> list[list[range]]:
        """For each dimension, the runs of indices that this rank holds."""
        if any(isinstance(placement, Partial) for placement in self.spec.placements or ()):
            raise UsageError(
                f"Tensor {self.name!r} is Partial, which can be described but not filled. "
                "Make it sharded or replicated."
            )
        return joined_spans(self.spec, self.local_ranks or [self.rank])

    @cached_property
    def local_shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.spans)

    @property
    def needs_cutting(self) -> bool:
        """Whether it is real and whole, while this rank is to keep a part."""
        return not self.deferred and not self.local and self.local_shape != self.spec.shape

    @property
    def has_memory_for_shard(self) -> bool:
        """Whether it is deferred, but was allocated just as it is to become."""
        info = self.info
        return (
            info._allocated == "untouched"
            and not self.changes_dtype
            and is_among(self.device, [info.device or "cpu"])
            and (self.local or self.local_shape == info.spec.local_shape(self.rank))
        )

    def tied_names(self) -> list[str]:
        """Its names, and those of holders that were deleted after the block."""
        built = self.info.origin.names if self.info.origin else []
        if len(built) <= len(self.names):
            return self.names
        return list(dict.fromkeys(self.names + [carried(n, built, self.names) for n in built]))


@pausing_collection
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
    casts, patterns = Casts(dtype), Patterns(plan.rules if plan else ())
    tied: dict[int, list[TensorInfo]] = {}
    for info in backend.describe(model):
        tied.setdefault(id(info.tensor), []).append(info)
    if plan and rank is None:
        rank = _rank_in(plan, backend)
    engine_devices = (
        i.device for i, *_ in tied.values() if i.spec.mesh and i.device and not i._only_on
    )
    default_device = neutral_device(next(engine_devices, None) or backend.default_device())

    targets, matched, deciding = [], set[str](), Counter[str]()
    for infos in tied.values():
        info = infos[0]
        recalled = recall_layout(backend, info.tensor)
        spec, own_rank = recalled or (info.spec, info.rank)
        own_rank = rank if own_rank is None else own_rank  # An engine without a process group.
        local = info.local or (spec.mesh is not None and info.recipe is None)
        planned = plan is not None and spec.mesh is None
        if plan:
            rules = patterns.matching([each.name for each in infos])
            matched.update(rules)
            deciding.update(rules[:1])
            if planned:
                spec = planned_spec(plan, rules[0] if rules else None, spec, info.name)
                own_rank, local = rank, plan.local
            elif rules:
                asked = TensorSpec(
                    spec.shape, spec.dtype, plan.mesh, plan.rules[rules[0]], info.name
                )
                if not recalled and not segments_of(spec):
                    spec = with_segments(spec, segments_of(asked))
                    planned = spec != info.spec
                _check_same_layout(info, rules[0], held_spans(asked, rank or 0), spec, own_rank)
        if (final := casts.dtype_of(infos)) != spec.dtype:
            spec = spec._as(final)
        names = [renamed(each.name, rename) for each in infos]
        place = info._only_on or device or neutral_device(info._home or default_device)
        if several := local_ranks_in(backend, info.spec) if info.spec.mesh else ():
            own_rank = several[0]
            if planned or info.local:
                raise UsageError(
                    f"This process holds several shards of {info.name!r}, which must then have "
                    "its global shape and no segments."
                )
        targets.append(Target(infos, names, spec, own_rank or 0, place, local, planned, several))

    casts.warn_of_idle_patterns()
    if rename is not None:
        _check_renaming(targets, rename)
    if plan:
        _log.debug("Each of the plan's rules came first for so many tensors: %s", dict(deciding))
    if plan and (idle := [rule for rule in plan.rules if rule not in matched]):
        warn(f"The plan's pattern {listing(idle)} matches no tensor of the model.")
    return targets


def local_ranks_in(backend: Backend, spec: TensorSpec) -> list[int]:
    """The ranks of this process's devices in an engine's mesh, if it drives several."""
    return [rank for rank in backend.local_ranks() if rank in spec.mesh.ranks] if spec.mesh else []


def warn_if_renumbered(targets: Sequence[Target], *, loading: bool = False) -> None:
    """For a caller that was given no ``rename``."""
    moved = renumbered((name, target.info.origin) for target in targets for name in target.names)
    built = {
        target.name: origin.names[0]
        for target in targets
        # A recipe that only reads a checkpoint no longer depends on a name.
        if (recipe := target.info.recipe) and (loading or recipe.random or not recipe.external)
        if (origin := target.info.origin) and origin in moved
    }
    if built:
        name = next(iter(built))
        effect = "load reads the checkpoint's" if loading else "it gets the values of"
        warn(
            f"Layers were renumbered: {name!r} was built as {built[name]!r}, but {effect} "
            f"{name!r}, which is another layer's. Pass rename={_renaming(built)} to give the names "
            "in the whole model, or rename={} if the new names are meant."
        )


def _renaming(built: Mapping[str, str]) -> dict[str, str]:
    """The shortest prefixes that lead from the present names to the built ones."""
    prefixes = {}
    for now, old in built.items():
        ours, theirs = now.split("."), old.split(".")
        while ours[1:] and theirs and ours[-1] == theirs[-1]:
            del ours[-1], theirs[-1]
        prefixes[".".join(ours)] = ".".join(theirs)
    return prefixes


def _check_renaming(targets: Sequence[Target], rename: Rename) -> None:
    if isinstance(rename, Mapping) and rename and targets:
        prefixes = tuple(prefix.rstrip(".") + "." if prefix else "" for prefix in rename)
        if not any(f"{info.name}.".startswith(prefixes) for t in targets for info in t.infos):
            warn(
                f"rename's prefix {listing(rename)} matches no tensor. Its keys are the model's "
                f"own names, such as {targets[0].info.name!r}."
            )
    # Two wrappers around one layer may give their tensors one name, which is not rename's doing.
    sources: dict[str, set[str]] = {}
    for target in targets:
        for name in target.names:
            sources.setdefault(name, set()).add(target.info.name)
    if twice := [name for name, own in sources.items() if len(own) > 1]:
        raise UsageError(
            f"Several tensors are named {listing(twice)}, and would get the same values. "
            "rename must keep names distinct."
        )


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
    info: TensorInfo, rule: str, asked: list[list[range]], spec: TensorSpec, rank: int | None
) -> None:
    """A rule may add segments to an engine's split, but no rank's part may change its size."""
    resized = info.spec.mesh and info.spec.local_shape(rank or 0) != spec.local_shape(rank or 0)
    if resized or asked != held_spans(spec, rank or 0):
        held = info.spec if info.spec.mesh else spec
        raise UsageError(
            f"Tensor {info.name!r} already holds rank {rank}'s part of {held.placements} on "
            f"{held.mesh}, and the plan's rule {rule!r} asks for another part. Leave it out of "
            "the plan, or build the model again."
        )


def remember_layout(backend: Backend, target: Target) -> None:
    """Note the layout of a planned tensor, in built-in types so that it pickles on its own."""
    spec = target.spec
    if spec.mesh and spec.placements and max(spec.dims_mapping, default=-1) >= 0:
        ranks = spec.mesh.ranks if isinstance(spec.mesh.ranks, tuple) else None
        shards = [(p.dim, p.segments) if isinstance(p, Shard) else None for p in spec.placements]
        note = (spec.shape, spec.mesh.names, spec.mesh.shape, ranks, tuple(shards), target.rank)
        engines = (spec.split_order,) if target.info.spec.mesh else ()
        backend.keep_layout(target.info.tensor, (*note, *engines))


def recall_layout(backend: Backend, tensor: Any) -> tuple[TensorSpec, int] | None:
    """The layout and rank of a tensor that was filled under a plan."""
    note = backend.kept_layout(tensor)
    if note is None:
        return None
    shape, names, sizes, ranks, shards, rank, *engines = note
    if ranks is None:
        mesh = Mesh(**dict(zip(names, sizes, strict=True)))
    else:
        mesh = Mesh.from_ranks(np.reshape(ranks, sizes), names)
    placements = [Replicate() if shard is None else Shard(*shard) for shard in shards]
    spec = TensorSpec(shape, tensor.dtype, mesh, placements, split_order=next(iter(engines), None))
    # An engine's tensor may show its global shape. Any other that does was gathered since.
    shapes = [spec.local_shape(rank), *([spec.shape] if engines else [])]
    return (spec, rank) if tuple(tensor.shape) in shapes else None
