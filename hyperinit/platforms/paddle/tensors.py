"""Describes a model's tensors, and installs, reads and writes their values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle

from hyperinit.core.dtypes import Array
from hyperinit.core.recipes import indexing
from hyperinit.platforms.paddle import (
    aliases,
    arrays,
    guards,
    internals,
    layouts,
    modules,
    replay,
    settling,
)
from hyperinit.platforms.paddle.current import BLOCKS, Block
from hyperinit.platforms.paddle.modules import Member
from hyperinit.plugins import Recipe, TensorInfo, Unknown, as_dtype, cast

_WRITTEN_OUTSIDE = (
    "was written outside init_empty_weights() while it was deferred. Make that write inside a "
    "block, as in `with init_empty_weights(): model.apply(init_fn)`, or after materialize. For a "
    "checkpoint, use hyperinit.load."
)
_NO_INITIALIZER = "has neither values nor an initialiser. Build it under init_empty_weights()."


def describe(model: Any) -> list[TensorInfo]:
    with ExitStack() as stack:
        lazy = _LazyRecipes(stack)
        return [info for member in modules.members(model) for info in _described(member, lazy)]


def _described(member: Member, lazy: _LazyRecipes) -> Iterator[TensorInfo]:
    tensor, layer = member.tensor, member.layer
    spec, rank = layouts.layout_of(tensor, member.name, layer)
    if spec.mesh and rank not in spec.mesh.ranks:
        return  # It belongs to another stage of a pipeline.
    record, stored = guards.current_record(tensor), internals.has_storage(tensor)
    recipe: Recipe | None
    if record and stored:
        recipe = Unknown(tuple(tensor.shape), tensor.dtype, _WRITTEN_OUTSIDE)
    elif record:
        recipe = record.recipe
    elif stored or (0 in internals.local_shape(tensor) and not internals.init_function(tensor)):
        recipe = None
    elif internals.init_function(tensor):
        recipe = lazy.recipe_of(member)
    elif isinstance(tensor, internals.Parameter) or tensor.shape:
        recipe = Unknown(tuple(tensor.shape), tensor.dtype, _NO_INITIALIZER)
    else:
        return  # From `create_tensor`: a slot that an operator fills.
    # What a hook computes before each forward pass is no state of the model.
    kind = "attribute" if internals.is_recomputed(layer, member.leaf) else member.kind
    yield TensorInfo(
        name=member.name,
        tensor=tensor,
        spec=spec,
        recipe=recipe,
        kind=kind,
        persistent=member.persistent,
        rank=rank,
        local=spec.mesh is not None and not tensor.is_dist(),
        device=device_name(tensor.place) if stored else None,
        role=None if member.kind == "attribute" else modules.role_of(layer, member.leaf),
        origin=record.origin if record else None,
        holder=member,
    )


class _LazyRecipes:
    """The recipes of parameters that `LazyGuard` deferred. These stay as Paddle made them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        # By init function, which a parameter shares with its copies and shards.
        self._known: dict[tuple[int, tuple[int, ...]], Recipe] = {}

    def recipe_of(self, member: Member) -> Recipe:
        function = internals.unwrapped(internals.init_function(member.tensor))
        key = (id(function), tuple(member.tensor.shape))
        if not self._known:
            self._stack.enter_context(BLOCKS.enter(None))  # Patch Paddle once for all.
        if key not in self._known:
            self._known[key] = Block("meta", False).record_from(function, member.tensor).recipe
        recipe = cast(self._known[key], as_dtype(member.tensor.dtype))
        row = internals.padding_row(member.layer) if member.leaf == "weight" else None
        return recipe if row is None else indexing.write_index(recipe, row, 0)


def set_recipe(info: TensorInfo, recipe: Recipe) -> None:
    block = Block("meta", False)
    replay.write(block, info.tensor, recipe)
    guards.guard_tensor(info.tensor)


def device_name(place: Any) -> str:
    name = str(place).removeprefix("Place(").removesuffix(")")
    return "cpu" if name.endswith("_pinned") else name


def install(info: TensorInfo, values: Array, device: str) -> None:
    tensor, local, place = info.tensor, arrays.to_tensor(values), internals.place_named(device)
    if device != "cpu":
        local = internals.copied_to(local, place)
    if tensor.is_dist():
        layout = {
            "process_mesh": tensor.process_mesh,
            "placements": internals.placements_of(tensor),
        }
        local = paddle.Tensor(local, dims=list(tensor.shape), place=place, **layout)
    aliases.note_filled(tensor)
    internals.replace_storage(tensor, local)
    guards.release_tensor(tensor)


def read(tensor: Any) -> Array:
    guards.refuse_if_deferred(tensor)
    if not internals.has_storage(tensor):
        return np.empty(internals.local_shape(tensor), as_dtype(tensor.dtype))
    return arrays.to_array(internals.local_part(tensor))


def write(tensor: Any, values: Array) -> None:
    guards.refuse_if_deferred(tensor)
    if values.size:
        source = arrays.to_tensor(np.require(values, requirements=["C", "W"]))
        internals.local_part(tensor).set_value(source)


def finish(model: Any) -> None:
    """Take our guards off, unless a part of the model is still deferred."""
    waiting, found = set(), modules.members(model)
    aliases.share_memory(found)
    for member in found:
        tensor = member.tensor
        if (
            tensor.is_dist()
            and paddle.distributed.get_rank() not in tensor.process_mesh.process_ids
        ):
            guards.release_tensor(tensor)
        if guards.current_record(tensor):
            waiting.add(id(member.layer))
    for _, layer in modules.layers_in(model):
        if id(layer) in waiting:
            continue
        settling.release_layer(layer)
        if internals.lacks_fused_weight(layer) and all(
            each.place.is_gpu_place() for each in layer.parameters()
        ):
            layer.flatten_parameters()
