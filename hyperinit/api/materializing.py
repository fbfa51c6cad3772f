"""Random initialisation of a deferred model."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from hyperinit.core.fill import fill
from hyperinit.core.initialize import (
    following_jobs,
    needs_seed,
    recipe_jobs,
    refuse_unseeded_sharding,
)
from hyperinit.core.layout import as_int
from hyperinit.core.names import Rename
from hyperinit.core.plan import ShardPlan
from hyperinit.core.seeding import draw_keys
from hyperinit.core.targets import find_targets, warn_if_renumbered
from hyperinit.plugins import choice

Model = TypeVar("Model")

# The seeds that interrupted calls took from a framework's generator, for the call that resumes.
_unfinished: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def materialize(
    model: Model,
    *,
    seed: int | None = None,
    device: object = None,
    dtype: object = None,
    plan: ShardPlan | None = None,
    rename: Rename = None,
    progress: bool | None = None,
) -> Model:
    """Fill this rank's part of every deferred tensor from its recipe, and return the model.

    The shards of any layout join into the bits that one process gets. Ranks do not communicate.

    Args:
        model: A model built under `init_empty_weights`, sharded or not.
        seed: Required with anything sharded. The default comes from the framework's generator.
        device: The default is the mesh's, else the framework's. Real buffers move there too.
        dtype: The type of floating-point parameters.
        plan: The layout of tensors that the framework's engine has not sharded.
        rename: Gives a tensor's name in the whole model: a function, or a mapping of prefixes.
        progress: Show a bar. The default is to, on rank 0 at a terminal, if the work is long.
    """
    known = choice.owner_of(model, "model")
    backend = known.adapter()
    seed = None if seed is None else as_int(seed, "seed")
    place = choice.real_device(device, known)
    targets = find_targets(backend, model, device=place, dtype=dtype, plan=plan, rename=rename)
    jobs = recipe_jobs(targets)
    if jobs:
        if rename is None:
            warn_if_renumbered(targets)
        if seed is None:
            refuse_unseeded_sharding(targets)
        if seed is None and needs_seed(jobs):
            with suppress(TypeError):  # A plugin's model may not be hashable.
                seed = _unfinished.get(model)
            seed = backend.seed() if seed is None else seed
        keys = {} if seed is None else draw_keys(targets, seed)
        try:
            jobs = following_jobs(backend, targets) + jobs
            fill(backend, jobs, keys, label="Initialising", progress=progress)
        except BaseException:
            if seed is not None:
                with suppress(TypeError):
                    _unfinished[model] = seed
            raise
    backend.finish(model)
    return model
