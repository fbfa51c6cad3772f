"""What is known of one tensor of a deferred model, beside the recipe that its storage holds."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import nn

from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.torch import cells, internals
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.cells import Cell
from hyperinit.plugins import Origin, Recipe, Unknown

NO_RECIPE = (
    "has no recipe: it was built on PyTorch's own meta device, or replaced after its block. Build "
    "it inside hyperinit.init_empty_weights(), or load it from a checkpoint."
)
_WRITTEN_OUTSIDE = (
    "was written outside a block, where that cannot be recorded. Make the write inside "
    "`with hyperinit.init_empty_weights():`, or after materialize."
)
_WRITTEN_LOCALLY = (
    "was written through its local shard, which depends on the layout. Write to the DTensor "
    "itself, or after materialize."
)
_LINK = "_hyperinit_link"


@dataclass(eq=False)
class Entry:
    """Ledgers keep it alive. All names of a tied tensor share one."""

    whole: torch.Tensor  # the plain tensor, which is kept when an engine replaces it
    version: int  # up to which its writes were recorded
    origin: Origin | None = None
    root: weakref.ref[nn.Module] | None = None  # the model that it was built in
    memory: tuple[torch.UntypedStorage, Geometry] | None = None  # once filled: where it had been


def entries_of(cell: Cell | None) -> list[Entry]:
    return [entry for ref in cell.entries if (entry := ref()) is not None] if cell else []


def entry_of(tensor: torch.Tensor, like: Entry | None = None) -> Entry:
    """The plain tensor's entry. A new one takes its history from ``like``."""
    if (cell := cells.cell_of(tensor)) is None and not tensor.is_meta:
        cells.attach(tensor, cell := Cell(None, tensor.device))
    entry = next((each for each in entries_of(cell) if each.whole is tensor), None)
    if entry is None:
        entry = Entry(tensor, internals.version_of(tensor))
        if like:
            entry.origin, entry.root = like.origin, like.root
        if cell:
            cell.entries.append(weakref.ref(entry))
    return entry


def new_entry(recipe: Recipe, dtype: torch.dtype, like: Entry | None) -> Entry:
    """The entry of a tensor that only stands for the whole of a DTensor."""
    whole = torch.empty(recipe.shape, dtype=dtype, device=META)
    give(whole, recipe).parameter = True
    return entry_of(whole, like)


def give(tensor: torch.Tensor, recipe: Recipe) -> Cell:
    """Start the cell of a meta tensor that was made where nothing records."""
    cell = Cell(recipe, parameter=isinstance(tensor, nn.Parameter), kept=True)
    cells.start(tensor, cell)
    return cell


def recipe_of(tensor: torch.Tensor) -> Recipe:
    cell = cells.cell_of(tensor)
    if cell is None or cell.recipe is None:
        return Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
    notice_missed_writes(cell)
    return cells.read(tensor, cell, borrow=True)


def notice_missed_writes(cell: Cell | None) -> None:
    """A write that no block saw takes the place of the recipe, until it is overwritten."""
    if cell and cell.recipe and not cell.session.open:
        for entry in entries_of(cell):
            if entry.whole.is_meta and internals.version_of(entry.whole) > entry.version:
                entry.version = internals.version_of(entry.whole)
                _spoil(entry.whole, _WRITTEN_OUTSIDE)


@dataclass
class Link:
    """Ties the local storage of a DTensor to the whole tensor that it was made from."""

    whole: torch.Tensor | None = None  # Unknown until a ledger has seen the DTensor.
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
    cell = cells.cell_of(whole)
    if known.written_locally:
        _spoil(whole, _WRITTEN_LOCALLY)
    elif cell and not cell.session.open and version > known.version:
        _spoil(whole, _WRITTEN_OUTSIDE)
    watch(sharded, Link(whole, version))


def notice_local_write(tensor: torch.Tensor) -> None:
    if found := link_of(tensor):
        found.written_locally = True


def _spoil(tensor: torch.Tensor, reason: str) -> None:
    if cell := cells.cell_of(tensor):
        cell.lent, cell.derived = None, True
        cells.write(tensor, cell, Unknown(tensor.shape, tensor.dtype, reason))
