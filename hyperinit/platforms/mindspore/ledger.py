"""What happens when the outermost deferring block ends."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor

from hyperinit.core.recipes import Unknown, draws_in
from hyperinit.core.sources import walk
from hyperinit.platforms.mindspore import deferred, internals
from hyperinit.platforms.mindspore.records import Record, recipe_of, record_of, was_consumed
from hyperinit.platforms.mindspore.state import Notes
from hyperinit.platforms.mindspore.tensors import members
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

    for root in outermost(cells, _children):
        found = [(m.name, m.tensor, r) for m in members(root) if (r := record_of(m.tensor))]
        origins = trace_origins(
            ((name, tensor, record.recipe) for name, tensor, record in found),
            {name: record.origin for name, _, record in found},
        )
        for name, _, record in found:
            record.origin = origins[name]
    _adopt_new_draws([record for each in notes.tensors.values() if (record := record_of(each))])


def _children(cell: Any) -> list[Any]:
    return [child for child in internals.children(cell).values() if child is not None]


def _find_twins(cell: Any) -> None:
    """A tensor that a parameter was made from shares its memory, and must not be filled twice."""
    for name, value in list(internals.attributes(cell)):
        if not isinstance(value, Tensor):
            continue
        record = record_of(value)
        if record is None and was_consumed(value):
            record = Record.of(recipe_of(value))
            vars(cell)[name] = deferred.new_tensor(record)
        if record and record.twin is None:
            for leaf, parameter in internals.parameters(cell).items():
                if (theirs := record_of(parameter)) and theirs.recipe is record.recipe:
                    record.twin = leaf


def _must_wait(record: Record) -> bool:
    recipe = record.recipe
    if record.storage.holder or record.twin or recipe.random:
        return True
    return any(isinstance(source, Unknown) for source in walk(recipe))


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
