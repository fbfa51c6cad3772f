"""Describes a model's tensors, and puts values into them."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch import nn

from hyperinit.platforms.torch import allocated, cells, internals
from hyperinit.platforms.torch.aliases import share_memory
from hyperinit.platforms.torch.entries import Entry, entry_of, recipe_of
from hyperinit.platforms.torch.layouts import spec_of
from hyperinit.platforms.torch.ledger import close_ledger, ledger_of
from hyperinit.platforms.torch.modules import Place, Slot, places, slots
from hyperinit.plugins import Recipe, TensorInfo, Unknown, UsageError

_LAYERS = {
    nn.Linear: "linear",
    nn.Embedding: "embedding",
    nn.Conv1d: "conv1d",
    nn.ConvTranspose1d: "conv1d_transpose",
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.RMSNorm: "rms_norm",
    nn.PReLU: "prelu",
    **internals.NORMS,
}
_PARTS = {"weight_v": "weight", "weight_orig": "weight"}  # under weight and spectral norm


def reshard(model: nn.Module) -> None:
    """After a forward pass without gradients, FSDP2 leaves gathered copies in the root."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in model.modules() if sharded else ():
        if sharded and isinstance(module, sharded):
            module.reshard()


def describe(model: nn.Module) -> Iterator[TensorInfo]:
    found = [(place, slot) for place in places(model) for slot in slots(place.module)]
    registered = {id(slot.tensor) for _, slot in found if slot.kind != "attribute"}
    for place, slot in found:
        tensor = slot.tensor
        if slot.kind == "attribute" and (id(tensor) in registered or not cells.cell_of(tensor)):
            continue
        if not (internals.is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None):
            yield _info(place, slot)


def _info(place: Place, slot: Slot) -> TensorInfo:
    module, tensor, name = place.module, slot.tensor, place.prefix + slot.name
    layer = next((_LAYERS[kind] for kind in type(module).__mro__ if kind in _LAYERS), None)
    entry = _entry(module, slot)
    info = TensorInfo(
        name=name,
        tensor=tensor,
        spec=spec_of(tensor, name),
        kind=slot.kind,
        persistent=internals.is_persistent(module, slot.name),
        role=layer and f"{layer}.{_PARTS.get(slot.name, slot.name)}",
        aliases=[place.raw_prefix + slot.name] if place.raw_prefix != place.prefix else (),
    )
    info.holder, info.origin = (module, slot.name, entry), entry.origin if entry else None
    if tensor.is_meta:
        info.recipe = recipe_of(entry.whole if entry else tensor)
    else:
        info.device, info.recipe = str(tensor.device), _garbage(tensor)
    if info.spec.mesh:
        info.rank = tensor.device_mesh.get_rank()
        info.device = info.device or tensor.device_mesh.device_type
        _check_local_shape(info, info.rank)
    return info


def _entry(module: nn.Module, slot: Slot) -> Entry | None:
    ledger = ledger_of(module)
    if not slot.tensor.is_meta:  # An interrupted call has filled it, and it may own a shared draw.
        return ledger.entries.get(slot.name) if ledger else None
    if ledger:
        return ledger.hold(slot.name, slot.tensor)
    return entry_of(slot.tensor) if cells.has_storage(slot.tensor) else None


def _garbage(tensor: torch.Tensor) -> Recipe | None:
    if allocated.is_untouched(tensor):
        return Unknown(tensor.shape, tensor.dtype, allocated.NEVER_WRITTEN)
    return None


def _check_local_shape(info: TensorInfo, rank: int) -> None:
    local, expected = internals.local_tensor(info.tensor), info.spec.local_shape(rank)
    if tuple(local.shape) != expected and (local.numel() or 0 not in expected):
        raise UsageError(
            f"Tensor {info.name!r} has the local shape {tuple(local.shape)}, but its placements "
            f"{info.tensor.placements} give rank {rank} the shape {expected}. Shard it evenly."
        )


def install(info: TensorInfo, values: torch.Tensor) -> None:
    tensor = info.tensor
    if internals.is_dtensor(tensor):
        internals.become_dtensor(tensor, values)
        return
    if not cells.has_storage(tensor):
        raise UsageError(
            f"Tensor {info.name!r} is a {type(tensor).__name__} with no plain storage, so it "
            "cannot be filled. Convert the model after materialize or load."
        )
    module, name, entry = info.holder
    if entry and tensor.is_meta:
        entry.memory = tensor.untyped_storage(), cells.geometry_of(tensor)
    internals.become(tensor, cells.with_strides(values, tensor))
    if isinstance(module, torch.jit.ScriptModule):  # It holds the tensor in C++, not its object.
        setattr(module, name, tensor)


def finish(model: nn.Module) -> None:
    """Leave no trace in a model that is whole, and let views share their memory again."""
    kept = [(place, ledger) for place in places(model) if (ledger := ledger_of(place.module))]
    if any(slot.tensor.is_meta for place, _ in kept for slot in slots(place.module, loose=False)):
        return
    share_memory(
        (prefix + name, entry, internals.is_persistent(module, name))
        for (module, prefix, _), ledger in kept
        for name, entry in ledger.entries.items()
    )
    for module in {id(place.module): place.module for place, _ in kept}.values():
        close_ledger(module)
