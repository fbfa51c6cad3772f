"""The recipes whose values come from a checkpoint, and what the fill loop asks of them."""

from __future__ import annotations

from typing import Protocol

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
