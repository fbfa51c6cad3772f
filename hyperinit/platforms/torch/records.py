"""What is known of one tensor of a deferred model, beside the recipe that its storage holds."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import nn

from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.torch import internals, storages
from hyperinit.platforms.torch.allocated import Mark
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.storages import TorchStorage
from hyperinit.plugins import Recipe, Unknown
from hyperinit.recording.records import Record

NO_RECIPE = (
    "has no recipe: it was built on PyTorch's own meta device, or replaced after its block. Build "
    "it inside hyperinit.init_empty_weights(), or load it from a checkpoint."
)
WRITTEN_OUTSIDE = (
    "was written outside a block, where that cannot be recorded. Make the write inside "
    "`with hyperinit.init_empty_weights():`, or after materialize."
)
_WRITTEN_LOCALLY = (
    "was written through its local shard, which depends on the layout. Write to the DTensor "
    "itself, or after materialize."
)
_LINK = "_hyperinit_link"


@dataclass(eq=False)
class TorchRecord(Record):
    """The layers that hold the tensor keep this alive."""

    whole: torch.Tensor  # the plain tensor, which is kept when an engine replaces it
    version: int  # up to which its writes were recorded
    mark: Mark | None = None  # Set by `to_empty`, after which layers hold real memory instead.
    was_in: tuple[torch.UntypedStorage, Geometry] | None = None  # set when it is filled

    @property
    def recipe(self) -> Recipe | None:
        return recipe_of(self.whole) if self.whole.is_meta else None


def record_of(tensor: torch.Tensor, like: TorchRecord | None = None) -> TorchRecord:
    """The plain tensor's record. A new one takes its origin from ``like``."""
    if (storage := storages.storage_of(tensor)) is None and not tensor.is_meta:
        storages.attach(tensor, storage := TorchStorage(None, home=tensor.device))
    if storage:
        known: list[TorchRecord] = storage.live_records()
        for record in known:
            if record.whole is tensor:
                return record
        _notice_missed_writes(tensor, storage)
    record = TorchRecord(tensor, internals.version_of(tensor))
    if like:
        record.origin, record.root = like.origin, like.root
    if storage:
        storage.records.append(weakref.ref(record))
    return record


def new_record(recipe: Recipe, dtype: torch.dtype, like: TorchRecord | None) -> TorchRecord:
    """The record of a tensor that only stands for the whole of a DTensor."""
    whole = torch.empty(recipe.shape, dtype=dtype, device=META)
    give(whole, recipe).parameter = True
    return record_of(whole, like)


def give(tensor: torch.Tensor, recipe: Recipe) -> TorchStorage:
    """Give a recipe to a meta tensor that was made where nothing records."""
    storage = TorchStorage(recipe, parameter=isinstance(tensor, nn.Parameter), kept=True)
    storages.start(tensor, storage)
    return storage


def recipe_of(tensor: torch.Tensor) -> Recipe:
    storage = storages.storage_of(tensor)
    if storage is None or storage.recipe is None:
        return Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
    _notice_missed_writes(tensor, storage)
    return storages.read(tensor, storage, borrow=True)


def notice_missed_writes(tensor: torch.Tensor) -> None:
    """A write that no block saw takes the place of the recipe, until it is overwritten."""
    if storage := storages.storage_of(tensor):
        _notice_missed_writes(tensor, storage)


def _notice_missed_writes(tensor: torch.Tensor, storage: TorchStorage) -> None:
    if storage.recipe is None or storage.is_being_recorded:
        return
    held = storage.live_records()
    if not held and storage.version is not None and internals.version_of(tensor) > storage.version:
        spoil(tensor, WRITTEN_OUTSIDE)
    for record in held:
        if internals.version_of(record.whole) > record.version and record.whole.is_meta:
            record.version = internals.version_of(record.whole)
            spoil(record.whole, WRITTEN_OUTSIDE)


def spoil(tensor: torch.Tensor, reason: str) -> None:
    """Make ``materialize`` refuse a plain tensor. The reason follows its name in the error."""
    if storage := storages.storage_of(tensor):
        storage.lent, storage.derived = None, True
        storages.write(tensor, storage, Unknown(tensor.shape, tensor.dtype, reason))


@dataclass
class Link:
    """Ties the local storage of a DTensor to the whole tensor that it was made from."""

    whole: torch.Tensor | None = None  # Unknown until a layer is seen to hold the DTensor.
    local: Geometry | None = None  # Replicas of several views of one tensor share a storage.
    version: int = 0
    written_locally: bool = False


def link_of(tensor: torch.Tensor) -> Link | None:
    """Of a DTensor, or of any tensor on its local storage."""
    return getattr(internals.local_tensor(tensor).untyped_storage(), _LINK, None)


def watch(sharded: torch.Tensor, link: Link | None = None) -> None:
    if link or not link_of(sharded):
        setattr(internals.local_tensor(sharded).untyped_storage(), _LINK, link or Link())


def link(sharded: torch.Tensor, whole: torch.Tensor) -> None:
    """Link a deferred DTensor, and notice the writes to it that could not be recorded."""
    known, version = link_of(sharded) or Link(), internals.version_of(sharded)
    storage = storages.storage_of(whole)
    if known.written_locally:
        spoil(whole, _WRITTEN_LOCALLY)
    elif storage and not storage.is_being_recorded and version > known.version:
        spoil(whole, WRITTEN_OUTSIDE)
    watch(sharded, Link(whole, storages.geometry_of(internals.local_tensor(sharded)), version))


def whole_of(sharded: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a DTensor has been linked to."""
    found, local = link_of(sharded), internals.local_tensor(sharded)
    return found.whole if found and found.local == storages.geometry_of(local) else None


def notice_local_write(tensor: torch.Tensor) -> None:
    if found := getattr(tensor.untyped_storage(), _LINK, None):
        found.written_locally = True
