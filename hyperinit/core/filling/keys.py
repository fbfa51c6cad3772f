"""Gives every draw its key: from the seed, its owner's name, and its number with that owner."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hyperinit.core.errors import warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.names import carried
from hyperinit.core.origins import Origin
from hyperinit.core.random.stream import Key, derive_key
from hyperinit.core.recipes.kinds import draws_in


def draw_keys(targets: Sequence[Target], seed: int) -> dict[int, Key]:
    """Keys by serial number, for the draws of all of a model's targets."""
    names_now: dict[Origin, list[str]] = {}
    for target in targets:
        for info, name in zip(target.infos, target.names, strict=True):
            if info.origin:
                names_now.setdefault(info.origin, []).append(name)

    _warn_of_lost_holders(names_now)

    def name_of(owner: Origin, sharer: Origin) -> str:
        if len(names_now.get(owner, ())) >= len(owner.names):
            return names_now[owner][0]
        witness = owner if owner in names_now else sharer
        return carried(owner.names[0], witness.names, names_now[witness])

    # A copy made outside a block has no origin, and its draws stay with those that have.
    knower = {serial: origin for origin in reversed(names_now) for serial in origin.owners}
    keys: dict[int, Key] = {}
    taken: set[tuple[str, int]] = set()
    for target in targets:
        for draw in draws_in(target.info.recipe) if target.info.recipe else ():
            if draw.serial in keys:
                continue
            name, number = target.name, 0
            if origin := target.info.origin or knower.get(draw.serial):
                # A draw that it does not know was made in a later block.
                owner, number = origin.owners.get(draw.serial, (origin, 0))
                name = name_of(owner, origin)
            while (name, number) in taken:
                number += 1
            taken.add((name, number))
            keys[draw.serial] = derive_key(seed, name, number)
    return keys


def _warn_of_lost_holders(names_now: Mapping[Origin, Sequence[str]]) -> None:
    for origin, names in names_now.items():
        late = origin.late_names
        if len(names) < len(late) and origin.owners and carried(late[0], late, names) != names[0]:
            warn(
                f"The layer of {names[0]!r} was shared or copied outside a block, and its first "
                f"holder, {late[0]!r}, is gone. If this is a stage, it gets other random values "
                "than the whole model. Share, copy or move layers inside a block."
            )
            return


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
