"""Reads how a parameter is sharded: from ``hsdp_init_index``, ``layout`` or ``Cell.shard``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from mindspore import Parameter, communication

from hyperinit import Mesh, Replicate, Shard, TensorSpec
from hyperinit.core.layout import boxes
from hyperinit.core.layout.specs import Placement, as_int
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Mosaic, Reshape, View
from hyperinit.core.recipes.kinds import Cast
from hyperinit.platforms.mindspore.recorder import label
from hyperinit.platforms.mindspore.records import record_of
from hyperinit.plugins import Constant, Draw, Pointwise, Recipe, Replay, Sampler, UsageError

_GLOBAL_SHAPE = "_hyperinit_global_shape"
_VIRTUAL_AXIS = "interleaved_parallel"


def spec_of(tensor: Any, shape: Sequence[int]) -> TensorSpec:
    """A tensor's global shape and layout, given the shape that it has or is about to have."""
    layout = _layout_of(tensor) if block_index(tensor) is None else None
    if layout is None:
        return TensorSpec(shape, tensor.dtype)
    mesh, splits = _arrangement(layout, len(shape), label(tensor))
    placements: list[Placement] = [Replicate()] * len(mesh.shape)
    for dim, axes in enumerate(splits):
        for axis in axes:
            placements[axis] = Shard(dim)
    if is_sliced(tensor):
        parts = [math.prod(mesh.shape[axis] for axis in axes) for axes in splits]
        even = [size * count for size, count in zip(shape, parts, strict=True)]
        shape = vars(tensor).get(_GLOBAL_SHAPE, even)
    order = [axis for axes in splits for axis in axes]
    nested = any(axes != sorted(axes) for axes in splits)
    order += [axis for axis in range(len(mesh.shape)) if axis not in order]
    return TensorSpec(shape, tensor.dtype, mesh, placements, split_order=order if nested else None)


def is_sliced(tensor: Any) -> bool:
    """Whether a tensor with a layout holds a rank's slice, rather than all of its values."""
    marked = _GLOBAL_SHAPE in vars(tensor) or getattr(tensor, "sliced", False)
    return marked and not tensor.has_init and not record_of(tensor)


def mark_sliced(tensor: Any, spec: TensorSpec) -> None:
    if spec.mesh and block_index(tensor) is None:
        vars(tensor)[_GLOBAL_SHAPE] = spec.shape
        tensor.sliced = True


def _layout_of(tensor: Any) -> Mapping[str, Any] | None:
    if (layout := getattr(tensor, "layout", None)) is not None:
        return _as_mapping(layout, label(tensor))
    if not isinstance(tensor, Parameter):
        return None
    info = tensor.param_info
    if info.device_matrix:
        return {key: getattr(info, key) for key in ("device_matrix", "tensor_map", "alias_name")}
    if not (cuts := info.param_strategy):
        return None
    ranks = communication.get_group_size() if communication.GlobalComm.INITED else math.prod(cuts)
    if math.prod(cuts) not in (1, ranks):
        raise UsageError(
            f"{label(tensor)} has the strategy {tuple(cuts)}, which does not say which of {ranks} "
            "ranks are replicas. Give it a Layout."
        )
    tensor_map = range(len(cuts))[::-1]
    return {"device_matrix": cuts, "tensor_map": tensor_map} if math.prod(cuts) > 1 else None


def _as_mapping(layout: Any, what: str) -> Mapping[str, Any]:
    if hasattr(layout, "mesh_shape") and getattr(layout, "tensor_map", None) is not None:
        optional = {key: getattr(layout, key, None) for key in ("alias_name", "rank_list")}
        return {"device_matrix": layout.mesh_shape, "tensor_map": layout.tensor_map, **optional}
    try:
        mapping: Mapping[str, Any] = layout.to_dict()
    except (AttributeError, ValueError) as error:
        raise UsageError(
            f"{what} has the layout {layout!r}, which maps no dimensions. Give it a called "
            'Layout, as in Layout((2,), ("tp",))("tp", "None"), or an object with mesh_shape and '
            "tensor_map."
        ) from error
    return mapping


