"""Plans the jobs that fill tensors from their recipes, and refuses before anything is filled."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hyperinit.core.devices import is_among
from hyperinit.core.errors import RecipeError, UsageError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.keys import draw_keys
from hyperinit.core.filling.loop import Job
from hyperinit.core.filling.targets import Target
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe, reaching
from hyperinit.core.recipes.joining import cut
from hyperinit.core.recipes.kinds import Draw, Unwritten, Values, draws_in, unknown_in
from hyperinit.core.recipes.localize import localize, unknown_global_form
from hyperinit.core.recipes.rounding import warn_of_unrounded_copies

_unfinished: dict[int, int] = {}  # seeds, by the id of their model


def recipe_jobs(targets: Sequence[Target]) -> list[Job]:
    """A job for each deferred tensor among the targets."""
    deferred = [(target, target.info.recipe) for target in targets if target.info.recipe]
    unknown: dict[str, list[str]] = {}
    unwritten = []
    for target, recipe in deferred:
        if isinstance(recipe, Draw):
            continue
        if cause := unknown_in(recipe):
            unknown.setdefault(cause.reason, []).append(target.info.name)
        elif 0 not in recipe.shape and any(isinstance(s, Unwritten) for s in reaching(recipe)):
            unwritten.append(target.info.name)
    if unknown:
        raise RecipeError("\n".join(f"Tensor {listing(n)} {why}" for why, n in unknown.items()))
    jobs = [Job(t, _local_part(t, recipe), t.has_memory_for_shard) for t, recipe in deferred]
    _refuse_half_grown_draws([job for job in jobs if job.target.local])
    warn_of_unrounded_copies([(t.info.name, recipe, t.spec.dtype) for t, recipe in deferred])
    if unwritten:
        warn(f"The model's code never wrote all of {listing(unwritten)}. The rest becomes zeros.")
    if alike := [t.info.name for t, _ in deferred if t.info._is_local_part and not t.local]:
        warn(
            f"{listing(alike)} were built as this rank's part of a larger weight, and would get "
            "the same values on every rank. Give their layout in a ShardPlan with local=True."
        )
    return jobs


def following_jobs(backend: Backend, targets: Sequence[Target]) -> list[Job]:
    """Jobs for the real tensors that must follow the rest: into a plan, or to the device."""
    jobs = []
    for target in (target for target in targets if not target.deferred):
        info = target.info
        moves = info.kind != "parameter" and not is_among(target.device, [info.device or "cpu"])
        if target.needs_cutting or moves:
            jobs.append(Job(target, _local_part(target, Values(backend.read(info.tensor)))))
    return jobs


def warn_of_discarded_recipes(targets: Sequence[Target]) -> None:
    if names := [target.info.name for target in targets if target.info._allocated == "written"]:
        warn(
            f"{listing(names)} were written after to_empty, so they are left alone and their "
            "recipes are discarded: the seed has no effect on them. Call materialize in place of "
            "that initialisation."
        )


def needs_seed(jobs: Sequence[Job]) -> bool:
    """Judged by whole recipes, so that all ranks agree."""
    recipes = (job.target.info.recipe for job in jobs)
    return any(d.fixed_key is None for recipe in recipes if recipe for d in draws_in(recipe))


@contextmanager
def seeded(
    backend: Backend,
    model: object,
    targets: Sequence[Target],
    jobs: Sequence[Job],
    seed: int | None,
) -> Iterator[dict[int, Key]]:
    """The keys for the jobs' draws. A call that is interrupted leaves its seed to the next."""
    if not needs_seed(jobs):
        yield {}
        return
    if seed is None:
        _refuse_unseeded_sharding(targets)
        seed = _unfinished.get(id(model))
    seed = backend.seed() if seed is None else seed
    try:
        yield draw_keys(targets, seed)
    except BaseException:
        with suppress(TypeError):  # A plugin's model may allow no weak reference.
            weakref.finalize(model, _unfinished.pop, id(model), None)
            _unfinished[id(model)] = seed
        raise
    _unfinished.pop(id(model), None)


def _refuse_unseeded_sharding(targets: Sequence[Target]) -> None:
    for target in targets:
        if target.spec.mesh and target.spec.mesh.size > 1:
            raise UsageError(
                f"Tensor {target.name!r} lies on {target.spec.mesh}, so the ranks must agree on a "
                "seed. Pass the same seed= on every rank."
            )


def _refuse_half_grown_draws(jobs: Sequence[Job]) -> None:
    """A tensor that is computed from a local one, such as its norm, would see the wrong values."""
    shapes: dict[int, tuple[int, ...]] = {}
    for job in jobs:
        for draw in draws_in(job.recipe):
            if shapes.setdefault(draw.serial, draw.shape) != draw.shape:
                raise unknown_global_form(job.target.info.name)


def _local_part(target: Target, recipe: Recipe) -> Recipe:
    expected = target.local_shape if target.local else target.spec.shape
    if recipe.shape != expected:
        raise RecipeError(
            f"Tensor {target.name!r} was built with shape {recipe.shape}, but its layout "
            f"{target.spec} needs {expected}. A tensor built with its local shape must be split "
            "evenly, and a deferred tensor cannot be resized outside init_empty_weights()."
        )
    if target.local:
        return localize(recipe, target.spec, target.rank)
    return cut(recipe, target.spans) if target.spec.mesh else recipe
