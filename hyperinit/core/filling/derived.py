"""Warns of a tensor that is initialised from values which a checkpoint has since replaced."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress

from hyperinit.core.errors import listing, warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Recipe, View, reaching, viewed_box

# By a model's id, for the tensors that a load skipped: their recipes, and what they came from.
_skipped: dict[int, dict[str, tuple[Recipe | None, str]]] = {}


def sources(missing: Iterable[Target], loaded: Iterable[Target]) -> dict[Target, str]:
    """For each missing tensor whose recipe shares values with a loaded one's: that one's name."""
    wanted = {t: recipe for t in missing if (recipe := t.info.recipe) and not t.has_values}
    users: dict[Recipe, list[tuple[str, Recipe]]] = {}
    for target in loaded if wanted else ():
        if recipe := target.info.recipe:
            for leaf in _leaves(recipe):
                users.setdefault(leaf, []).append((target.info.name, recipe))
    found = {}
    for target, recipe in wanted.items():
        sharers = (each for leaf in _leaves(recipe) for each in users.get(leaf, ()))
        if name := next((name for name, other in sharers if not _apart(recipe, other)), None):
            found[target] = name
    return found


def _leaves(recipe: Recipe) -> list[Recipe]:
    return [step for step in reaching(recipe) if not step.inputs]


def _apart(first: Recipe, second: Recipe) -> bool:
    """Whether they are different parts of one tensor, as ``chunk`` gives them."""
    if not (isinstance(first, View) and isinstance(second, View) and first.base is second.base):
        return False
    shown = (viewed_box(view.axes, boxes.whole(view.shape)) for view in (first, second))
    return boxes.intersect(*shown) is None


def remember(model: object, skipped: Mapping[Target, str]) -> None:
    """A skipped tensor may still be loaded, so its warning waits until it is initialised."""
    if skipped and id(model) not in _skipped:
        with suppress(TypeError):  # A plugin's model may allow no weak reference.
            weakref.finalize(model, _skipped.pop, id(model), None)
        _skipped[id(model)] = {}
    for target, source in skipped.items():
        _skipped[id(model)][target.info.name] = target.info.recipe, source


def warn_of_stale(model: object, initial: Iterable[Target], found: Mapping[Target, str]) -> None:
    """``found`` are the `sources` in this call. Those of earlier loads count too."""
    earlier, stale = _skipped.get(id(model), {}), {}
    for target in initial:
        recipe, source = earlier.pop(target.info.name, (None, ""))
        if target in found:
            stale[target.info.name] = found[target]
        elif recipe is not None and recipe is target.info.recipe:
            stale[target.info.name] = source
    if stale:
        (name, source), *others = stale.items()
        alike = f" The same holds for {listing(dict(others), 3)}." if others else ""
        warn(
            f"{name!r} was computed or copied from {source!r} before that was loaded, so it starts "
            f"from the discarded initial values.{alike} To start from the checkpoint's, load first:"
            "\n    with hyperinit.init_empty_weights():"
            "\n        model = ...  # the base model"
            "\n        hyperinit.load(model, checkpoint, defer=True)"
            "\n        ...  # adapters and copies"
            "\n    hyperinit.materialize(model, seed=0)"
        )
