"""Operators without a portable recipe: the framework runs them later, or now if it must."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.errors import warn
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Context, Recipe
from hyperinit.core.recipes.kinds import Draw, Replay, Sampler, draws_in
from hyperinit.recording.generators import undisturbed

_SEED = Sampler("seed", lambda shape, seed: np.array(seed, np.int64))


def replayed(
    name: str,
    run: Callable[[int, Sequence[Array], int | None], Array],
    inputs: Sequence[Recipe],
    results: Sequence[tuple[Sequence[int], object]],
    *,
    draws: bool,
    one_thread: Callable[[], AbstractContextManager[object]],
) -> list[Recipe]:
    """A recipe for each result of a call, from its shape and dtype.

    ``run(which, arrays, seed)`` computes one result. The seed is for the framework's generator
    if the operator ``draws``, and counts as one draw. The shapes must not depend on the values:
    for such an operator, call `compute_now` on its inputs and run it at once.
    """
    # Sums and factorisations depend on the number of threads, and all ranks must get one weight.
    is_weight = draws or any(recipe.random or recipe.external for recipe in inputs)

    def compute(which: int, *arrays: Array) -> Array:
        with one_thread() if is_weight else nullcontext():
            if not draws:
                return run(which, arrays, None)
            *given, seed = arrays  # An operator may write to them, and it may be run twice.
            return undisturbed(name, lambda: run(which, [a.copy() for a in given], int(seed)))

    inputs = [*inputs, Draw((), "int64", _SEED)] if draws else inputs
    return [
        Replay(shape, dtype, name, partial(compute, which), inputs)
        for which, (shape, dtype) in enumerate(results)
    ]


def compute_now(recipe: Recipe, take_seed: Callable[[], int]) -> Array:
    """A recipe's values, for a constructor that reads them. Its draws keep these values."""
    if any(draw.fixed_key is None for draw in draws_in(recipe)):
        warn(
            "The model's code read a random value while it was being deferred. That value was "
            "fixed now from the framework's generator, so materialize's seed has no effect on it. "
            "Seed that generator alike on every rank."
        )
        fix_draws(recipe, take_seed)
    return recipe.compute(Context())


def fix_draws(recipe: Recipe, take_seed: Callable[[], int]) -> None:
    """Decide a recipe's random values now, by the framework's generator."""
    for draw in draws_in(recipe):
        draw.fixed_key = draw.fixed_key or derive_key(take_seed(), "", 0)


def warn_of_draw_now(operator: str, why: str = "cannot be deferred") -> None:
    """For a random operator that had to run in the block."""
    warn(
        f"{operator} {why}, so it drew from the framework's generator now, and materialize's seed "
        "has no effect on it. Seed that generator alike on every rank."
    )
