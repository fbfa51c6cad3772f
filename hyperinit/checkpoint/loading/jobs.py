"""Turns a plan into jobs for the fill loop, and runs them."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import partial

from hyperinit.checkpoint.io.mapping import Mapper
from hyperinit.checkpoint.io.ranges import REMOTE_THREADS, is_remote, read_headers
from hyperinit.checkpoint.loading.combining import Sum, overlaid
from hyperinit.checkpoint.loading.planning import LoadPlan, is_counter, lacks_recipe, names_of
from hyperinit.core.devices import is_among
from hyperinit.core.errors import CheckpointError, UsageError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.jobs import following_jobs, needs_seed, recipe_jobs
from hyperinit.core.filling.loop import Job, fill, install
from hyperinit.core.filling.targets import Target
from hyperinit.core.random.stream import Key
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
        if target.spec.dtype != info.spec.dtype:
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
    if add and (empty := [target.info.name for target in plan.stored if target.deferred]):
        raise UsageError(
            f"mode='add' has nothing to add to in {listing(empty)}. Load the base weights first."
        )


def _is_elsewhere(target: Target, device: str | None) -> bool:
    return device is not None and not is_among(device, [target.info.device or "cpu"])


def initial_jobs(plan: LoadPlan) -> list[Job]:
    """Jobs for the deferred tensors that start from their recipes."""
    zeros = {target for target in plan.initial if is_counter(target) and lacks_recipe(target)}
    jobs = recipe_jobs([target for target in plan.initial if target not in zeros])
    return jobs + [Job(t, Constant(t.local_shape, t.spec.dtype, 0)) for t in zeros]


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
        if target not in jobs:
            jobs[target] = Job(target, _values_now(backend, target), in_place=not target.deferred)
        job = jobs[target]
        if add:
            nothing = Constant(target.local_shape, stored.dtype, -0.0)
            job.recipe = Sum(job.recipe, _shard(target, stored, nothing))
        else:
            job.recipe = _shard(target, stored, job.recipe)
    return list(jobs.values())


def _values_now(backend: Backend, target: Target) -> Recipe:
    """Read only if needed, and then one tensor at a time: they may be on an accelerator."""
    read = partial(backend.read, target.info.tensor)
    return Replay(target.local_shape, target.info.spec.dtype, "read", read)


def _shard(target: Target, stored: Recipe, rest: Recipe) -> Recipe:
    if stored.shape == target.spec.shape:
        return cut(stored, target.spans)
    return overlaid(rest, stored, target.spans)


def run(
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    *,
    mmap: bool,
    progress: bool | None,
) -> int:
    """Fill or map every shard, and return the bytes read. An error says which are complete."""
    for job in jobs:
        read_headers(job.recipe)
    try:
        if mmap:
            _map_what_can_be(backend, jobs)
        rest = [job for job in jobs if not job.done]
        threads = REMOTE_THREADS if any(is_remote(job.recipe) for job in rest) else None
        return fill(backend, rest, keys, label="Loading", progress=progress, io_threads=threads)
    except OSError as error:
        raise CheckpointError(f"{error}\n{_outcome(jobs)}") from error
    except BaseException as error:
        if sys.version_info >= (3, 11):
            error.add_note(_outcome(jobs))
        raise


def _map_what_can_be(backend: Backend, jobs: Sequence[Job]) -> None:
    mapper = Mapper()
    for job in jobs:
        if not job.in_place and job.target.device == "cpu":
            mapped = mapper.map(job.recipe, job.dtype)
            if mapped is not None:
                install(backend, job, mapped)


def _outcome(jobs: Sequence[Job]) -> str:
    complete = [name for job in jobs if job.done for name in names_of(job.target)]
    if not complete:
        return "Loading stopped before any tensor was changed."
    return (
        "Loading stopped midway. These tensors are complete, and all others are as they were: "
        f"{listing(complete, len(complete))}."
    )
