"""Recipes on PyTorch's storages. Views share their storage, so a write reaches them all."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hyperinit.core.dtypes import Array
from hyperinit.core.recipes.kinds import reinterpreted
from hyperinit.core.recipes.strided import Geometry, read_strided, write_strided
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, META, as_array, as_tensor, numpy_dtype
from hyperinit.plugins import Constant, Recipe, Replay, Unknown, Unwritten, Values, compute_now
from hyperinit.recording.records import Stamp, Storage

_ATTRIBUTE = "_hyperinit_storage"
_FRESH_PAGES = 64 << 20  # The allocator maps this much afresh, so it is zero and costs nothing.


@dataclass(eq=False)
class TorchStorage(Storage):
    """It hangs on an ``UntypedStorage``. If that is real and has a recipe, its bytes are stale."""

    home: torch.device = CPU  # where plain construction would have put it
    incidental: bool = False  # It is on the meta device by our choice, not by the code's.
    lent: Array | None = None  # memory that NumPy code holds, and may write to at any time
    seen_in: Stamp | None = None  # the last block to use it
    only_meta: bool = False  # No real tensor has ever been on it.
    version: int | None = None  # While no layer holds it: up to where its writes were recorded.
    # Of the tensors that layers hold. ``tensors`` omits parameters, since PyTorch refuses to
    # swap one that has a weak reference.
    records: list[weakref.ref[Any]] = field(default_factory=list)

    @property
    def looks_real(self) -> bool:
        """Code that sees a meta tensor skips work or drops its values, so only weights admit it."""
        return self.incidental and not (self.parameter or self.kept or self.derived)

    @property
    def is_being_recorded(self) -> bool:
        return self.seen_in is not None and self.seen_in.open

    def live_records(self) -> list[Any]:
        return [record for ref in self.records if (record := ref()) is not None]

    def live_tensors(self, *others: torch.Tensor) -> list[torch.Tensor]:
        """All known tensors on it, with ``others``."""
        found = {}
        for ref in self.tensors:
            if (tensor := ref()) is not None and storage_of(tensor) is self:
                found[id(tensor)] = tensor
        for ref in self.records:
            if (record := ref()) is not None and storage_of(record.whole) is self:
                found[id(record.whole)] = record.whole
        for tensor in others:
            found[id(tensor)] = tensor
        return list(found.values())


def has_storage(tensor: torch.Tensor) -> bool:
    plain = tensor.layout is torch.strided and not internals.is_wrapper(tensor)
    return plain and not tensor.is_quantized and not tensor.is_nested


def is_numpys(tensor: torch.Tensor) -> bool:
    """Whether NumPy shares a real tensor's memory, which PyTorch then cannot resize."""
    return bool(tensor.is_cpu and not tensor.untyped_storage().resizable())


def storage_of(tensor: torch.Tensor) -> TorchStorage | None:
    try:
        return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    except (NotImplementedError, RuntimeError):  # Sparse tensors, for one, have no storage.
        return None


def attach(tensor: torch.Tensor, storage: TorchStorage | None) -> None:
    setattr(tensor.untyped_storage(), _ATTRIBUTE, storage)
    if storage and storage.only_meta:
        storage.only_meta = tensor.is_meta


def forget(memory: torch.UntypedStorage, reason: str) -> None:
    """Make ``materialize`` refuse every tensor on a storage."""
    if (storage := getattr(memory, _ATTRIBUTE, None)) and (recipe := storage.recipe):
        storage.recipe = Unknown(recipe.shape, recipe.dtype, reason)
        storage.lent, storage.derived = None, True


def start(tensor: torch.Tensor, storage: TorchStorage) -> None:
    """Give a fresh tensor a storage whose recipe has the tensor's shape."""
    storage.only_meta = True
    attach(tensor, storage)
    if storage.recipe is not None and not tensor.is_contiguous():
        recipe, storage.recipe = storage.recipe, Unwritten((capacity(tensor),), tensor.dtype)
        write(tensor, storage, recipe)


def take_seed() -> int:
    with internals.unrecorded():
        return int(torch.randint(2**62, (), device=CPU))


def capacity(tensor: torch.Tensor) -> int:
    """How many of the tensor's elements its storage holds."""
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def view_like(tensor: torch.Tensor, memory: torch.UntypedStorage) -> torch.Tensor:
    """The same view of another storage."""
    shape, strides, offset = geometry_of(tensor)
    view = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    view.set_(memory, offset, shape, strides)
    return view.conj() if tensor.is_conj() else view


def snapshot(tensor: torch.Tensor) -> Recipe:
    """A real tensor's present values."""
    array = as_array(tensor)
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    if distinct.size == 1:
        return Constant(array.shape, array.dtype, distinct.reshape(()))
    return Values(distinct.copy()).broadcast(array.shape)


def storage_values(tensor: torch.Tensor, *, copy: bool) -> Values:
    """All of a real tensor's storage. Without a copy, nothing may write to it afterwards."""
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    return Values(as_array(flat.clone() if copy else flat))


