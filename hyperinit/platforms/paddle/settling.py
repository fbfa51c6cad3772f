"""Settles a block when it ends."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from hyperinit.core.names import is_renumbered
from hyperinit.core.recipes import unknown_in
from hyperinit.core.sources import Context
from hyperinit.platforms.paddle import arrays, guards, internals, modules, records
from hyperinit.platforms.paddle.current import Block
from hyperinit.platforms.paddle.records import Record
from hyperinit.plugins import Origin, outermost, trace_origins


def settle(block: Block) -> None:
    """Make real what need not wait, guard the rest, and note who owns each draw."""
    due: dict[int, list[tuple[Any, Record]]] = {}
    for tensor in list(block.tensors.values()):
        if record := block.record_of(tensor):
            if _must_wait(record):
                guards.guard_tensor(tensor)
            else:
                due.setdefault(id(record.memory), []).append((tensor, record))
    for sharing in due.values():
        make_real(sharing)
    layers = list(block.layers.values())
    for model in outermost([*layers, *_earlier_models(block)], modules.sublayers):
        _trace(model)
    if not block.defers:
        for layer in layers:
            _move(layer, block)


def _earlier_models(block: Block) -> list[Any]:
    """The models of earlier blocks in which this one may have changed who shares a draw."""
    tensors = list(block.tensors.values())
    tensors += (held.tensor for each in block.changed.values() for held in modules.tensors_of(each))
    found = (
        record.root() for record in map(guards.current_record, tensors) if record and record.root
    )
    roots = {id(root): root for root in found if root is not None}
    return [root for root in roots.values() if not _was_renumbered(root)]


def _was_renumbered(model: Any) -> bool:
    """Such a model keeps the names that it was built with, for `materialize` to warn of."""
    moved: dict[Origin, bool] = {}
    for held in modules.tensors_of(model):
        if (record := guards.current_record(held.tensor)) and (origin := record.origin):
            moved[origin] = moved.get(origin, True) and is_renumbered(origin.names, held.name)
    return any(moved.values())


def _must_wait(record: Record) -> bool:
    recipe = record.recipe
    return bool(record.waits or record.is_buffer or recipe.random or unknown_in(recipe))


def make_real(sharing: Sequence[tuple[Any, Record]]) -> None:
    """Compute tensors without randomness that share their memory, so that they still do."""
    memory = sharing[0][1].memory.recipe
    place = internals.default_place()

    def computed(recipe: Any) -> Any:
        tensor = arrays.to_tensor(recipe.compute(Context()))
        return tensor if place.is_cpu_place() else internals.copied_to(tensor, place)

    base = computed(memory) if len(sharing) > 1 and not memory.random else None
    first = None
    for tensor, record in sharing:
        if base is None or (record.view and record.view.dtype != memory.dtype):
            values = computed(record.recipe)
        else:
            values = record.view.of_tensor(base) if record.view else base
        internals.replace_storage(tensor, records.laid_out_like(tensor, values))
        guards.release_tensor(tensor)
        records.note_real(tensor, first)
        first = tensor


def _trace(model: Any) -> None:
    found = [(held, guards.current_record(held.tensor)) for held in modules.tensors_of(model)]
    deferred = [(held, record) for held, record in found if record]
    origins = trace_origins(
        ((held.name, held.tensor, record.recipe) for held, record in deferred),
        {held.name: record.origin for held, record in deferred},
    )
    for held, record in deferred:
        record.origin, record.root = origins[held.name], weakref.ref(model)
        if held.kind != "attribute":
            guards.guard_layer(held.layer, holds_deferred=True)
    for _, layer in modules.layers_in(model) if deferred else ():
        guards.guard_layer(layer, holds_deferred=False)


def _move(layer: Any, block: Block) -> None:
    for held in modules.tensors_of(layer):
        if held.layer is layer and (held.kind == "parameter" or block.include_buffers):
            arrays.move(held.tensor, block.device)
