"""Reads how a parameter is sharded: by a layout, by hyper-parallel's ``hsdp``, or by both."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from mindspore import Parameter, communication

from hyperinit import TensorSpec
from hyperinit.core.errors import warn
from hyperinit.core.layout.specs import held_spans
from hyperinit.core.layout.tensor_maps import Grid, block_grid, layout_grid
from hyperinit.core.recipes.kinds import draws_in
from hyperinit.platforms.mindspore import hsdp, internals
from hyperinit.platforms.mindspore.arrays import local_tensor
from hyperinit.platforms.mindspore.errors import label
from hyperinit.platforms.mindspore.ranks import process_rank
from hyperinit.platforms.mindspore.records import pending_recipe, record_of
from hyperinit.plugins import Constant, Recipe, UsageError

_GLOBAL_SHAPE = "_hyperinit_global_shape"  # of a tensor that was filled with a slice


class Part(NamedTuple):
    """What `TensorInfo` says of the part of a tensor that this rank holds."""

    spec: TensorSpec
    rank: int | None = None
    recipe: Recipe | None = None
    local: bool = False


def spec_of(tensor: Any) -> TensorSpec:
    """Unlike `part_of`, this shows the layout of a real tensor that has not been sliced."""
    spec = part_of(tensor).spec
    if hsdp.block_index(tensor) is not None:
        record = record_of(tensor)
        counted = hsdp.block_count(tensor, record.recipe.shape if record else None) > 1
        return spec if counted or not tensor.has_init else TensorSpec(tensor.shape, tensor.dtype)
    grid = None if spec.mesh else _grid_of(tensor)
    return grid.spec(spec.shape, spec.dtype) if grid else spec


def part_of(tensor: Any) -> Part:
    if (local := local_tensor(tensor)) is not tensor:
        return _part_of_dtensor(tensor, local)
    recipe = pending_recipe(tensor)
    whole = recipe.shape if recipe else vars(tensor).get(_GLOBAL_SHAPE)
    index, count = hsdp.block_index(tensor), hsdp.block_count(tensor, whole)
    if recipe and index is not None and recipe.shape == tensor.shape:
        # If the number of blocks is unknown, any that includes this one gives the same values.
        count = count if count > 1 else max(index + 1, 2)
        grid = block_grid(len(recipe.shape), index, count)
        return _among_zeros(grid, hsdp.recipe_of_block(recipe, index, count))
    if count > 1:
        grid = block_grid(
            len(tensor.shape), (process_rank() or 0) % count if index is None else index, count
        )
        return Part(grid.spec(whole or grid.grown(tensor.shape), tensor.dtype), grid.rank, recipe)
    layout = _grid_of(tensor) if index is None else None
    if layout and (whole or getattr(tensor, "sliced", False)):
        spec = layout.spec(whole or layout.grown(tensor.shape), tensor.dtype)
        return Part(spec, layout.rank, recipe)
    return Part(TensorSpec((recipe or tensor).shape, tensor.dtype), None, recipe)


def _part_of_dtensor(tensor: Any, local: Any) -> Part:
    if (grid := _grid_of(tensor)) is None:
        raise UsageError(f"{label(tensor)} is a DTensor without a layout.")
    count = hsdp.block_count(tensor)
    grid = grid.with_blocks(count)
    spec = grid.spec(grid.grown(local.shape), local.dtype)
    recipe = pending_recipe(local, spec.shape)
    fits = recipe is None or recipe.shape in (spec.shape, local.shape)
    if not fits or (count == 1 and tuple(tensor.shape) != spec.shape):
        raise UsageError(
            f"{label(tensor)} has the shape {(recipe or tensor).shape}, which parts of shape "
            f"{local.shape} on {grid.mesh} do not make. A DTensor must be split evenly."
        )
    if recipe is None or recipe.shape == spec.shape:
        return Part(spec, grid.rank, recipe)
    if recipe.random and all(draw.shape == spec.shape for draw in draws_in(recipe)):
        return _among_zeros(grid, recipe)  # The engine has cut it out, as distribute_tensor does.
    return Part(spec, grid.rank, recipe, local=True)


def _among_zeros(grid: Grid, recipe: Recipe) -> Part:
    """For a recipe that is this rank's part already. The rest is never read."""
    spec = grid.spec(grid.grown(recipe.shape), recipe.dtype)
    region = tuple(runs[0] if runs else range(0) for runs in held_spans(spec, grid.rank or 0))
    return Part(spec, grid.rank, Constant(spec.shape, spec.dtype, 0).overwrite(region, recipe))


def mark_sliced(tensor: Any, spec: TensorSpec) -> None:
    if spec_of(tensor).mesh:
        vars(tensor)[_GLOBAL_SHAPE], tensor.sliced = spec.shape, True


def warn_if_an_operator_splits(layer: Any, tensor: Any) -> None:
    """For a weight that is filled whole. Only the compiler knows which operand it will be."""
    for operator in internals.operators(layer) if len(tensor.shape) > 1 else ():
        weight = slice(1) if operator.name.startswith(("Gather", "Embedding")) else slice(1, 2)
        strategies, layouts = (
            operator.attrs.get(k, ())[weight] for k in ("in_strategy", "in_layout")
        )
        cuts = [count != 1 for strategy in strategies for count in strategy]
        cuts += [a != -1 for each in layouts if isinstance(each, dict) for a in each["tensor_map"]]
        if any(cuts):
            warn(
                f"{type(layer).__name__}'s operator {operator.name} has a shard strategy, but its "
                "weight has no layout, so every rank gets all of it. Give the parameter a layout "
                "that matches the strategy."
            )


def _grid_of(tensor: Any) -> Grid | None:
    if (layout := _layout_of(tensor)) is None:
        return None
    return layout_grid(layout, len(tensor.shape), process_rank(), label(tensor))


def _layout_of(tensor: Any) -> Any:
    if (layout := getattr(tensor, "layout", None)) is not None:
        return layout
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
