"""Loading a checkpoint into a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from hyperinit.api.checkpoint_argument import read_entries
from hyperinit.checkpoint.loading import jobs
from hyperinit.checkpoint.loading.conventions import Conventions
from hyperinit.checkpoint.loading.fitting import Entry, Fitter, saver_in
from hyperinit.checkpoint.loading.names import match_names
from hyperinit.checkpoint.loading.planning import Policies, plan_load
from hyperinit.checkpoint.loading.policies import Policy, one_of
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.core.errors import UsageError
from hyperinit.core.filling.jobs import seeded
from hyperinit.core.filling.keys import warn_of_repeated_keys
from hyperinit.core.filling.targets import find_targets, warn_if_renumbered
from hyperinit.core.layout.plans import ShardPlan
from hyperinit.core.layout.specs import as_int
from hyperinit.core.names import Rename
from hyperinit.plugins import choice
from hyperinit.plugins.registry import registry

IfMissing: TypeAlias = Literal["error", "init", "skip"]
IfMismatched: TypeAlias = Literal["error", "init", "overlap"]


def load(
    model: object,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    *,
    device: object = None,
    dtype: object = None,
    plan: ShardPlan | None = None,
    rename: Rename = None,
    saved_by: str | None = None,
    missing: IfMissing | Mapping[str, IfMissing] = "error",
    mismatched: IfMismatched | Mapping[str, IfMismatched] = "error",
    unexpected: Literal["error", "warn", "ignore"] = "warn",
    mode: Literal["set", "add"] = "set",
    mmap: bool = False,
    seed: int | None = None,
    progress: bool | None = None,
) -> LoadReport:
    """Fill this rank's part of a model from a checkpoint of any layout and framework.

    Names and shapes are checked before anything is written. Ranks do not communicate.

    Args:
        model: A deferred model, sharded or not, or a real one, which is written in place.
        checkpoint: A file, a folder, a URL, or a mapping from names to stored tensors, NumPy
            arrays or a framework's tensors.
        device: The default is the mesh's, else the framework's.
        dtype: The type of floating-point parameters. The default is each one's own.
        plan: The layout of tensors that the framework's engine has not sharded.
        rename: Gives a tensor's name in the checkpoint: a function, or a mapping of prefixes.
        saved_by: The framework that saved it, if the files do not say, or say wrongly.
        missing: For a tensor that is not stored. A mapping chooses by glob pattern.
        mismatched: For one stored in another shape. ``"overlap"`` loads the common corner, and
            initialises the rest.
        unexpected: For a stored tensor that the model has no place for.
        mode: ``"add"`` adds a difference checkpoint to the weights.
        mmap: Map the files where possible. They must then stay as they are.
        seed: For tensors that are initialised, as in `materialize`.
        progress: Show a bar. The default is to, on rank 0 at a terminal, if the work is long.
    """
    known = choice.owner_of(model, "model")
    backend, own = known.adapter(), known.registration.conventions
    policies = Policies(
        Policy("missing", missing, ["error", "init", "skip"]),
        Policy("mismatched", mismatched, ["error", "init", "overlap"]),
        one_of("unexpected", unexpected, ["error", "warn", "ignore"]),
    )
    add = one_of("mode", mode, ["set", "add"]) == "add"
    seed = None if seed is None else as_int(seed, "seed")
    if saved_by is not None:
        one_of("saved_by", saved_by, list(registry().backends))
    place = choice.real_device(device, known)
    targets = find_targets(backend, model, device=place, dtype=dtype, plan=plan, rename=rename)
    if rename is None:
        warn_if_renumbered(targets)

    entries = read_entries(checkpoint, [name for each in targets for name in each.names], add)
    savers = {saved_by or saver_in(entry) for entry in entries.values()}
    tables = {saver: _conventions_of(saver) for saver in sorted(filter(None, savers))}

    def conventions_of(entry: Entry) -> Conventions | None:
        return tables.get(saved_by or saver_in(entry) or "")

    prefer_aliases = rename is None and known.name in savers
    matches = match_names(targets, entries, own, [*tables.values()], prefer_aliases=prefer_aliases)
    fitter = Fitter(entries, own, conventions_of, matches.unexpected)
    decided = plan_load(targets, matches, fitter, policies)
    jobs.refuse_changes(targets, decided, place, add)

    initial = jobs.initial_jobs(decided)
    with seeded(backend, model, targets, initial, seed) as keys:
        if rename is None:
            warn_of_repeated_keys((job.target for job in initial), keys)
        if seed is None:
            jobs.warn_of_random_buffers(initial)
        work = jobs.all_jobs(backend, targets, decided, initial, add)
        read = jobs.run(backend, work, keys, mmap=mmap, progress=progress)
    backend.finish(model)
    decided.report.bytes_read = read + sum(fitter.reads)
    return decided.report


def _conventions_of(saver: str) -> Conventions:
    if saver not in registry().backends:
        raise UsageError(
            f"The checkpoint was saved by {saver!r}, whose way of storing weights is not known "
            f"here. Install its plugin, or pass saved_by= with one of {list(registry().backends)}."
        )
    return registry().backends[saver].registration.conventions
