"""Describes a model's tensors, and puts values into them."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch import nn

from hyperinit.platforms.torch import allocated, cells, internals
from hyperinit.platforms.torch.layouts import spec_of
from hyperinit.platforms.torch.ledger import Entry, close_ledger, ledger_of, recipe_of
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
    # By tensor, not by name: one that was tied or moved after its block keeps its own entry.
    entries = {
        id(entry.whole): entry
        for place, _ in found
        if (ledger := ledger_of(place.module))
        for entry in ledger.entries.values()
    }
    for place, slot in found:
        tensor = slot.tensor
        if slot.kind == "attribute" and (id(tensor) in registered or not cells.cell_of(tensor)):
            continue
        if not (internals.is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None):
            yield _info(place, slot, entries.get(id(tensor)))


def _info(place: Place, slot: Slot, entry: Entry | None) -> TensorInfo:
    module, tensor, name = place.module, slot.tensor, place.prefix + slot.name
    layer = next((_LAYERS[kind] for kind in type(module).__mro__ if kind in _LAYERS), None)
    ledger = ledger_of(module)
    info = TensorInfo(
        name=name,
        tensor=tensor,
        spec=spec_of(tensor, name),
        kind=slot.kind,
        persistent=slot.kind != "attribute" and internals.is_persistent(module, slot.name),
        role=layer and f"{layer}.{_PARTS.get(slot.name, slot.name)}",
        aliases=[place.raw_prefix + slot.name] if place.raw_prefix != place.prefix else (),
    )
    if entry is None and ledger:
        entry = ledger.entries.get(slot.name)
    if entry:
        info.holder, info.origin = entry, entry.origin
    if tensor.is_meta:
        info.recipe = ledger.recipe(slot.name, tensor) if ledger else recipe_of(tensor)
    else:
        info.device, info.recipe = str(tensor.device), _garbage(tensor)
    if info.spec.mesh:
        info.rank = tensor.device_mesh.get_rank()
        info.device = info.device or tensor.device_mesh.device_type
        _check_local_shape(info, info.rank)
    return info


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
    if info.holder and tensor.is_meta:
        info.holder.memory = tensor.untyped_storage(), cells.geometry_of(tensor)
    internals.become(tensor, cells.with_strides(values, tensor))


def finish(model: nn.Module) -> None:
    """Leave no trace in a model that is whole, and let views share their memory again."""
    modules = [module for module in model.modules() if ledger_of(module)]
    if any(slot.tensor.is_meta for module in modules for slot in slots(module, loose=False)):
        return
    sharing: dict[int, list[Entry]] = {}
    for module in modules:
        for entry in close_ledger(module).entries.values():
            if entry.memory and tuple(entry.whole.shape) == entry.memory[1].shape:
                sharing.setdefault(id(entry.memory[0]), []).append(entry)
    for entries in sharing.values():
        if len(entries) > 1:
            _share_memory(entries)


def _share_memory(entries: list[Entry]) -> None:
    views = [(entry.whole, *entry.memory) for entry in entries if entry.memory]
    for base, storage, geometry in views:
        if base.is_contiguous() and geometry.is_all_of((storage.nbytes() // base.element_size(),)):
            for tensor, _, (shape, strides, offset) in views:
                if tensor is not base and tensor.dtype == base.dtype:
                    tensor.data = base.data.as_strided(
                        shape, strides, base.storage_offset() + offset
                    )
            return
