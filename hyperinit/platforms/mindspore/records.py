"""Keeps the recipes: each deferred tensor has a record, which looks into a storage."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, Tensor

from hyperinit.core.dtypes import Array
from hyperinit.core.recipes.kinds import constant_in
from hyperinit.platforms.mindspore.arrays import numpy_dtype, to_array
from hyperinit.platforms.mindspore.current import outside_blocks, recording
from hyperinit.platforms.mindspore.initializers import recipe_from
from hyperinit.plugins import Origin, Recipe, Unknown, Values, cast, compute_now

RECORD = "_hyperinit_record"
_PENDING = "_hyperinit_pending"

WRITTEN_OUTSIDE = (
    "was written outside any block, where writes cannot be recorded. Repeat the write inside "
    "`with hyperinit.init_empty_weights():`, or make it after materialize."
)
_NO_RECIPE = (
    "was built on MindSpore's own meta device without an initialiser, so its values are lost. "
    "Build the model under hyperinit.init_empty_weights(), or load a checkpoint."
)


class Step(NamedTuple):
    """How a view reads its base, and what becomes of the base when the view is written."""

    read: Callable[[Recipe], Recipe]
    write: Callable[[Recipe, Recipe], Recipe]


class _Loan(NamedTuple):
    """An array from ``asnumpy``. MindSpore's shares the tensor's memory, so writes to it count."""

    array: Array
    checksum: int
    steps: tuple[Step, ...]


class Storage:
    """Memory that was never allocated. Views share it."""

    def __init__(self, recipe: Recipe, uncast: Recipe | None = None) -> None:
        self._recipe = recipe
        self.uncast = uncast or recipe  # Equal for storages that differ by casts alone.
        self.holder: weakref.ref[Any] | None = None  # a parameter or buffer
        self._loans: list[_Loan] = []

    @property
    def recipe(self) -> Recipe:
        for number, loan in enumerate(self._loans):
            if (checksum := _checksum(loan.array)) != loan.checksum:
                self._loans[number] = loan._replace(checksum=checksum)
                values = Values(loan.array.copy())
                self._recipe = self.uncast = _written(self._recipe, loan.steps, values)
        return self._recipe

    def write(self, steps: tuple[Step, ...], recipe: Recipe) -> None:
        self.end_loans()
        self._recipe = self.uncast = _written(self._recipe, steps, recipe)

    def lend(self, array: Array, steps: tuple[Step, ...]) -> None:
        self._loans.append(_Loan(array, _checksum(array), steps))

    def end_loans(self) -> None:
        """Take in what was written to lent arrays, and make later writes to them fail."""
        self._recipe = self.recipe
        while self._loans:
            self._loans.pop().array.flags.writeable = False


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _written(base: Recipe, steps: tuple[Step, ...], recipe: Recipe) -> Recipe:
    if not steps:
        return recipe
    return steps[0].write(base, _written(steps[0].read(base), steps[1:], recipe))


@dataclass(eq=False)
class Record:
    """What is known of one deferred tensor.

    Attributes:
        root: The model in which ``origin`` was traced.
        twin: For a cell's plain attribute, the name of the cell's parameter whose memory it shares.
    """

    storage: Storage
    steps: tuple[Step, ...] = ()
    origin: Origin | None = None
    root: weakref.ref[Any] | None = None
    twin: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Record:
        return cls(Storage(recipe))

    @property
    def recipe(self) -> Recipe:
        recipe = self.storage.recipe
        for step in self.steps:
            recipe = step.read(recipe)
        return recipe

    def view(self, *steps: Step) -> Record:
        return Record(self.storage, self.steps + steps)

    def converted(self, dtype: object) -> Record:
        uncast = None if self.steps else self.storage.uncast
        return Record(Storage(cast(self.recipe, dtype), uncast))


def record_of(tensor: Any) -> Record | None:
    return getattr(tensor, RECORD, None) if isinstance(tensor, Tensor) else None


def pending_recipe(tensor: Any) -> Recipe | None:
    """The recipe of a tensor that we, or MindSpore itself, have deferred."""
    if record := record_of(tensor):
        return record.recipe
    if not tensor.has_init:
        return Unknown(tensor.shape, tensor.dtype, _NO_RECIPE) if tensor.is_meta else None
    # set_data leaves a parameter's first initialiser in place, and puts the new one here.
    source = tensor.init_mode if isinstance(tensor, Parameter) else None
    if source is not None and source is not tensor:
        return cast(recipe_of(source), tensor.dtype)
    # MindSpore would fill it once, so all that are made from it get the same draw.
    if _PENDING not in vars(tensor):
        vars(tensor)[_PENDING] = recipe_from(tensor.init, tensor.shape, numpy_dtype(tensor.dtype))
    return cast(vars(tensor)[_PENDING], tensor.dtype)


def was_consumed(tensor: Any) -> bool:
    """Whether this is a result of ``initializer`` that plain construction would have filled."""
    return tensor.has_init and _PENDING in vars(tensor)


def forget(tensor: Any) -> None:
    vars(tensor).pop(RECORD, None)
    vars(tensor).pop(_PENDING, None)


def recipe_of(tensor: Any) -> Recipe:
    """What any tensor holds at this moment."""
    if recipe := pending_recipe(tensor):
        return recipe
    with outside_blocks():
        array = to_array(tensor)
    return constant_in(array) or Values(array.copy())


def weight_recipe_of(tensor: Any) -> Recipe:
    """`recipe_of` for values that become a weight, which should not come from NumPy's generator."""
    recipe, block = recipe_of(tensor), recording()
    if block and isinstance(recipe, Values):
        block.notes.other_generators.warn_if_used()
    return recipe


def waits(recipe: Recipe) -> bool:
    """Whether its values come from the seed or from a checkpoint."""
    return recipe.random or recipe.external


def take_seed() -> int:
    """From NumPy's global generator, which ``set_seed`` seeds and the initialisers draw from."""
    return int(np.random.randint(1 << 63, dtype=np.int64))


def values_now(recipe: Recipe) -> Array:
    return compute_now(recipe, take_seed)
