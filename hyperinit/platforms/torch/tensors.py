"""Describes a model's tensors, and puts values into them."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator

import torch
from torch import nn

from hyperinit.core.dtypes import Array
from hyperinit.core.errors import warn
from hyperinit.core.recipes.kinds import draws_in
from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.torch import (
    fsdp,
    guards,
    hyper_parallel,
    internals,
    records,
    storages,
    subclasses,
)
from hyperinit.platforms.torch.arrays import CPU, META, as_array, torch_dtype
from hyperinit.platforms.torch.host import HOST
from hyperinit.platforms.torch.layer_records import close_records, open_records, records_of
from hyperinit.platforms.torch.layouts import spec_of
from hyperinit.platforms.torch.records import TorchRecord, recipe_of, record_of
from hyperinit.plugins import Recipe, TensorInfo, Unknown, UsageError
from hyperinit.recording import ownership
from hyperinit.recording.aliases import Alias, share_memory
from hyperinit.recording.members import Member, walk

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


def describe(model: nn.Module) -> Iterator[TensorInfo]:
    places, members = walk(HOST, model)
    offloaded = {id(each) for place in places for each in fsdp.offloaded(place.layer)}
    registered = {id(member.tensor) for member in members if member.kind != "attribute"}
    _warn_of_optimizer_state(registered)
    for member in members:
        tensor = member.tensor
        is_loose = member.kind == "attribute"
        if is_loose and (id(tensor) in registered or not storages.storage_of(tensor)):
            continue
        if not (internals.is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None):
            info = _info(member)
            info._only_on = "cpu" if id(tensor) in offloaded else None
            yield info


def _warn_of_optimizer_state(parameters: Collection[int]) -> None:
    for optimizer in list(guards.optimizers):
        states = (state for key, state in optimizer.state.items() if id(key) in parameters)
        if any(getattr(each, "is_meta", False) for state in states for each in state.values()):
            guards.optimizers.discard(optimizer)
            warn(
                f"{type(optimizer).__name__} made its state while the model was deferred, so that "
                "state has no values and its first step will fail. Make the optimizer after "
                "materialize or load."
            )


def _role(module: nn.Module, leaf: str) -> str | None:
    for kind in type(module).__mro__:
        if kind in _LAYERS:
            return f"{_LAYERS[kind]}.{_PARTS.get(leaf, leaf)}"
    return None


def _info(member: Member) -> TensorInfo:
    (module, prefix, raw_prefix), leaf, tensor, kind, registered = member
    record, is_meta = _record(member), tensor.is_meta
    info = TensorInfo(
        name=prefix + leaf,
        tensor=tensor,
        spec=spec_of(tensor, prefix + leaf),
        kind=kind,
        persistent=registered and internals.is_persistent(module, leaf),
        role=_role(module, leaf),
        aliases=[raw_prefix + leaf] if raw_prefix != prefix else (),
        origin=record.origin if record else None,
        holder=(module, leaf, record),
    )
    if not is_meta:
        info.device = str(tensor.device)
        if record and record.mark:
            untouched = open_records(module).is_untouched(leaf, tensor)
            info.recipe = record.recipe if untouched else None
            info._allocated = "untouched" if untouched else "written"
    elif subclasses.is_opaque(tensor):
        info.recipe = Unknown(tensor.shape, tensor.dtype, subclasses.no_recipe(tensor))
    elif not internals.is_offloaded(module):
        info.recipe = recipe_of(record.whole if record else tensor)
    if not internals.is_dtensor(tensor):
        storage = storages.storage_of(tensor) if is_meta else None
        home = storage.home if storage else tensor.device
        info._home = None if home is CPU or home.type in ("cpu", "meta") else str(home)
    if info.spec.mesh:
        grid = hyper_parallel.grid_of(tensor, info.name)
        info.rank = (grid.rank or 0) if grid else tensor.device_mesh.get_rank()
        if internals.is_dtensor(tensor):
            info.device = info.device or hyper_parallel.device_type(tensor.device_mesh)
        else:  # hyper-parallel's hsdp leaves a plain parameter.
            info._is_saved_alone = info.recipe is None
        _check_local_shape(info, info.rank)
        # `DTensor.from_local` was given a weight that was built with its local shape.
        built = info.recipe.shape if info.recipe else None
        info.local = built != info.spec.shape and built == info.spec.local_shape(info.rank)
    elif info.recipe and internals.is_megatron_shard(module, tensor):
        # With its initialisation on the CPU, it cuts the shard from a draw of the whole.
        info._is_local_part = any(d.shape == tensor.shape for d in draws_in(info.recipe))
    return info


def _record(member: Member) -> TorchRecord | None:
    held, tensor = records_of(member.layer), internals.unwrapped(member.tensor)
    if not tensor.is_meta:  # An interrupted call has filled it, and it may own a shared draw.
        return held.records.get(member.leaf) if held else None
    if held:
        return held.hold(member.leaf, tensor)
    return record_of(tensor) if storages.has_storage(tensor) else None


def _check_local_shape(info: TensorInfo, rank: int) -> None:
    local, expected = internals.local_tensor(info.tensor), info.spec.local_shape(rank)
    if tuple(local.shape) != expected and (local.numel() or 0 not in expected):
        raise UsageError(
            f"Tensor {info.name!r} has the local shape {tuple(local.shape)}, but its placements "
            f"{info.tensor.placements} give rank {rank} the shape {expected}. Shard it evenly."
        )


def refuse_values_kept_elsewhere(info: TensorInfo) -> None:
    if info.tensor.is_meta and internals.is_offloaded(info.holder[0]):
        raise UsageError("is offloaded by accelerate. Load the model before it is dispatched.")
    if hasattr(info.tensor, "ds_tensor"):
        raise UsageError(
            "is partitioned by DeepSpeed's ZeRO-3, which keeps its values elsewhere. Load the "
            "model before deepspeed.initialize and outside zero.Init, or use its own loader."
        )


def install(info: TensorInfo, values: torch.Tensor) -> None:
    tensor = internals.unwrapped(info.tensor)
    if internals.is_dtensor(tensor):
        _give_local(tensor, values)
        return
    if not storages.has_storage(tensor):
        raise UsageError(
            f"Tensor {info.name!r} is a {type(tensor).__name__} with no plain storage, so it "
            "cannot be filled. Convert the model after materialize or load."
        )
    module, name, record = info.holder
    internals.restore_class(tensor)
    storage = storages.storage_of(tensor)
    if record and storage and len(storage.records) > 1 and tensor.is_meta:  # It may have views.
        record.was_in = tensor.untyped_storage(), storages.geometry_of(tensor)
    internals.become(tensor, storages.with_strides(values, tensor))
    _follow_inner(info.tensor, tensor)
    if isinstance(module, torch.jit.ScriptModule):  # It holds the tensor in C++, not its object.
        setattr(module, name, tensor)


def _give_local(dtensor: torch.Tensor, local: torch.Tensor) -> None:
    is_theirs = internals.is_hyper_dtensor(dtensor)
    (hyper_parallel.install if is_theirs else internals.become_dtensor)(dtensor, local)


def _follow_inner(wrapper: torch.Tensor, inner: torch.Tensor) -> None:
    """A transparent wrapper has a shape, dtype and device of its own."""
    if wrapper is not inner:
        internals.become(wrapper, internals.rewrapped(wrapper, inner))


def set_recipe(info: TensorInfo, recipe: Recipe) -> None:
    """Give a deferred tensor, or a real buffer, another recipe and that one's dtype."""
    (module, name, record), tensor = info.holder, internals.unwrapped(info.tensor)
    if record is None or not (record.mark or internals.is_dtensor(tensor)):
        record = open_records(module).hold(name, tensor)
    whole, dtype = record.whole, torch_dtype(recipe.dtype)
    storage = storages.storage_of(whole)
    if storage and whole.is_meta and whole.dtype == dtype:
        records.notice_missed_writes(whole)
        storage.lent = None
        storages.write(whole, storage, recipe)
    else:
        internals.become(whole, torch.empty_like(whole, dtype=dtype, device=META))
        records.give(whole, recipe).records.append(weakref.ref(record))
        record.version = internals.version_of(whole)
        guards.guard(whole)
        _follow_inner(info.tensor, tensor)
    if internals.is_dtensor(tensor) and tensor.is_meta and tensor.dtype != dtype:
        local = torch.empty_like(internals.local_tensor(tensor), dtype=dtype)
        _give_local(tensor, local)
        records.link(guards.guard(tensor), whole)


