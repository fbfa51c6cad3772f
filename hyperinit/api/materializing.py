"""Random initialisation of a deferred model."""

from __future__ import annotations

from typing import TypeVar

from hyperinit.core.errors import listing, warn
from hyperinit.core.filling.jobs import (
    following_jobs,
    recipe_jobs,
    refuse_unseeded_sharding,
    seeded,
)
from hyperinit.core.filling.keys import warn_of_repeated_keys
from hyperinit.core.filling.loop import fill
from hyperinit.core.filling.targets import find_targets, warn_if_renumbered
from hyperinit.core.layout.plans import ShardPlan
from hyperinit.core.layout.specs import as_int
from hyperinit.core.names import Rename
from hyperinit.plugins import choice

Model = TypeVar("Model")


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
    if jobs or all(target.info.kind != "parameter" for target in targets):
        if rename is None:
            warn_if_renumbered(targets)
        if seed is None and jobs:
            refuse_unseeded_sharding(targets)
        with seeded(backend, model, targets, jobs, seed) as keys:
            if rename is None:
                warn_of_repeated_keys(targets, keys)
            jobs = following_jobs(backend, targets) + jobs
            fill(backend, jobs, keys, label="Initialising", progress=progress)
    elif whole := [target.info.name for target in targets if target.needs_cutting]:
        warn(
            f"Nothing in the model is deferred, so the plan was not applied to {listing(whole)}. "
            "Build it under init_empty_weights()."
        )
    backend.finish(model)
    return model
