"""The record that each deferred tensor carries, and the recipe of any tensor."""

from __future__ import annotations

import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from hyperinit.core.dtypes import Array
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.kinds import constant_in, draws_in
from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.mindspore.arrays import numpy_dtype, to_array
from hyperinit.platforms.mindspore.initializers import recipe_from
from hyperinit.platforms.mindspore.innermost import outside_blocks, recording
from hyperinit.platforms.mindspore.views import Step, geometry_of
from hyperinit.plugins import Recipe, Unknown, Values, cast, compute_now
from hyperinit.recording.records import Storage, ViewRecord

RECORD = "_hyperinit_record"
_PENDING = "_hyperinit_pending"  # the recipe of a tensor that MindSpore itself has deferred

_NO_RECIPE = (
    "was built on MindSpore's own meta device without an initialiser, so its values are lost. "
    "Build the model under hyperinit.init_empty_weights(), or load a checkpoint."
)


@dataclass
class _Loan:
    array: Array
    view: Step | None
    checksum: int


@dataclass(eq=False)
class LendingStorage(Storage):
    """A storage that lends out arrays: ``asnumpy`` shares memory, so writes to its result count."""

    loans: list[_Loan] = field(default_factory=list)
    identity: object = field(default_factory=object)  # It can outlive the recipe's memory.

    def lend(self, array: Array, view: Step | None) -> None:
        self.loans.append(_Loan(array, view, _checksum(array)))

    def read_loans(self) -> None:
        for loan in self.loans:
            if (checksum := _checksum(loan.array)) != loan.checksum:
                loan.checksum = checksum
                ViewRecord(self, loan.view).write(Values(loan.array.copy()))

    def end_loans(self) -> None:
        """Take in what was written to the arrays, and make later writes to them fail."""
        self.read_loans()
        while self.loans:
            self.loans.pop().array.flags.writeable = False


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


@dataclass(eq=False)
class Record(ViewRecord):
    storage: LendingStorage
    view: Step | None = None
    twin: str | None = None  # the parameter of its cell that it follows: see aliases.py

    @classmethod
    def of(cls, recipe: Recipe) -> Record:
        return cls(LendingStorage(recipe))

    @property
    def recipe(self) -> Recipe:
        self.storage.read_loans()
        return super().recipe

    @property
    def geometry(self) -> Geometry:
        geometry = geometry_of(self._base().shape, self.view)
        assert geometry, "viewed() copies what no strides can show."
        return geometry

    @property
    def from_parameter(self) -> bool:
        return self.storage.parameter or self.storage.derived

    def write(self, patch: Recipe) -> None:
        self.storage.end_loans()
        super().write(patch)

    def alias(self) -> Record:
        return Record(self.storage, self.view)

    def viewed(self, step: Step) -> Record:
        """As MindSpore does, this copies if the result has no place in the same memory."""
        view = self.view.then(step) if self.view else step
        if self.view and geometry_of(self._base().shape, view) is None:
            return self.copied(step.read(self.recipe))
        return Record(self.storage, view)

    def copied(self, recipe: Recipe | None = None) -> Record:
        """A record for new memory that holds this tensor's values, or ones made from them."""
        kept, derived = self.storage.kept, self.from_parameter
        return Record(LendingStorage(recipe or self.recipe, kept=kept, derived=derived))


def record_of(tensor: Any) -> Record | None:
    return getattr(tensor, RECORD, None) if isinstance(tensor, Tensor) else None


def pending_recipe(tensor: Any, shape: Shape | None = None) -> Recipe | None:
    """The recipe of a tensor that we, or MindSpore itself, have deferred.

    ``shape`` is for MindSpore's initialiser, if that is not the tensor's own.
    """
    if record := record_of(tensor):
        return record.recipe
    shape = shape or tensor.shape
    if not tensor.has_init:
        return Unknown(shape, tensor.dtype, _NO_RECIPE) if tensor.is_meta else None
    # set_data leaves a parameter's first initialiser in place, and puts the new one here.
    source = tensor.init_mode if isinstance(tensor, Parameter) else None
    if source is not None and source is not tensor:
        return cast(recipe_of(source), tensor.dtype)
    # MindSpore would fill it once, so all that are made from it get the same draw.
    if _PENDING not in vars(tensor) or vars(tensor)[_PENDING].shape != shape:
        vars(tensor)[_PENDING] = recipe_from(tensor.init, shape, numpy_dtype(tensor.dtype))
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
    recipe, current = recipe_of(tensor), recording()
    if current and isinstance(recipe, Values):
        current.other_generators.warn_if_used()
    return recipe


def same_draws(first: Recipe, second: Recipe) -> bool:
    return [d.serial for d in draws_in(first)] == [d.serial for d in draws_in(second)]


def waits(recipe: Recipe) -> bool:
    """Whether its values come from the seed or from a checkpoint."""
    return recipe.random or recipe.external


def take_seed() -> int:
    """From NumPy's global generator, which ``set_seed`` seeds and the initialisers draw from."""
    current = recording()
    with current.other_generators.ignoring() if current else nullcontext():
        return int(np.random.randint(1 << 63, dtype=np.int64))


def values_now(recipe: Recipe) -> Array:
    return compute_now(recipe, take_seed)
