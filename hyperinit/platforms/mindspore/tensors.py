"""Describes a model's tensors, and installs their values."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from mindspore import Parameter, nn

from hyperinit.core.dtypes import Array
from hyperinit.platforms.mindspore import aliases, deferred, hsdp, internals, layouts
from hyperinit.platforms.mindspore.arrays import local_tensor, to_tensor
from hyperinit.platforms.mindspore.host import HOST
from hyperinit.platforms.mindspore.innermost import outside_blocks
from hyperinit.platforms.mindspore.records import Record, record_of
from hyperinit.platforms.mindspore.roles import role_of
from hyperinit.plugins import Recipe, TensorInfo
from hyperinit.recording.blocks import settle_open_block
from hyperinit.recording.filled import join_views, note_place
from hyperinit.recording.members import Member, Place, walk
from hyperinit.recording.ownership import WatchedTable, release

# init_parameters passes over tensors on MindSpore's meta device that materialize would refuse.
ONLY_INITIALISERS = ContextVar("ONLY_INITIALISERS", default=False)


def contents(model: Any) -> tuple[list[Place], list[Member]]:
    if isinstance(model, nn.Cell):
        return walk(HOST, model)
    return [], [Member(Place(None), getattr(model, "name", ""), model, "parameter")]


def _is_persistent(member: Member) -> bool:
    if member.kind == "buffer" and member.registered:
        return internals.is_persistent(member.layer, member.leaf)
    return member.registered


def describe(model: Any) -> Iterator[TensorInfo]:
    settle_open_block(HOST)
    members = contents(model)[1]
    paths = {(id(member.tensor), member.name) for member in members}
    for member in members:
        name, tensor = member.name, member.tensor
        is_parameter = isinstance(tensor, Parameter)
        if ONLY_INITIALISERS.get() and tensor.is_meta and not tensor.has_init:
            continue
        local = local_tensor(tensor)
        spec, rank, recipe, is_local = layouts.part_of(tensor)
        if local is tensor and not ONLY_INITIALISERS.get():
            hsdp.warn_if_uncounted(tensor)
        # Its names to `save_checkpoint` and `state_dict`. A tie's other path would hide this one.
        saved_as = [tensor.name] if is_parameter else []
        saved_as.append(member.place.raw_prefix + member.leaf)
        yield TensorInfo(
            name=name,
            tensor=tensor,
            spec=spec,
            recipe=recipe,
            kind="parameter" if is_parameter and member.kind == "attribute" else member.kind,
            persistent=_is_persistent(member),
            rank=rank,
            local=is_local,
            device=None if recipe and local is tensor else tensor.device,
            role=None if member.layer is None else role_of(member.layer, member.leaf),
            aliases=[each for each in saved_as if (id(tensor), each) not in paths],
            origin=record.origin if (record := record_of(local)) else None,
            holder=member.layer,
            _is_saved_alone=recipe is None and local is tensor and hsdp.block_count(tensor) > 1,
        )


def is_unfilled_statistic(info: TensorInfo) -> bool:
    """Whether it is a running statistic that a block has made real, in a model that still waits."""
    is_statistic = info.kind == "buffer" and isinstance(info.tensor, Parameter)
    return is_statistic and isinstance(internals.parameters(info.holder), WatchedTable)


def set_recipe(info: TensorInfo, recipe: Recipe) -> None:
    local = local_tensor(info.tensor)
    record = record_of(local)
    if record and (record.recipe.shape, record.recipe.dtype) == (recipe.shape, recipe.dtype):
        record.write(recipe)
    else:
        deferred.defer(local, Record.of(recipe), local.shape)
        if local is not info.tensor:
            internals.set_memory(info.tensor, local)


def install(info: TensorInfo, values: Array, device: str) -> None:
    tensor = info.tensor
    with outside_blocks():
        memory = to_tensor(values, device)
    if info.spec.mesh:
        layouts.mark_sliced(tensor, info.spec)
    elif info.recipe and values.shape == info.spec.shape and info.holder is not None:
        layouts.warn_if_an_operator_splits(info.holder, tensor)
    if record := record_of(tensor):
        note_place(info, record.storage.identity, record.geometry)
    deferred.release(local_tensor(tensor), memory)
    deferred.release(tensor, memory)


def write(tensor: Any, values: Array) -> None:
    with outside_blocks():
        if values.size:
            local_tensor(tensor).data.copy_(to_tensor(values))
            internals.synchronize()  # The caller may change the array next.


def finish(model: Any) -> None:
    places, members = contents(model)
    with outside_blocks():
        join_views(aliases.RealMemory(), members)
        for place in places:
            aliases.join_twins(place.layer)
            release(HOST, place.layer)
