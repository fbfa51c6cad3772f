"""What a model looked like when its block ended, which decides who owns each draw."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hyperinit.core.names import is_renumbered
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import draws_in

Module = TypeVar("Module")


@dataclass(eq=False)
class Origin:
    """One tensor as it was built. An adapter only keeps this, and hands it back."""

    names: list[str]
    generation: int = 0  # higher for a tensor that joined its model in a later block
    # By a draw's serial number: the tensor that owns it, and its number among that one's draws.
    owners: dict[int, tuple[Origin, int]] = field(default_factory=dict)
    # Its names once a layer was shared or copied outside a block, if that gave it more.
    late_names: list[str] = field(default_factory=list)
    # One for all of a model's origins: who has been filled with which key.
    keys_used: dict[Key, Origin] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self


def trace_origins(
    tensors: Iterable[tuple[str, object, Recipe]],
    earlier: Mapping[str, Origin | None] | None = None,
) -> dict[str, Origin]:
    """Each name's origin, from one model's ``(name, tensor, recipe)`` in the model's order.

    ``earlier`` gives the origins that an earlier block traced for the same names.
    """
    return assign_origins(tensors, earlier or {}, ())


def assign_origins(
    tensors: Iterable[tuple[str, object, Recipe]],
    earlier: Mapping[str, Origin | None],
    settled: Collection[str],
) -> dict[str, Origin]:
    """`trace_origins`. A draw belongs to the first tensor that it reaches.

    The ``settled`` names were traced in this very model before. Tensors that joined it later take
    no draw from them: adding a copy of a weight must not change the weight.
    """
    by_name: dict[str, Origin] = {}
    by_tensor: dict[int, tuple[object, Origin, list[int]]] = {}
    kept = {name: old for name in settled if (old := earlier[name])}
    generation = max((old.generation + 1 for old in kept.values()), default=0)
    keys_used: dict[Key, Origin] = {}
    for name, tensor, recipe in tensors:
        if id(tensor) not in by_tensor:
            serials = [draw.serial for draw in draws_in(recipe)]
            by_tensor[id(tensor)] = (tensor, Origin([], generation, keys_used=keys_used), serials)
        origin = by_name[name] = by_tensor[id(tensor)][1]
        origin.names.append(name)
        if name in kept:
            origin.generation = kept[name].generation
    old_draws = {serial for old in kept.values() for serial in old.owners}
    owner_of: dict[int, Origin] = {}
    for _, origin, serials in sorted(by_tensor.values(), key=lambda each: each[1].generation):
        owner_of.update({s: origin for s in serials if s in old_draws and s not in owner_of})
    owners: dict[int, tuple[Origin, int]] = {}
    for _, origin, serials in by_tensor.values():
        own = [serial for serial in serials if owner_of.setdefault(serial, origin) is origin]
        owners.update({serial: (origin, number) for number, serial in enumerate(own)})
    for _, origin, serials in by_tensor.values():
        origin.owners = {serial: owners[serial] for serial in serials}
    present = set(earlier.values())
    for name, old in earlier.items():
        if old and _remembers_more(old, by_name[name], present):
            by_name[name] = old
    return by_name


def _remembers_more(old: Origin, new: Origin, present: set[Origin | None]) -> bool:
    """Whether ties or owners have been deleted between two looks at a tensor."""
    deleted = (serial for serial, (owner, _) in old.owners.items() if owner not in present)
    return len(new.names) < len(old.names) or any(serial in new.owners for serial in deleted)


def renumbered(tensors: Iterable[tuple[str, Origin | None]]) -> set[Origin]:
    """The origins whose present names have all lost the layer numbers that they were built with.

    An adapter must not trace their model again, which would silence the warning about them.
    """
    moved: dict[Origin, bool] = {}
    for name, origin in tensors:
        if origin:
            moved[origin] = moved.get(origin, True) and is_renumbered(origin.names, name)
    return {origin for origin, lost in moved.items() if lost}


def outermost(
    modules: Iterable[Module], children: Callable[[Module], Iterable[Module]]
) -> list[Module]:
    """The modules that are inside none of the others, from the smallest model to the largest.

    Tracing them in this order lets a layer that two models share count as part of the larger.
    """
    candidates = {id(module): module for module in modules}
    inner: dict[int, Module] = {}

    def descend(module: Module, found: dict[int, Module]) -> int:
        stack = [module]
        while stack:
            fresh = {id(child): child for child in children(stack.pop()) if id(child) not in found}
            found.update(fresh)
            stack += fresh.values()
        return len(found)

    for key, module in candidates.items():
        if key not in inner:
            descend(module, inner)
    roots = [module for key, module in candidates.items() if key not in inner]
    return sorted(roots, key=lambda root: descend(root, {})) if len(roots) > 1 else roots
