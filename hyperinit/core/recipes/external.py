"""The recipes whose values come from a checkpoint, and what the fill loop asks of them."""

from __future__ import annotations

from collections.abc import Sequence

from hyperinit.core.dtypes import DType
from hyperinit.core.recipes.base import Recipe, reaching

REMOTE_THREADS = 8  # for reads that wait more than they compute


class External(Recipe):
    """A tensor, or a part of one, that is read from outside the model."""

    def __init__(self, shape: Sequence[int], dtype: DType, *inputs: Recipe) -> None:
        super().__init__(shape, dtype, *inputs)
        self.external = True

    @property
    def source(self) -> str:
        """Where it lies, in words."""
        return "a tensor in memory"

    @property
    def remote(self) -> bool:
        """Whether reading it waits for a server."""
        return False

    def prepare(self) -> None:
        """Find what would keep it from being read, before any tensor of the model changes."""


def externals_in(recipe: Recipe) -> list[External]:
    """What filling the recipe would read."""
    steps = reaching(recipe) if recipe.external else []
    return [step for step in steps if isinstance(step, External) and 0 not in step.shape]
