"""The storages that one recording has met: which are deferred, and which may still become so."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from hyperinit.platforms.torch import cells, entries, internals, ledger
from hyperinit.platforms.torch.calls import tensors_in
from hyperinit.platforms.torch.cells import Cell
from hyperinit.plugins import Recipe, Unknown


class Tracker:
    """It lasts as long as a thread's outermost block on the meta device."""

    def __init__(self, defers: Callable[[], bool]) -> None:
        self.defers = defers  # False while an inner block asks for real tensors
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.sharded: list[tuple[torch.Tensor, entries.Entry]] = []
        self.session = cells.Session(open=True)

    def cell(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a deferred tensor, or of a real one that this recording may yet defer."""
        cell = cells.cell_of(tensor)
        if cell is not None and cell.session is self.session:
            return cell
        if cell is None and tensor.is_meta and cells.has_storage(tensor):
            unknown = Unknown((cells.capacity(tensor),), tensor.dtype, entries.NO_RECIPE)
            cells.attach(tensor, cell := Cell(unknown, derived=True))
            entries.watch(tensor)  # It may be the local tensor of a DTensor.
        if cell is None or not (tensor.is_meta or entries.entries_of(cell)):
            return None
        entries.notice_missed_writes(cell)  # It is from an earlier block, and now is ours.
        cell.session = self.session
        self.cells.add(cell)
        return cell

    def pending(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a tensor whose values are a recipe."""
        cell = self.cell(tensor)
        return cell if cell is not None and cell.recipe is not None else None

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        cell = self.cell(tensor)
        return isinstance(tensor, torch.nn.Parameter) or bool(cell and cell.parameter)

    def deferrable(self, tensor: torch.Tensor) -> bool:
        """Real memory cannot wait if it is older than the block, or if NumPy shares it."""
        cell = self.cell(tensor)
        return cell is not None and (
            cell.recipe is not None or tensor.untyped_storage().resizable()
        )

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The plain, global tensor that a deferred DTensor was made from."""
        if not (internals.is_dtensor(tensor) and tensor.is_meta):
            return None
        link = entries.link_of(tensor)
        if not self.sharded or link is None or link.whole is None:
            self.sharded = list(ledger.sharded_tensors())
            link = entries.link_of(tensor)
        return link.whole if link else None

    def read(self, tensor: torch.Tensor) -> Recipe:
        cell = self.pending(tensor)
        return cells.read(tensor, cell) if cell else cells.snapshot(tensor)

    def write(self, tensor: torch.Tensor, recipe: Recipe, derived: bool = False) -> None:
        cell = self.cell(tensor)
        assert cell is not None
        cells.write(tensor, cell, recipe)
        cell.derived = derived or (cell.derived and cell.recipe is not recipe)
        entries.notice_local_write(tensor)

    def add(self, tensor: torch.Tensor, recipe: Recipe | None, home: torch.device) -> Cell:
        """Start a cell for a new tensor: a meta one with a recipe, or a real one without."""
        cell = Cell(recipe, home, self.session, handles=[weakref.ref(tensor)])
        cells.start(tensor, cell)
        self.cells.add(cell)
        return cell

    def add_real(self, result: Any, inputs: list[torch.Tensor]) -> None:
        """Note the fresh memory among a result's real tensors."""
        if not self.defers():
            return
        old = [each.untyped_storage() for each in inputs if cells.has_storage(each)]
        for tensor in filter(cells.has_storage, tensors_in([result])):
            fresh = all(tensor.untyped_storage() is not storage for storage in old)
            if fresh and not tensor.is_meta and self.cell(tensor) is None:
                self.add(tensor, None, tensor.device)

    def to_share(self, tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """``data`` on the device of ``tensor``, which is about to take over its storage."""
        old, cell = self.cell(tensor), self.cell(data)
        if old is None and not tensor.is_meta:
            return cells.compute(data, cell) if cell and cell.recipe else data
        if tensor.is_meta != data.is_meta:
            cell = cell or Cell(None, data.device, self.session)
            cell.recipe = cell.recipe or cells.storage_values(data, copy=True)
            data = cells.stand_in(data, cell, tensor.device)
            self.cells.add(cell)
        if old and cell and cell.recipe:
            cell.parameter |= old.parameter or isinstance(tensor, torch.nn.Parameter)
            cell.kept |= old.kept
        return data

    def defer(self, tensor: torch.Tensor) -> Cell:
        """Make a tensor meta, with those of this block that share its memory."""
        shared = not self.deferrable(tensor)
        cell = self.cell(tensor) or Cell(None, tensor.device, self.session)
        if cell.recipe is None:
            cell.recipe = values = cells.storage_values(tensor, copy=False)
            cell.lent = values.array if shared else None
            self.cells.add(cell)
        cells.make_meta(cell, tensor)
        return cell

    def settle(self, cell: Cell, *tensors: torch.Tensor) -> None:
        """Make a storage's tensors meta if they must wait, and else real."""
        if cell.waits:
            cells.make_meta(cell, *tensors)
        else:
            self.realize(cell, *tensors)

    def realize(self, cell: Cell, *tensors: torch.Tensor) -> None:
        if cell.recipe is not None and (real := cells.make_real(cell, *tensors)):
            self.add(real[0], None, cell.home).entries = cell.entries
            self.follow(real[1:])

    def follow(self, result: Any) -> Any:
        """Note further tensors on known storages, which have to become real with them."""
        for tensor in tensors_in([result]):
            cell = cells.cell_of(tensor)
            if cell is not None and not cell.parameter and type(tensor) is not torch.nn.Parameter:
                cell.handles.append(weakref.ref(tensor))
        return result
