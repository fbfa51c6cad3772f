"""hyper-parallel's shards: its own DTensor, and the plain parameters that its ``hsdp`` shrinks.

Either one is linked to the whole tensor that it was cut from, as PyTorch's DTensors are. The
library's private names are here. Its modules move, so its objects are known by their attributes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hyperinit.core.layout.tensor_maps import Grid, block_grid, layout_grid
from hyperinit.platforms.torch import internals, records, storages
from hyperinit.platforms.torch.arrays import META
from hyperinit.plugins import UsageError


def block_count(tensor: torch.Tensor) -> int:
    """Into how many blocks ``hsdp`` has cut a parameter's rows."""
    return int(vars(tensor).get("hsdp_effective_shard_size", 1))


def grid_of(tensor: torch.Tensor, name: str | None) -> Grid | None:
    count = block_count(tensor)
    if internals.is_hyper_dtensor(tensor):
        rank, what = torch.distributed.get_rank(), f"Tensor {name!r}"
        return layout_grid(tensor.layout, tensor.ndim, rank, what).with_blocks(count)
    if count == 1:
        return None
    return block_grid(tensor.ndim, torch.distributed.get_rank() % count, count)


def device_type(mesh: Any) -> str:
    """Some versions have a method where PyTorch has an attribute."""
    return str(mesh.device_type() if callable(mesh.device_type) else mesh.device_type)


@contextmanager
def keeping_the_whole(tensor: torch.Tensor, data: Any) -> Iterator[None]:
    """Around ``tensor.data = data``, by which ``hsdp`` swaps a parameter for its block."""
    with internals.unrecorded():
        shrinks = block_count(tensor) > 1 and tensor.is_meta
        shrinks = shrinks and data.shape != internals.local_tensor(tensor).shape
        whole = _stand_in(tensor) if shrinks and not internals.is_dtensor(tensor) else None
    yield
    if shrinks:
        with internals.unrecorded():
            local = internals.local_tensor(tensor)
            place, version = storages.geometry_of(local), internals.version_of(tensor)
            records.watch(tensor, records.Link(whole, place, version))


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that takes over another's recipe and record."""
    whole, old = torch.empty_like(tensor, device=META), storages.storage_of(tensor)
    new = records.give(whole, records.recipe_of(tensor))
    new.parameter = True
    for record in old.live_records() if old else ():
        if record.whole is tensor:
            record.whole, record.version = whole, internals.version_of(whole)
            new.records.append(weakref.ref(record))
    return whole


@functools.cache
def guarded_class(plain: Any) -> type:
    """For a deferred DTensor. Writes through its ``data`` would not raise its version."""

    def assign(tensor: Any, data: torch.Tensor) -> None:
        tensor.to_local().data = data

    data = property(lambda tensor: tensor.to_local().detach(), assign)
    namespace = {"__slots__": (), "data": data, internals.PLAIN_CLASS: plain}
    guarded: type = type(plain)(plain.__name__, (plain,), namespace)
    return guarded


def install(tensor: Any, values: torch.Tensor) -> None:
    """A DTensor is a second alias of its local tensor, which holds the gradient hooks."""
    internals.become(tensor.to_local(), values)
    internals.become(tensor, tensor.to_local().detach())


def _state(module: nn.Module) -> Any:
    return getattr(vars(module).get("hsdp_scheduler"), "hsdp_state", None)


def prepare(module: nn.Module) -> None:
    """A forward pass may have left gathered parameters, and fused buffers cannot be filled."""
    if (state := _state(module)) is None:
        return
    buffers = [*getattr(state, "param_buffers", ()), *getattr(state, "grad_buffers", ())]
    if any(str(buffer.device) == "meta" for buffer in buffers):
        raise UsageError(
            "hyper-parallel's hsdp has put its fused buffers on the meta device. Pass "
            "comm_fusion=False, or call hsdp after materialize or load."
        )
    state.shard()


def adopt_shards(module: nn.Module) -> None:
    """Make anew what the engine made beside a parameter while that was on the meta device."""
    for each in state.hsdp_params if (state := _state(module)) else ():
        if hasattr(each, "reset_sharded_param"):  # It is fully_shard's.
            each.reset_sharded_param()
            each._sharded_param_data = each._sharded_param_data.detach()  # as it was at first
            each.init_dtype_attrs(each.mp_policy)
            continue
        local = internals.local_tensor(each.param).detach()
        if each.sharded and each.sharded_param.is_meta:
            each.sharded_param = local
            each._init_unsharded_param()
        if each.acc_grad is not None and each.acc_grad.is_meta:
            zeros = torch.zeros(each.acc_grad.shape, dtype=each.acc_grad.dtype, device=local.device)
            each.acc_grad = each.param.acc_grad = nn.Parameter(zeros, requires_grad=False)