def finish(model: nn.Module) -> None:
    """Leave no trace in a model that is whole, and let views share their memory again."""
    places, members = walk(HOST, model)
    kept = [(place, held) for place in places if (held := records_of(place.layer))]
    for member in members:
        waits = member.tensor.is_meta and not internals.is_offloaded(member.layer)
        if waits and member.kind != "attribute" and records_of(member.layer):
            return
    aliases = (
        Alias(prefix + name, record.whole, *record.was_in, internals.is_persistent(module, name))
        for (module, prefix, _), held in kept
        for name, record in held.records.items()
        if record.was_in
    )
    with torch.no_grad():
        share_memory(_Memory(), aliases)
    for place in places:
        close_records(place.layer)
        ownership.release(HOST, place.layer)
        hyper_parallel.adopt_shards(place.layer)
        if isinstance(place.layer, nn.RNNBase):
            place.layer.flatten_parameters()  # It does nothing unless cuDNN runs the layer.


class _Memory:
    def view(self, base: torch.Tensor, geometry: Geometry) -> torch.Tensor | None:
        shape, strides, offset = geometry
        if not base.is_contiguous():
            return None
        return base.data.as_strided(shape, strides, base.storage_offset() + offset)

    def values(self, tensor: torch.Tensor) -> Array:
        return as_array(tensor)

    def assign(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        tensor.data.copy_(source)

    def rebind(self, tensor: torch.Tensor, view: torch.Tensor) -> None:
        tensor.data = view
