"""Lays a stored tensor out as the model's framework does, unless that would be a guess."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from hyperinit.checkpoint.io.ranges import InFile
from hyperinit.checkpoint.loading.conventions import (
    Conventions,
    convention,
    is_hidden,
    permutation,
    translated,
)
from hyperinit.checkpoint.loading.names import Copy, Matches
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of
from hyperinit.core.errors import CheckpointError, listing, warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.recipes.base import Recipe

# The types of model whose projections transformers builds from its Conv1D.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt")


class Misfit(Exception):
    """One of the problems that a load reports together."""


class Orienter:
    """``own`` are the conventions of the model's framework, and ``savers`` those of the files'."""

    def __init__(
        self,
        entries: Mapping[str, StoredTensor | Parts],
        matches: Matches,
        own: Conventions,
        savers: Mapping[str, Conventions],
    ) -> None:
        self._entries, self._matches, self._own, self._savers = entries, matches, own, savers
        self._square: dict[str, InFile] = {}  # linear weights that are taken for [out, in]

    def oriented(self, target: Target, copy: Copy, stored: StoredTensor) -> Recipe:
        recipe, shape = recipe_of(stored), target.spec.shape
        table = self._savers.get(saver_of(stored) or "")
        own = convention(self._own, copy.role)
        saved = own if table is None else convention(table, copy.role)
        order = permutation(saved, own)
        if order and len(shape) not in (len(order), len(order) + (own.extra_axis is not None)):
            raise Misfit(
                f"{target.info.name!r} has shape {shape}, but the frameworks' conventions for "
                f"{copy.role} transpose {len(order)} dimensions."
            )
        is_square = copy.role == "linear.weight" and is_hidden((1, 0), shape)
        if table is None:
            self._refuse_guess(copy, is_hidden(permutation(convention({}, copy.role), own), shape))
            self._refuse_guess(copy, is_square and self._stores_in_first)
        elif is_square and not saved.transposed and isinstance(recipe, InFile):
            self._square[copy.key] = recipe
        if copy.borrowed and order:
            # The layer that saved it is gone, and with it the knowledge of its kind.
            if is_hidden(order, shape):
                raise Misfit(
                    f"{copy.key!r} was tied to {target.info.name!r}, but whether it is stored "
                    "transposed is not known. Add it to the checkpoint under the second name."
                )
            if recipe.shape == shape:
                return recipe
        recipe = translated(recipe, saved, own, len(shape))
        return recipe if table is self._own else self._unflattened(target, copy, recipe)

    def _refuse_guess(self, copy: Copy, in_doubt: bool) -> None:
        if in_doubt:
            raise Misfit(
                f"{copy.key!r} is a square weight, which frameworks store transposed or not, and "
                "the checkpoint does not say which framework saved it. Pass saved_by=."
            )

    def _shape_of(self, key: str) -> tuple[int, ...] | None:
        entry = self._entries.get(key)
        return entry.shape if isinstance(entry, StoredTensor) else None

    @cached_property
    def _stores_in_first(self) -> bool:
        """Whether the checkpoint shows signs of Paddle, whose linear weights are ``[in, out]``."""
        copies = (copy for each in self._matches.copies.values() for copy in each)
        keys = [*self._matches.unexpected, *(c.key for c in copies if c.role == "linear.weight")]
        return any(key.endswith("._variance") or self._is_in_first(key) for key in keys)

    def _is_in_first(self, key: str) -> bool:
        """The bias beside a weight has the length of its outputs."""
        shape = (self._shape_of(key) or ()) if key.endswith(".weight") else ()
        bias = self._shape_of(key.removesuffix("weight") + "bias")
        return len(shape) == 2 and shape[1:] == bias != shape[:1]

    def _unflattened(self, target: Target, copy: Copy, recipe: Recipe) -> Recipe:
        """Paddle keeps a layer norm's tensors, and weight norm's magnitudes, in one dimension."""
        shapes = recipe.shape, target.spec.shape
        is_magnitude = copy.key.rpartition(".")[2] == "weight_g"
        if not (is_magnitude or (copy.role or "").startswith(("layer_norm.", "rms_norm."))):
            return recipe
        if len({*map(math.prod, shapes)}) > 1 or sum(len(shape) > 1 for shape in shapes) != 1:
            return recipe
        direction = self._shape_of(copy.key.removesuffix("g") + "v") or ()
        if is_magnitude and math.prod(recipe.shape) > 1 and is_hidden((1, 0), direction):
            raise Misfit(
                f"{copy.key!r} has the norms of a square matrix, and nothing says whether of its "
                "inputs or its outputs. PyTorch's dim=0 is Paddle's dim=1 there. If the two models "
                f"agree so, load a dictionary in which it is reshaped to {target.spec.shape}."
            )
        return recipe.reshape(target.spec.shape)

    def warn_of_conv1d(self) -> None:
        """Its weights that are not square are refused for their shapes, but the square ones fit."""
        untouched = {key: each for key, each in self._square.items() if each.order == (0, 1)}
        first = next(iter(untouched.values()), None)
        with suppress(CheckpointError):
            kind = config_in(first.file.parent if first else None).get("model_type")
            if kind in _WITH_CONV1D:
                warn(
                    f"The files are of a {kind} model, whose Conv1D layers store [in, out], but "
                    f"{listing(untouched, 3)} went into linear layers as PyTorch's [out, in]. "
                    "If they are a Conv1D's, load a dictionary with their .T."
                )
