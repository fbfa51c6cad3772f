"""Turns a plan into jobs for the fill loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hyperinit.checkpoint.loading.combining import Opaque, Sum, overlaid
from hyperinit.checkpoint.loading.planning import LoadPlan
from hyperinit.core.devices import is_among
from hyperinit.core.errors import UsageError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.jobs import following_jobs, needs_seed, recipe_jobs
from hyperinit.core.filling.loop import Job
from hyperinit.core.filling.targets import Target
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.joining import cut
from hyperinit.core.recipes.kinds import Constant, Replay


def refuse_changes(
    targets: Sequence[Target], plan: LoadPlan, device: str | None, add: bool
) -> None:
    """Real tensors are written in place. Only those of a deferred model may follow the rest."""
    all_real = not any(target.deferred for target in targets)
    changes: dict[str, list[str]] = {}
    for target in targets:
        info = target.info
        if target.deferred or not (all_real or target in plan.stored):
            continue
        if target.changes_dtype:
            change = f"dtype from {info.spec.dtype} to {target.spec.dtype}"
        elif all_real and target.needs_cutting:
            change = "shape to this rank's part"
        elif (all_real or info.kind == "parameter") and _is_elsewhere(target, device):
            change = f"device from {info.device} to {device}"
        else:
            continue
        changes.setdefault(change, []).append(info.name)
    if changes:
        raise UsageError(
            "Real tensors are written in place, so load cannot change "
            + ", nor ".join(f"{listing(names)} in {change}" for change, names in changes.items())
            + ". Build the model under init_empty_weights(), or convert it first."
        )
    if add and (empty := [target.info.name for target in plan.stored if not target.has_values]):
        raise UsageError(
            f"mode='add' has nothing to add to in {listing(empty)}. Load the base weights first."
        )


def refuse_partial_writes(backend: Backend, plan: LoadPlan, add: bool) -> None:
    partly = (t for t in plan.stored if add or t in plan.overlapping or t.needs_cutting)
    if names := [target.info.name for target in partly if backend._is_opaque(target.info.tensor)]:
        raise UsageError(
            f"{listing(names)} keep their values in a form of their own, so they cannot be added "
            "to, cut or loaded in part. Quantise or convert the model after loading it."
        )


def _is_elsewhere(target: Target, device: str | None) -> bool:
    return device is not None and not is_among(device, [target.info.device or "cpu"])


def initial_jobs(plan: LoadPlan, add: bool) -> list[Job]:
    """Jobs for the deferred tensors that start from their recipes."""
    starting = dict.fromkeys([*plan.initial, *(plan.stored if add else ())])
    jobs = recipe_jobs([target for target in starting if target not in plan.zeroed])
    zeroed = (target for target in starting if target in plan.zeroed)
    return jobs + [Job(t, Constant(t.local_shape, t.spec.dtype, 0)) for t in zeroed]


def warn_of_random_buffers(initial: Sequence[Job]) -> None:
    """A constructor may have fixed such a table with a seed of its own, which a recipe ignores."""
    names = [
        job.target.info.name
        for job in initial
        if job.target.info.kind == "buffer"
        and not any(info.persistent for info in job.target.infos)
        and needs_seed([job])
    ]
    if names:
        warn(
            f"{listing(names)} will get new random values: a buffer that is not persistent does "
            "not come from the checkpoint. If the weights were trained with its old values, make "
            "it persistent and save it. Otherwise pass seed=."
        )


def all_jobs(
    backend: Backend, targets: Sequence[Target], plan: LoadPlan, initial: Sequence[Job], add: bool
) -> list[Job]:
    """Real tensors that follow a deferred model come first, so that a retry finds them done."""
    deferred = any(target.deferred for target in targets)
    following = following_jobs(backend, targets) if deferred else []
    jobs = {job.target: job for job in [*following, *initial]}
    for target, stored in plan.stored.items():
        if isinstance(stored, Opaque):
            continue
        if target not in jobs:
            in_place = not target.deferred or target.has_memory_for_shard
            jobs[target] = Job(target, _values_now(backend, target), in_place)
        job = jobs[target]
        if add:
            nothing = Constant(target.local_shape, stored.dtype, -0.0)
            job.recipe = Sum(job.recipe, _shard(target, stored, nothing))
        else:
            job.recipe = _shard(target, stored, job.recipe)
    return list(jobs.values())


def copy_opaque(backend: Backend, plan: LoadPlan) -> None:
    """Such tensors have no values that a job could read."""
    for target, stored in plan.stored.items():
        if isinstance(stored, Opaque):
            backend._copy(target.info.tensor, stored.tensor)


def _values_now(backend: Backend, target: Target) -> Recipe:
    """Read only if needed, and then one tensor at a time: they may be on an accelerator."""
    read = partial(backend.read, target.info.tensor)
    return Replay(target.local_shape, target.info.spec.dtype, "read", read)


def _shard(target: Target, stored: Recipe, rest: Recipe) -> Recipe:
    if stored.shape == target.spec.shape:
        return cut(stored, target.spans)
    return overlaid(rest, stored, target.spans)
