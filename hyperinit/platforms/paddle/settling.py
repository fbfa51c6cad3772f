"""Settles a block when it ends, and keeps track of who owns each draw as the model changes."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import paddle

from hyperinit.core.origins import renumbered
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.kinds import unknown_in
from hyperinit.platforms.paddle import arrays, guards, internals, modules, records
from hyperinit.platforms.paddle.current import BLOCKS, Block
from hyperinit.platforms.paddle.modules import Member
from hyperinit.platforms.paddle.records import Record
from hyperinit.plugins import outermost, trace_origins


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
    tensors += (
        member.tensor for each in block.changed.values() for member in modules.members(each)
    )
    found = (
        record.root() for record in map(guards.current_record, tensors) if record and record.root
    )
    roots = {id(root): root for root in found if root is not None}
    return [root for root in roots.values() if not _was_renumbered(root)]


def _was_renumbered(model: Any) -> bool:
    return bool(
        renumbered((member.name, record.origin) for member, record in _deferred_members(model))
    )


def _deferred_members(model: Any) -> list[tuple[Member, Record]]:
    return [
        (member, r)
        for member in modules.members(model)
        if (r := guards.current_record(member.tensor))
    ]


def _must_wait(record: Record) -> bool:
    recipe = record.recipe
    return bool(
        record.waits or record.is_buffer or recipe.random or recipe.external or unknown_in(recipe)
    )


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
    """Tell each deferred tensor of a model what it is called now."""
    deferred = _deferred_members(model)
    origins = trace_origins(
        ((member.name, member.tensor, record.recipe) for member, record in deferred),
        {member.name: record.origin for member, record in deferred},
    )
    for member, record in deferred:
        record.origin, record.root = origins[member.name], weakref.ref(model)
        if member.kind != "attribute":
            guards.guard_layer(member.layer, holds_deferred=True)
            internals.convert_tables(member.layer, OrderedDict, _WatchedRegistry)
    for _, layer in modules.layers_in(model) if deferred else ():
        guards.guard_layer(layer, holds_deferred=False)


class _WatchedRegistry(OrderedDict[str, Any]):
    """A layer's parameters or buffers, which notice a new tie or a new shard."""

    def __setitem__(self, name: str, tensor: Any) -> None:
        replaced: Any = self.get(name)
        super().__setitem__(name, tensor)
        if not isinstance(tensor, paddle.Tensor) or tensor is replaced:
            return
        tied = records.record_of(tensor)  # A new shard has no record of its own yet.
        if tensor.is_dist():
            guards.adopt_shard(tensor, replaced)
        if tied and tied.root and replaced is not None and not BLOCKS.current:
            root = tied.root()
            if root is not None and not _was_renumbered(root):
                _trace(root)


def release_layer(layer: Any) -> None:
    """Make a layer an ordinary one."""
    guards.release_layer(layer)
    internals.convert_tables(layer, _WatchedRegistry, OrderedDict)


def _move(layer: Any, block: Block) -> None:
    for member in modules.members(layer):
        if member.layer is layer and (member.kind == "parameter" or block.include_buffers):
            arrays.move(member.tensor, block.device)
