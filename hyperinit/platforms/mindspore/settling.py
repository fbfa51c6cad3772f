"""Settles a block when it ends, and keeps track of who owns each draw as the model changes."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

from mindspore import Tensor

from hyperinit.core.origins import renumbered
from hyperinit.core.recipes.kinds import draws_in, unknown_in
from hyperinit.platforms.mindspore import deferred, internals
from hyperinit.platforms.mindspore.current import Notes, recording
from hyperinit.platforms.mindspore.modules import cells_in, members
from hyperinit.platforms.mindspore.records import Record, recipe_of, record_of, was_consumed
from hyperinit.plugins import Origin, outermost, trace_origins


def settle(notes: Notes) -> None:
    for storage in notes.lenders:
        storage.end_loans()
    cells = list(notes.cells.values())
    for cell in cells:
        _find_twins(cell)
    for tensor in list(notes.tensors.values()):
        if (record := record_of(tensor)) and not _must_wait(record):
            deferred.realize(tensor)

    records = [record for each in notes.tensors.values() if (record := record_of(each))]
    for record in records:
        notes.note_change(record.root)
    cells += [root for root in notes.changed.values() if not _was_renumbered(root)]
    for root in outermost(cells, _children):
        _trace(root)
    _adopt_new_draws(records)


class _WatchedRegistry(OrderedDict[str, Any]):
    """A cell's parameters, buffers or children. A new one can change who owns a draw."""

    root: weakref.ref[Any] | None = None

    def __setitem__(self, name: str, value: Any) -> None:
        replaces = self.get(name) is not value
        super().__setitem__(name, value)
        if block := recording():
            block.notes.note_change(self.root)
        elif replaces and (record := record_of(value)) and record.origin:  # A new tie.
            root = self.root() if self.root else None
            if root is not None and not _was_renumbered(root):
                _trace(root)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _deferred_members(root: Any) -> list[tuple[str, Any, Record]]:
    return [(m.name, m.tensor, r) for m in members(root) if (r := record_of(m.tensor))]


def _trace(root: Any) -> None:
    """Tell each deferred tensor of a model what it is called now."""
    found, reference = _deferred_members(root), weakref.ref(root)
    origins = trace_origins(
        ((name, tensor, record.recipe) for name, tensor, record in found),
        {name: record.origin for name, _, record in found},
    )
    for name, _, record in found:
        record.origin, record.root = origins[name], reference
    for cell in cells_in(root) if found else ():
        for registry in internals.convert_registries(cell, _WatchedRegistry):
            registry.root = reference


def _was_renumbered(root: Any) -> bool:
    return bool(renumbered((name, record.origin) for name, _, record in _deferred_members(root)))


def _children(cell: Any) -> list[Any]:
    return [child for child in internals.children(cell).values() if child is not None]


def _find_twins(cell: Any) -> None:
    """A tensor that a parameter was made from shares its memory, and must not be filled twice."""
    for name, value in list(internals.attributes(cell)):
        if not isinstance(value, Tensor):
            continue
        record, consumed = record_of(value), was_consumed(value)
        if record is None and consumed:
            record = Record.of(recipe_of(value))
            vars(cell)[name] = deferred.new_tensor(record)
        if record and record.twin is None:
            for leaf, parameter in internals.parameters(cell).items():
                theirs = record_of(parameter)
                # A copy has the same recipe too, but memory of its own.
                shares = theirs and (consumed or theirs.storage is record.storage)
                if theirs and shares and theirs.recipe is record.recipe:
                    record.twin = leaf


def _must_wait(record: Record) -> bool:
    recipe = record.recipe
    held = record.storage.holder or record.twin
    return bool(held or recipe.random or recipe.external or unknown_in(recipe))


def _adopt_new_draws(records: list[Record]) -> None:
    """Give the draws of a block that was entered again to the first tensor that they reach."""
    owners: dict[int, tuple[Origin, int]] = {}
    for record in records:
        if origin := record.origin:
            serials = [draw.serial for draw in draws_in(record.recipe)]
            for serial in serials:
                if serial not in origin.owners:
                    own = [origin.owners[s][0] for s in serials if s in origin.owners].count(origin)
                    origin.owners[serial] = owners.setdefault(serial, (origin, own))
