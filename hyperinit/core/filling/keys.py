"""Gives every draw its key: from the seed, its owner's name, and its number with that owner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from hyperinit.core.dtypes import Array
from hyperinit.core.errors import warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.names import carried
from hyperinit.core.origins import Origin
from hyperinit.core.random.stream import Key, derive_key
from hyperinit.core.recipes.base import Context, Recipe
from hyperinit.core.recipes.kinds import draws_in


def draw_keys(targets: Sequence[Target], seed: int) -> dict[int, Key]:
    """Keys by serial number, for the draws of all of a model's targets."""
    names_now: dict[Origin, list[str]] = {}
    for target in targets:
        for info, name in zip(target.infos, target.names, strict=True):
            if info.origin:
                names_now.setdefault(info.origin, []).append(name)

    def name_of(owner: Origin, sharer: Origin) -> str:
        if len(names_now.get(owner, ())) >= len(owner.names):
            return names_now[owner][0]
        witness = owner if owner in names_now else sharer
        return carried(owner.names[0], witness.names, names_now[witness])

    keys: dict[int, Key] = {}
    taken: set[tuple[str, int]] = set()
    for target in targets:
        origin = target.info.origin
        for draw in draws_in(target.info.recipe) if target.info.recipe else ():
            if draw.serial in keys:
                continue
            name, number = target.name, 0
            if origin:  # A draw that it does not know was made in a later block.
                owner, number = origin.owners.get(draw.serial, (origin, 0))
                name = name_of(owner, origin)
            while (name, number) in taken:
                number += 1
            taken.add((name, number))
            keys[draw.serial] = derive_key(seed, name, number)
    return keys


def warn_of_repeated_keys(targets: Iterable[Target], keys: Mapping[int, Key]) -> None:
    """Alike parts of one model have alike names if each is filled on its own."""
    repeats = [
        (owner, first)
        for target in targets
        if (origin := target.info.origin)
        for serial, (owner, _) in origin.owners.items()
        if serial in keys
        and (first := owner.keys_used.setdefault(keys[serial], owner)) is not owner
    ]
    for owner, first in repeats[:1]:
        warn(
            f"The tensor built as {owner.names[0]!r} gets the same random numbers as "
            f"{first.names[0]!r}, since each was filled in a part of the model where they have one "
            "name. Fill the model in one call, or pass rename={'': 'the.part'} to give the name "
            "of the part, or rename={} if equal values are meant."
        )


def compute_now(recipe: Recipe, take_seed: Callable[[], int]) -> Array:
    """A recipe's values, for a constructor that reads them. Its draws keep these values."""
    if unfixed := [draw for draw in draws_in(recipe) if draw.fixed_key is None]:
        warn(
            "The model's code read a random value while it was being deferred. That value was "
            "fixed now from the framework's generator, so materialize's seed has no effect on it. "
            "Seed that generator alike on every rank."
        )
        for draw in unfixed:
            draw.fixed_key = derive_key(take_seed(), "", 0)
    return recipe.compute(Context())
