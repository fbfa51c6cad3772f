"""Filling a deferred model from its recipes."""

from __future__ import annotations

import logging
import time
from typing import TypeVar

from hyperinit.api.narrowing import warn_of_narrowing
from hyperinit.api.reading import reader_for
from hyperinit.api.waiting_hooks import run_waiting
from hyperinit.core.errors import listing, warn
from hyperinit.core.filling.derived import warn_of_stale
from hyperinit.core.filling.garbage import rare_full_collections
from hyperinit.core.filling.jobs import (
    following_jobs,
    recipe_jobs,
    seeded,
    warn_of_discarded_recipes,
)
from hyperinit.core.filling.keys import warn_of_repeated_keys
from hyperinit.core.filling.running import run
from hyperinit.core.filling.targets import find_targets, warn_if_renumbered
from hyperinit.core.filling.turns import turn
from hyperinit.core.layout.plans import ShardPlan
from hyperinit.core.layout.specs import as_int
from hyperinit.core.names import Rename
from hyperinit.plugins import choice

_log = logging.getLogger(__name__)
Model = TypeVar("Model")


def materialize(
    model: Model,
    *,
    seed: int | None = None,
    device: object = None,
    dtype: object = None,
    plan: ShardPlan | None = None,
    rename: Rename = None,
    share: bool = False,
    progress: bool | None = None,
) -> Model:
    """Fill this rank's part of every deferred tensor from its recipe, and return the model.

    The shards of any layout join into the bits that one process gets. Ranks do not communicate,
    unless ``share`` is set.

    Args:
        model: A model built under `init_empty_weights`, sharded or not.
        seed: Required if a sharded model has random recipes. The default comes from the
            framework's generator.
        device: The default is the mesh's, else the framework's. Real buffers move there too.
        dtype: The type of floating-point parameters, or a mapping of glob patterns to types.
        plan: The layout of tensors that the framework's engine has not sharded.
        rename: Gives a tensor's name in the whole model: a function, or a mapping of prefixes.
        share: For recipes that are checkpoints, as in `load`.
        progress: Show a bar. The default is to, on rank 0 at a terminal, if the work is long.
    """
    known = choice.owner_of(model, "model")
    backend = known.adapter()
    with turn(model), rare_full_collections(), reader_for(model, share) as reader:
        seed = None if seed is None else as_int(seed, "seed")
        place, started = choice.real_device(device, known), time.perf_counter()
        targets = find_targets(backend, model, device=place, dtype=dtype, plan=plan, rename=rename)
        jobs = recipe_jobs(targets)
        warn_of_discarded_recipes(targets)
        if jobs or all(target.info.kind != "parameter" for target in targets):
            if rename is None:
                warn_if_renumbered(targets)
            warn_of_narrowing(known, model, targets, dtype)
            with seeded(backend, model, targets, jobs, seed) as keys:
                if rename is None:
                    warn_of_repeated_keys(targets, keys)
                warn_of_stale(model, targets, {})
                label = "Loading" if any(job.recipe.external for job in jobs) else "Initialising"
                jobs = following_jobs(backend, targets) + jobs
                _log.debug("Planned in %.3f s.", time.perf_counter() - started)
                run(backend, jobs, keys, label=label, progress=progress, reader=reader)
        elif whole := [target.info.name for target in targets if target.needs_cutting]:
            warn(
                f"Nothing in the model is deferred, so the plan was not applied to {listing(whole)}"
                ". Build it under init_empty_weights()."
            )
        backend.finish(model)
        run_waiting(backend, model)
    return model
