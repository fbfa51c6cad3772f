"""Describes a model's tensors for a fill."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hyperinit.core.recipes import indexing
from hyperinit.platforms.paddle import (
    blocks,
    internals,
    layers,
    layouts,
    operands,
    pipelines,
    records,
)
from hyperinit.platforms.paddle.host import HOST, THIS_STAGE
from hyperinit.plugins import Recipe, TensorInfo, Unknown, as_dtype, cast
from hyperinit.recording.blocks import settle_open_block
from hyperinit.recording.members import Member, Place, walk

_WRITTEN_OUTSIDE = (
    "was written outside init_empty_weights() while it was deferred. Make that write inside a "
    "block, as in `with init_empty_weights(): model.apply(init_fn)`, or after materialize. For a "
    "checkpoint, use hyperinit.load."
)
_NO_INITIALIZER = "has neither values nor an initialiser. Build it under init_empty_weights()."
_SHRUNK = (
    "is a tied weight that shard_tensor has shrunk, as it does under LazyGuard. Build the model "
    "under init_empty_weights() instead."
)


def describe(model: Any) -> list[TensorInfo]:
    settle_open_block(HOST)
    with records.outside_blocks():
        places, members = walk(THIS_STAGE, model)
        members = [member for member in members if layouts.is_held_here(member.tensor)]
        lazy, own_names = _lazy_recipes(members), _paddles_prefixes(places)
        return [info for member in members for info in _described(member, lazy, own_names)]


def _described(
    member: Member, lazy: dict[int, Recipe], paddles_prefixes: dict[str, str]
) -> Iterator[TensorInfo]:
    tensor, layer, name = member.tensor, member.layer, member.name
    record, has_memory = records.record_of(tensor), internals.has_memory(tensor)
    shape = tuple(tensor.shape)
    recipe: Recipe | None
    if record:
        recipe = Unknown(shape, tensor.dtype, _WRITTEN_OUTSIDE) if has_memory else record.recipe
    elif id(tensor) in lazy:
        recipe = lazy[id(tensor)]
    elif has_memory or 0 in internals.local_shape(tensor):
        recipe = None
    elif isinstance(tensor, internals.Parameter) or shape:
        recipe = Unknown(shape, tensor.dtype, _NO_INITIALIZER)
    else:
        return  # From `create_tensor`: a slot that an operator fills.
    home = device_name(record.storage.place) if record and record.storage.place else None
    spec, rank = layouts.layout_of(tensor, name, layer)
    yield TensorInfo(
        name=name,
        tensor=tensor,
        spec=spec,
        recipe=recipe,
        # What a hook computes before each forward pass is no state of the model.
        kind="attribute" if internals.is_recomputed(layer, member.leaf) else member.kind,
        persistent=member.registered and internals.is_persistent(layer, member.leaf),
        rank=rank,
        local=spec.mesh is not None and not tensor.is_dist(),
        device=device_name(tensor.place) if has_memory else None,
        role=layers.role_of(layer, member.leaf) if member.registered else None,
        aliases=[
            own + name.removeprefix(whole)
            for whole, own in paddles_prefixes.items()
            if name.startswith(whole)
        ],
        origin=record.origin if record else None,
        _home=None if home == "cpu" else home,
    )


def _paddles_prefixes(places: list[Place]) -> dict[str, str]:
    """For the layers of virtual stages: from the whole model's names to those that Paddle saves."""
    return {
        f"{place.prefix}{whole}.": f"{place.prefix}{own}."
        for place in places
        if isinstance(place.layer, pipelines.PipelineLayer)
        for whole, own, _ in pipelines.in_virtual_stages(place.layer)
    }


def _lazy_recipes(members: list[Member]) -> dict[int, Recipe]:
    """By id, the recipes of the parameters that `LazyGuard` deferred. These stay as they are."""
    lazy = [
        member
        for member in members
        if internals.init_function(member.tensor)
        and not (records.record_of(member.tensor) or internals.has_memory(member.tensor))
    ]
    if not lazy:
        return {}
    recipes: dict[int, Recipe] = {}
    by_function: dict[int, Recipe] = {}  # A parameter shares it with its copies and shards.
    with blocks.init_on_device("meta", False), records.outside_blocks():
        for tensor in (member.tensor for member in lazy):
            key = id(internals.unwrapped(internals.init_function(tensor)))
            if key not in by_function:
                by_function[key] = operands.lazy_record(tensor).recipe
            recipes[id(tensor)] = cast(by_function[key], as_dtype(tensor.dtype))
    for member in lazy:
        tensor, recipe = member.tensor, recipes[id(member.tensor)]
        if recipe.shape != tuple(tensor.shape):
            recipes[id(tensor)] = Unknown(tuple(tensor.shape), tensor.dtype, _SHRUNK)
        elif member.leaf == "weight" and (row := internals.padding_row(member.layer)) is not None:
            recipes[id(tensor)] = indexing.write_index(recipe, row, 0)
    return recipes


def device_name(place: Any) -> str:
    name = str(place).removeprefix("Place(").removesuffix(")")
    return "cpu" if name.endswith("_pinned") else name
