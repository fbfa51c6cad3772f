"""What is remembered of a deferred tensor, and which tensors stay deferred after their block."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

from hyperinit.core.origins import Origin
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import draws_in, unknown_in


@dataclass(eq=False)
class Stamp:
    """Stands for a thread's outermost meta block, also after it has ended."""

    open: bool = True


@dataclass(eq=False)
class Storage:
    """The memory that a tensor shares with its views, so that a write reaches them all.

    | The storage is                                  | After its block |
    |-------------------------------------------------|-----------------|
    | without a recipe                                | real already    |
    | a ``parameter``'s, ``kept`` or ``derived``      | deferred        |
    | random, from a checkpoint, or of unknown values | deferred        |
    | anything else                                   | made real       |
    """

    recipe: Recipe | None  # None: the memory is real, and holds the values.
    parameter: bool = False
    kept: bool = False  # It is a buffer's, and the block included buffers.
    derived: bool = False  # It was computed from a deferred parameter.
    made_in: Stamp | None = None  # None: the memory is older than any block.
    holder: weakref.ref[Any] | None = None  # a layer that has it as a buffer, until that is filled
    tensors: list[weakref.ref[Any]] = field(default_factory=list)  # that were seen on it

    @property
    def waits(self) -> bool:
        """Whether it must stay deferred after its block."""
        recipe = self.recipe
        if recipe is None:
            return False
        if self.parameter or self.kept or self.derived or recipe.external:
            return True
        unfixed = any(draw.fixed_key is None for draw in draws_in(recipe))
        return unfixed or unknown_in(recipe) is not None


@dataclass(eq=False, kw_only=True)
class Record(ABC):
    """One tensor of a deferred model. All names of a tied tensor share one record."""

    origin: Origin | None = None
    root: weakref.ref[Any] | None = None  # the model in which ``origin`` was traced

    @property
    @abstractmethod
    def recipe(self) -> Recipe | None:
        """``None`` while the tensor is real."""


class View(Protocol):
    """Where a tensor lies in its storage. Each framework describes that in its own way."""

    def read(self, base: Recipe, /) -> Recipe: ...

    def write(self, base: Recipe, patch: Recipe, /) -> Recipe:
        """The whole storage, after the view was overwritten with ``patch``."""


@dataclass(eq=False)
class ViewRecord(Record):
    """A record that holds its storage, for frameworks whose deferred tensors have none."""

    storage: Storage
    view: View | None = None

    @property
    def recipe(self) -> Recipe:
        base = self._base()
        return self.view.read(base) if self.view else base

    def write(self, patch: Recipe) -> None:
        self.storage.recipe = self.view.write(self._base(), patch) if self.view else patch

    def _base(self) -> Recipe:
        assert self.storage.recipe is not None, "Only a deferred tensor has such a record."
        return self.storage.recipe
