"""The recipes whose values come from a checkpoint, and what the fill loop asks of them."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Protocol

from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box
from hyperinit.core.recipes.base import Recipe, reaching


class Store(Protocol):
    """A file, which many recipes may have in common."""

    def _require_unchanged(self) -> None: ...


class External(Recipe):
    """A tensor, or a part of one, that is read from outside the model."""

    external = True
    has_header = False  # of its own, which `prepare` reads

    @property
    def source(self) -> str:
        """Where it lies, in words."""
        return "a tensor in memory"

    @property
    def store(self) -> Store | None:
        return None

    @property
    def remote(self) -> bool:
        """Whether reading it waits for a server."""
        return False

    def expect(self, box: Box) -> None:
        """Told of each box that will be read, before any `prepare`."""

    def prepare(self) -> None:
        """Find what would keep it from being read, before any tensor of the model changes."""


def externals_in(recipe: Recipe) -> list[External]:
    """What filling the recipe would read."""
    steps = reaching(recipe) if recipe.external else []
    return [step for step in steps if isinstance(step, External) and 0 not in step.shape]


def prepare_all(
    recipes: Iterable[Recipe], *, announce: bool = True, pool: Executor | None = None
) -> list[External]:
    """Make ready, and return, all that filling the recipes will read.

    Without ``announce``, other ranks may do the reading, so no store is told to expect it.
    With a ``pool``, a server is asked for several headers at once.
    """
    found: dict[External, None] = {}
    for root in recipes:
        seen, stack = set(), [(root, boxes.whole(root.shape))]
        while stack:
            recipe, box = need = stack.pop()
            if recipe.external and need not in seen and boxes.volume(box):
                seen.add(need)
                stack += recipe.needs(box)
                if isinstance(recipe, External):
                    found[recipe] = None
                    if announce:
                        recipe.expect(box)
    for store in dict.fromkeys(filter(None, (external.store for external in found))):
        store._require_unchanged()
    asked = []
    for external in found:
        if pool and external.has_header and external.remote:
            asked.append(pool.submit(external.prepare))
        else:
            external.prepare()
    for answer in asked:
        answer.result()
    return list(found)
