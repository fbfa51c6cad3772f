"""Cells: what a storage would hold. Views share their storage's cell, so writes reach them all."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hyperinit.core.dtypes import Array
from hyperinit.core.recipes.kinds import draws_in, reinterpreted
from hyperinit.core.recipes.strided import Geometry, read_strided, write_strided
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, META, as_array, as_tensor
from hyperinit.plugins import Constant, Recipe, Replay, Unwritten, Values, as_dtype, compute_now

_ATTRIBUTE = "_hyperinit_cell"
_FRESH_PAGES = 64 << 20  # The allocator maps this much afresh, so it is zero and costs nothing.


@dataclass(eq=False)
class Session:
    """Stands for one recording, also after it has ended."""

    open: bool = False


@dataclass(eq=False)
class Cell:
    """The state of one storage. A real storage that has a recipe holds stale bytes."""

    recipe: Recipe | None  # None: the storage is real, and its bytes are right.
    home: torch.device = CPU  # where plain construction would have put it
    session: Session = field(default_factory=Session)  # the last to see it
    parameter: bool = False
    kept: bool = False  # a buffer that is to stay deferred
    derived: bool = False  # from a deferred parameter, or from a tensor without a recipe
    incidental: bool = False  # on the meta device by our choice, not by the code's
    lent: Array | None = None  # memory that NumPy code holds, and may write to at any time
    handles: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    entries: list[weakref.ref[Any]] = field(default_factory=list)  # of the modules that hold it

    @property
    def waits(self) -> bool:
        """Whether it must stay deferred after its block."""
        if self.recipe is None:
            return False
        if self.parameter or self.kept or self.derived:
            return True
        return any(draw.fixed_key is None for draw in draws_in(self.recipe))

    @property
    def looks_real(self) -> bool:
        """Code that sees a meta tensor skips work or drops its values, so only weights admit it."""
        return self.incidental and not (self.parameter or self.kept or self.derived)

    def tensors(self) -> list[torch.Tensor]:
        """The live tensors on this storage, apart from parameters."""
        alive = {id(tensor): tensor for ref in self.handles if (tensor := ref()) is not None}
        return [tensor for tensor in alive.values() if cell_of(tensor) is self]


def has_storage(tensor: torch.Tensor) -> bool:
    plain = tensor.layout is torch.strided and not internals.is_wrapper(tensor)
    return plain and not tensor.is_quantized and not tensor.is_nested


def cell_of(tensor: torch.Tensor) -> Cell | None:
    try:
        return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    except (NotImplementedError, RuntimeError):  # Sparse tensors, for one, have no storage.
        return None


def attach(tensor: torch.Tensor, cell: Cell | None) -> None:
    setattr(tensor.untyped_storage(), _ATTRIBUTE, cell)


def start(tensor: torch.Tensor, cell: Cell) -> None:
    """Attach the cell of a fresh tensor, whose recipe has the tensor's shape."""
    attach(tensor, cell)
    if cell.recipe is not None and not tensor.is_contiguous():
        recipe, cell.recipe = cell.recipe, Unwritten((capacity(tensor),), tensor.dtype)
        write(tensor, cell, recipe)


def take_seed() -> int:
    with internals.unrecorded():
        return int(torch.randint(2**62, (), device=CPU))


def capacity(tensor: torch.Tensor) -> int:
    """How many of the tensor's elements its storage holds."""
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def view_like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """The same view of another storage."""
    shape, strides, offset = geometry_of(tensor)
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, offset, shape, strides)
    return view.conj() if tensor.is_conj() else view


def snapshot(tensor: torch.Tensor) -> Recipe:
    """A real tensor's present values."""
    array = as_array(tensor)
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if distinct.size == 1:
        return Constant(array.shape, array.dtype, distinct.reshape(()))
    return Values(distinct.copy()).broadcast(array.shape)


def storage_values(tensor: torch.Tensor, *, copy: bool) -> Values:
    """All of a real tensor's storage. Without a copy, the storage must not keep the cell."""
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    return Values(as_array(flat.clone() if copy else flat))


def stand_in(tensor: torch.Tensor, cell: Cell, device: torch.device) -> torch.Tensor:
    """The same view of the same cell, on untouched memory of another device."""
    view = view_like(tensor, torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=device))
    attach(view, cell)
    return view


