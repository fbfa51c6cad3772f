"""Loading a checkpoint into a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from hyperinit.api.model_loading import LoadOptions, prepare_load
from hyperinit.api.reading import reader_for
from hyperinit.api.state.loading import is_state, load_state
from hyperinit.checkpoint.loading.planning import Policies
from hyperinit.checkpoint.loading.policies import Policy, one_of
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.core.errors import UsageError
from hyperinit.core.filling.garbage import rare_full_collections
from hyperinit.core.filling.turns import turn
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
    defer: bool = False,
    mmap: bool = False,
    share: bool = False,
    seed: int | None = None,
    progress: bool | None = None,
) -> LoadReport:
    """Fill this rank's part of a model from a checkpoint of any layout and framework.

    Names and shapes are checked before anything is written. Ranks do not communicate, unless
    ``share`` is set.

    Args:
        model: A deferred model, sharded or not, or a real one, which is written in place. Or a
            training state: nested mappings and lists of models, optimizers, schedulers, tensors
            and plain values.
        checkpoint: A file, a folder, a URL, or a mapping from names to stored tensors, NumPy
            arrays or a framework's tensors.
        device: The default is the mesh's, else the framework's.
        dtype: The type of floating-point parameters, or a mapping of glob patterns to types. The
            default is each one's own.
        plan: The layout of tensors that the framework's engine has not sharded.
        rename: Gives a tensor's name in the checkpoint: a function, or a mapping of prefixes.
        saved_by: The framework that saved it, if the files do not say, or say wrongly.
        missing: For a tensor that is not stored. A mapping chooses by glob pattern.
        mismatched: For one stored in another shape. ``"overlap"`` loads the common corner, and
            initialises the rest.
        unexpected: For a stored tensor that the model has no place for.
        mode: ``"add"`` adds a difference checkpoint to the weights.
        defer: Read no values: the stored tensors become the deferred model's recipes, and
            `materialize` reads them.
        mmap: Map the files where possible. They must then stay as they are.
        share: All ranks call together. What several of them need is read by one, and broadcast.
        seed: For tensors that are initialised, as in `materialize`.
        progress: Show a bar. The default is to, on rank 0 at a terminal, if the work is long.
    """
    if saved_by is not None:
        one_of("saved_by", saved_by, list(registry().backends))
    options = LoadOptions(
        policies=Policies(
            Policy("missing", missing, ["error", "init", "skip"]),
            Policy("mismatched", mismatched, ["error", "init", "overlap"]),
            one_of("unexpected", unexpected, ["error", "warn", "ignore"]),
        ),
        device=device,
        dtype=dtype,
        plan=plan,
        rename=rename,
        saved_by=saved_by,
        add=one_of("mode", mode, ["set", "add"]) == "add",
        defer=defer,
        mmap=mmap,
        seed=None if seed is None else as_int(seed, "seed"),
        progress=progress,
    )
    _refuse_contradictions(options, share)
    with turn(model), rare_full_collections(), reader_for(model, share) as reader:
        options = replace(options, reader=reader)
        if is_state(model):
            return load_state(model, checkpoint, options)
        return prepare_load(choice.owner_of(model, "model"), model, checkpoint, options)()


def _refuse_contradictions(options: LoadOptions, share: bool) -> None:
    if options.mmap and (options.defer or share):
        other = "defer" if options.defer else "share"
        raise UsageError(f"mmap=True maps the files now, so it cannot go with {other}=True.")
    later = {"device": options.device, "seed": options.seed, "share": share or None}
    for name, value in later.items():
        if options.defer and value is not None:
            raise UsageError(f"With defer=True nothing is filled yet. Pass {name}= to materialize.")