def stand_in(tensor: torch.Tensor, storage: TorchStorage, device: torch.device) -> torch.Tensor:
    """The same view of the same recipe, on untouched memory of another device."""
    memory = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device=device)
    view = view_like(tensor, memory.untyped_storage())
    attach(view, storage)
    return view


def read(tensor: torch.Tensor, storage: TorchStorage, *, borrow: bool = False) -> Recipe:
    """The tensor's recipe. With ``borrow`` it follows later writes to memory that is lent."""
    recipe = storage.recipe
    same = recipe and recipe.shape == tensor.shape and recipe.dtype == numpy_dtype(tensor.dtype)
    if recipe and same and storage.lent is None and _shows_all(tensor):
        return recipe
    if not tensor.numel():
        return Constant(tensor.shape, tensor.dtype, 0)
    return _signed(tensor, read_strided(_contents(tensor, storage, borrow), geometry_of(tensor)))


def write(tensor: torch.Tensor, storage: TorchStorage, values: Recipe) -> None:
    if not tensor.numel():
        return
    recipe = values
    if not _shows_all(tensor):
        recipe = write_strided(
            _contents(tensor, storage), geometry_of(tensor), _signed(tensor, values)
        )
    storage.recipe = recipe
    if storage.lent is not None and recipe.random:
        storage.lent = None
    elif storage.lent is not None:
        storage.lent[...] = compute_now(recipe, take_seed).reshape(-1).view(storage.lent.dtype)
        storage.recipe = Values(storage.lent)


def compute(tensor: torch.Tensor, storage: TorchStorage) -> torch.Tensor:
    """A real copy of a deferred tensor."""
    values = as_tensor(compute_now(read(tensor, storage), take_seed))
    return with_strides(values, tensor).to(storage.home)


def lend(tensor: torch.Tensor, storage: TorchStorage) -> torch.Tensor:
    """A real view of a deferred tensor, for code that works on memory and may write to it."""
    if storage.lent is None:
        storage.lent = compute_now(_contents(tensor, storage), take_seed).reshape(-1)
        storage.recipe = Values(storage.lent)
    return view_like(tensor, as_tensor(storage.lent).untyped_storage())


def with_strides(values: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """The values in the memory order of ``model``: channels last, say."""
    if model.is_contiguous() or model.shape != values.shape:
        return values
    return torch.empty_like(model, dtype=values.dtype, device=values.device).copy_(values)


def make_real(storage: TorchStorage, *others: torch.Tensor) -> None:
    """Turn every tensor on a deferred storage into a real one."""
    if not (tensors := storage.live_tensors(*others)):
        return
    if storage.lent is not None:
        memory = as_tensor(storage.lent).untyped_storage()
    else:
        recipe = _contents(tensors[0], storage)
        values = torch.empty(recipe.shape, dtype=tensors[0].dtype, device=CPU)
        if not (isinstance(recipe, Unwritten) and values.nbytes > _FRESH_PAGES):
            as_array(values)[...] = compute_now(recipe, take_seed)
        memory = values.to(storage.home).untyped_storage()
    for tensor in tensors:
        internals.become(tensor, view_like(tensor, memory))
    # A view that we never saw is still a meta tensor, so the old storage keeps its recipe.
    real = TorchStorage(None, home=storage.home, made_in=storage.made_in, holder=storage.holder)
    real.tensors, real.records = list(map(weakref.ref, tensors)), storage.records
    attach(tensors[0], real)


def make_meta(storage: TorchStorage, *others: torch.Tensor) -> None:
    """Turn every tensor on a storage that has a recipe into a meta tensor."""
    memory = None
    for tensor in () if storage.only_meta else storage.live_tensors(*others):
        if not tensor.is_meta:
            memory = stand_in(tensor, storage, META).untyped_storage() if memory is None else memory
            if storage_of(tensor) is storage:
                attach(tensor, None)
            internals.become(tensor, view_like(tensor, memory))


def defer(tensor: torch.Tensor, *, alone: bool = False) -> TorchStorage:
    """Take the memory of a tensor and its known views away. Its values become the recipe.

    With ``alone``, the others that use the memory keep it.
    """
    storage = (None if alone else storage_of(tensor)) or TorchStorage(None, home=tensor.device)
    if storage.recipe is None:
        storage.recipe = values = storage_values(tensor, copy=False)
        storage.lent = values.array if alone or is_numpys(tensor) else None
    make_meta(storage, tensor)
    return storage


def _shows_all(tensor: torch.Tensor) -> bool:
    """Whether the tensor is its storage, element for element, as nearly all are."""
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return whole and not (tensor.is_conj() or tensor.is_neg())


def _contents(tensor: torch.Tensor, storage: TorchStorage, borrow: bool = False) -> Recipe:
    """The whole storage in the tensor's dtype, also after ``view(dtype)`` and ``resize_``."""
    recipe = storage_values(tensor, copy=True) if storage.recipe is None else storage.recipe
    if storage.lent is not None and not borrow:
        recipe = Values(storage.lent.copy())
    recipe = reinterpreted(recipe, numpy_dtype(tensor.dtype))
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
