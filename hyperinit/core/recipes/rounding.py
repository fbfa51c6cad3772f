"""Warns where a model would notice that random values are rounded only once, at the end."""

from __future__ import annotations

from collections.abc import Sequence

from hyperinit.core.dtypes import DType
from hyperinit.core.errors import listing, warn
from hyperinit.core.recipes.base import Recipe, Reshape, View
from hyperinit.core.recipes.kinds import Cast, draws_in


def warn_of_unrounded_copies(tensors: Sequence[tuple[str, Recipe, DType]]) -> None:
    """Takes each tensor's name, its whole recipe, and the dtype that it is filled in."""
    copies = [(name, r) for name, r, dtype in tensors if _widens(r) and not _is_half(dtype)]
    if not copies:
        return
    halves = {_source(r) for _, r, dtype in tensors if _is_half(r.dtype) and _is_half(dtype)}
    if names := [name for name, recipe in copies if _source(recipe) in halves]:
        warn(
            f"{listing(names)} were cast up from random half-precision weights. They keep the "
            "digits that those lose, so the two differ by that rounding. Make such copies after "
            "materialize."
        )


def _is_half(dtype: DType) -> bool:
    return dtype.itemsize <= 2


def _widens(recipe: Recipe) -> bool:
    while isinstance(recipe, Cast | View | Reshape):
        if isinstance(recipe, Cast) and not recipe.rounds and _is_half(recipe.base.dtype):
            return True
        recipe = recipe.base
    return False


def _source(recipe: Recipe) -> tuple[object, ...]:
    return recipe.shape, *draws_in(recipe)