def _arrangement(layout: Mapping[str, Any], ndim: int, what: str) -> tuple[Mesh, list[list[int]]]:
    """The mesh, and for each dimension the axes that split it, outermost first."""
    sizes, tensor_map = list(layout["device_matrix"]), list(layout["tensor_map"])
    names, ranks = list(layout.get("alias_name") or ()), layout.get("rank_list")
    entries = [entry if isinstance(entry, list | tuple) else [entry] for entry in tensor_map]
    used = [axis for entry in entries for axis in entry if axis != -1]
    distinct = len(set(used)) == len(used) and all(axis in range(len(sizes)) for axis in used)
    if len(entries) != ndim or not distinct:
        raise UsageError(
            f"{what} has {ndim} dimensions on a mesh of shape {tuple(sizes)}, which the tensor_map "
            f"{tuple(tensor_map)} does not fit. It needs -1 or unused axes for each dimension."
        )
    # MindSpore counts mesh axes from the right.
    splits = [[len(sizes) - 1 - axis for axis in entry if axis != -1] for entry in entries]
    if _VIRTUAL_AXIS in names:  # The last axis then divides a rank's work, not the ranks.
        del sizes[-1], names[-1]
        splits = [[axis for axis in axes if axis < len(sizes)] for axes in splits]
        ranks = ranks and ranks[: math.prod(sizes)]
    if ranks is None:
        ranks = range(math.prod(sizes))
    return _mesh(tuple(ranks), tuple(sizes), tuple(names)), splits


@cache
def _mesh(ranks: tuple[int, ...], sizes: tuple[int, ...], names: tuple[str, ...]) -> Mesh:
    return Mesh.from_ranks(np.reshape(ranks, sizes), names)


def block_index(tensor: Any) -> int | None:
    index = getattr(tensor, "hsdp_init_index", None)
    if index is None or not tensor.shape:
        return None
    if (index := as_int(index, f"{label(tensor)}'s hsdp_init_index")) < 0:
        raise UsageError(f"{label(tensor)}'s hsdp_init_index cannot be negative: {index}.")
    return index


def as_block(recipe: Recipe, index: int) -> tuple[TensorSpec, Recipe]:
    """A layout whose rank ``index`` holds that block along dimension 0, and its global recipe.

    The number of blocks is unknown, and no value depends on it. The other blocks are left zero.
    """
    count, rows = max(index + 1, 2), recipe.shape[0]
    spec = TensorSpec((count * rows, *recipe.shape[1:]), recipe.dtype, Mesh(hsdp=count), Shard(0))
    region = (range(index * rows, (index + 1) * rows), *boxes.whole(recipe.shape[1:]))

    @cache
    def moved(source: Recipe) -> Recipe:
        match source:
            case Draw(fixed_key=None) if source.shape:
                return _block_of_draw(source, index)
            case Cast():
                return Cast(moved(source.base), source.dtype)
            case Pointwise():
                return Pointwise(source.operation, *map(moved, source.inputs))
            case Mosaic():
                return source.map(moved)
            case View():
                return moved(source.base).view(source.shape, source.axes)
            case Reshape():
                return moved(source.base).reshape(source.shape)
            case Replay():
                inputs = list(map(moved, source.inputs))
                return Replay(source.shape, source.dtype, source.name, source.run, inputs)
        return source

    return spec, Constant(spec.shape, recipe.dtype, 0).overwrite(region, moved(recipe))


def _block_of_draw(draw: Draw, index: int) -> Recipe:
    """With the distribution, and so the fans, of the block's own shape."""
    (rows, *rest), distribution = draw.shape, draw.distribution
    if isinstance(distribution, Sampler):
        sample = distribution.sample
        distribution = Sampler(
            distribution.name,
            lambda shape, seed: sample(shape, derive_key(seed, "", index).seed if index else seed),
        )
        skipped = 0
    else:
        skipped = index * rows
    longer = Draw((skipped + rows, *rest), draw.dtype, distribution)
    longer.serial = draw.serial
    return longer.window((range(skipped, skipped + rows), *map(range, rest)))