def read(tensor: torch.Tensor, cell: Cell, *, borrow: bool = False) -> Recipe:
    """The tensor's recipe. With ``borrow`` it follows later writes to memory that is lent."""
    recipe = cell.recipe
    same = recipe and recipe.shape == tensor.shape and recipe.dtype == as_dtype(tensor.dtype)
    if recipe and same and cell.lent is None and _shows_all(tensor):
        return recipe
    if not tensor.numel():
        return Constant(tensor.shape, tensor.dtype, 0)
    return _signed(tensor, read_strided(_contents(tensor, cell, borrow), geometry_of(tensor)))


def write(tensor: torch.Tensor, cell: Cell, values: Recipe) -> None:
    if not tensor.numel():
        return
    recipe = values
    if not _shows_all(tensor):
        recipe = write_strided(
            _contents(tensor, cell), geometry_of(tensor), _signed(tensor, values)
        )
    cell.recipe = recipe
    if cell.lent is not None and recipe.random:
        cell.lent = None
    elif cell.lent is not None:
        cell.lent[...] = compute_now(recipe, take_seed).reshape(-1).view(cell.lent.dtype)
        cell.recipe = Values(cell.lent)


def compute(tensor: torch.Tensor, cell: Cell) -> torch.Tensor:
    """A real copy of a deferred tensor."""
    values = as_tensor(compute_now(read(tensor, cell), take_seed))
    return with_strides(values, tensor).to(cell.home)


def lend(tensor: torch.Tensor, cell: Cell) -> torch.Tensor:
    """A real view of a deferred tensor, for code that works on memory and may write to it."""
    if cell.lent is None:
        cell.lent = compute_now(_contents(tensor, cell), take_seed).reshape(-1)
        cell.recipe = Values(cell.lent)
    return view_like(tensor, as_tensor(cell.lent).untyped_storage())


def with_strides(values: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """The values in the memory order of ``model``: channels last, say."""
    if model.is_contiguous() or model.shape != values.shape:
        return values
    return torch.empty_like(model, dtype=values.dtype, device=values.device).copy_(values)


def make_real(cell: Cell, *others: torch.Tensor) -> list[torch.Tensor]:
    """Turn every tensor on a deferred storage into a real one, and return them."""
    if not (tensors := {id(each): each for each in (*cell.tensors(), *others)}):
        return []
    first = next(iter(tensors.values()))
    if cell.lent is not None:
        storage = as_tensor(cell.lent).untyped_storage()
    else:
        recipe = _contents(first, cell)
        memory = torch.empty(recipe.shape, dtype=first.dtype, device=CPU)
        if not (isinstance(recipe, Unwritten) and memory.nbytes > _FRESH_PAGES):
            as_array(memory)[...] = compute_now(recipe, take_seed)
        storage = memory.to(cell.home).untyped_storage()
    for tensor in tensors.values():
        internals.become(tensor, view_like(tensor, storage))
    return list(tensors.values())


def make_meta(cell: Cell, *others: torch.Tensor) -> None:
    """Turn every real tensor on a storage that has a recipe into a meta tensor."""
    real = {id(each): each for each in (*cell.tensors(), *others) if not each.is_meta}
    storage = None
    for tensor in real.values():
        storage = stand_in(tensor, cell, META).untyped_storage() if storage is None else storage
        if cell_of(tensor) is cell:
            attach(tensor, None)
        internals.become(tensor, view_like(tensor, storage))


def _shows_all(tensor: torch.Tensor) -> bool:
    """Whether the tensor is its storage, element for element, as nearly all are."""
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return whole and not (tensor.is_conj() or tensor.is_neg())


def _contents(tensor: torch.Tensor, cell: Cell, borrow: bool = False) -> Recipe:
    """The whole storage in the tensor's dtype, also after ``view(dtype)`` and ``resize_``."""
    recipe = storage_values(tensor, copy=True) if cell.recipe is None else cell.recipe
    if cell.lent is not None and not borrow:
        recipe = Values(cell.lent.copy())
    recipe = reinterpreted(recipe, as_dtype(tensor.dtype))
    dtype, size = recipe.dtype, math.prod(recipe.shape)
    if (room := capacity(tensor)) > size:
        recipe = Unwritten((room,), dtype).overwrite((range(size),), recipe.reshape((size,)))
    return recipe


def _signed(tensor: torch.Tensor, recipe: Recipe) -> Recipe:
    """Apply the lazy conjugation or negation of a view."""
    if tensor.is_conj():
        recipe = Replay(recipe.shape, recipe.dtype, "conj", np.conj, [recipe])
    if tensor.is_neg():
        recipe = Replay(recipe.shape, recipe.dtype, "neg", np.negative, [recipe])
    return recipe
