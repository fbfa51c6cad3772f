"""Describes a model's tensors, and installs their values."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from mindspore import Parameter, runtime

from hyperinit import TensorSpec
from hyperinit.core.dtypes import Array
from hyperinit.core.layout.specs import held_spans
from hyperinit.core.recipes.joining import cut
from hyperinit.platforms.mindspore import deferred, internals, layouts, ranks
from hyperinit.platforms.mindspore.arrays import to_tensor
from hyperinit.platforms.mindspore.current import outside_blocks
from hyperinit.platforms.mindspore.modules import cells_in, members
from hyperinit.platforms.mindspore.records import Record, pending_recipe, record_of
from hyperinit.plugins import Recipe, TensorInfo

# init_parameters passes over tensors on MindSpore's meta device that materialize would refuse.
ONLY_INITIALISERS = ContextVar("ONLY_INITIALISERS", default=False)


def describe(model: Any) -> Iterator[TensorInfo]:
    rank = ranks.process_rank()
    for name, tensor, kind, persistent, role in members(model):
        if ONLY_INITIALISERS.get() and tensor.is_meta and not tensor.has_init:
            continue
        recipe, record = pending_recipe(tensor), record_of(tensor)
        spec, own_rank = layouts.spec_of(tensor, (recipe or tensor).shape), rank
        if recipe and (index := layouts.block_index(tensor)) is not None:
            (spec, recipe), own_rank = layouts.as_block(recipe, index), index
        elif not recipe and not layouts.is_sliced(tensor):  # Whatever its layout, it is whole.
            spec = TensorSpec(tensor.shape, tensor.dtype)
        alias = tensor.name if isinstance(tensor, Parameter) else name
        yield TensorInfo(
            name=name,
            tensor=tensor,
            spec=spec,
            recipe=recipe,
            kind=kind,
            persistent=persistent,
            rank=own_rank if spec.mesh else None,
            device=None if recipe else tensor.device,
            role=role,
            aliases=() if alias == name else (alias,),
            origin=record.origin if record else None,
        )


def set_recipe(info: TensorInfo, recipe: Recipe) -> None:
    if (index := layouts.block_index(info.tensor)) is not None:
        recipe = cut(recipe, held_spans(info.spec, index))
    deferred.defer(info.tensor, Record.of(recipe))


def install(info: TensorInfo, values: Array, device: str) -> None:
    with outside_blocks():
        deferred.release(info.tensor, to_tensor(values, device))
    layouts.mark_sliced(info.tensor, info.spec)


def write(tensor: Any, values: Array) -> None:
    with outside_blocks():
        if values.size:
            tensor.data.copy_(to_tensor(values))
            runtime.synchronize()  # The caller may change the array next.


def join_twins(model: Any) -> None:
    """Let the tensors that parameters were made from share their memory, as they plainly do."""
    for cell in cells_in(model):
        for _, value in internals.attributes(cell):
            if (record := record_of(value)) and record.twin:
                parameter = internals.parameters(cell).get(record.twin)
                if parameter is not None and pending_recipe(parameter) is None:
                    deferred.release(value, parameter.data)
