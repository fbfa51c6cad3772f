"""Turns whatever `load` was given as a checkpoint into lazy entries by name."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.loading.combining import HeldPart, Opaque
from hyperinit.checkpoint.loading.fitting import Entry
from hyperinit.checkpoint.stored.contents import Checkpoint, Contents, contents_of, weights_of
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import Array, is_floating
from hyperinit.core.errors import HyperinitError, UsageError, UsageTypeError
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.targets import local_ranks_in, recall_layout
from hyperinit.core.layout.specs import Partial, joined_spans
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import Replay, Unknown, Values
from hyperinit.plugins import choice


def opened(checkpoint: object) -> Contents | Mapping[Any, Any]:
    if isinstance(checkpoint, str | os.PathLike):
        return open_contents(checkpoint)
    if not isinstance(checkpoint, Contents | Mapping):
        raise UsageTypeError(
            "A checkpoint is a path, a URL or a mapping from names to tensors, not "
            f"{type(checkpoint).__qualname__}."
        )
    return checkpoint


def read_entries(checkpoint: object, wanted: Collection[str], add: bool) -> dict[str, Entry]:
    """The weights, without any training state that is nested beside them."""
    checkpoint = opened(checkpoint)
    contents = contents_of(checkpoint) if isinstance(checkpoint, Checkpoint) else checkpoint
    if isinstance(contents, Contents) and contents.is_difference and not add:
        raise UsageError(
            f"{contents.where} holds differences, not weights. Load the base weights first, and "
            "then this with mode='add'."
        )
    return weights_of(checkpoint, as_stored, wanted)


def as_stored(value: Any) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        numeric = value.dtype.kind in "biuc" or is_floating(value.dtype)
        return StoredTensor(Values(np.asarray(value))) if numeric else None
    owner = choice.find_owner(value) if hasattr(value, "shape") else None
    if owner is None:
        return None
    try:
        return StoredTensor(_recipe_of(owner.adapter(), value), owner.name)
    except UsageError as error:
        # It is refused only if the model asks for it.
        return StoredTensor(Unknown(tuple(value.shape), "uint8", f"cannot be loaded. {error}"))


def _recipe_of(backend: Backend, tensor: Any) -> Recipe:
    spec, rank = recall_layout(backend, tensor) or (backend.spec_of(tensor), backend.rank() or 0)
    if Partial() in (spec.placements or ()):
        raise UsageError("It is Partial: reduce it first.")
    if backend._is_opaque(tensor):
        return Opaque(tensor, spec.shape, spec.dtype)
    spans = joined_spans(spec, local_ranks_in(backend, backend.spec_of(tensor)) or [rank])

    def read() -> Array:
        try:
            return backend.read(tensor)
        except HyperinitError as error:
            raise UsageError(f"A tensor in the mapping cannot be read. {error}") from error

    # Read when its turn comes: a copy of all at once, from an accelerator, might not fit.
    local = Replay(tuple(sum(map(len, runs)) for runs in spans), spec.dtype, "read", read)
    if local.shape == spec.shape:
        return local
    return HeldPart(spec.shape, local, spans)
