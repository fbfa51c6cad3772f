"""Paddle's layouts as ours: those of `shard_tensor`, and the markers of fleet's parallel layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle.distributed as dist

from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.core.layout.specs import DealtShard, Placement
from hyperinit.platforms.paddle import internals
from hyperinit.plugins import UsageError


def layout_of(
    tensor: Any, name: str | None = None, layer: Any = None
) -> tuple[TensorSpec, int | None]:
    """A tensor's global spec, and this process's rank if that has a mesh."""
    shape = list(tensor.shape)
    if tensor.is_dist():
        spec = spec_from(shape, tensor.dtype, tensor.process_mesh, tensor.placements, name)
        return spec, dist.get_rank()
    if (group := _fleet_group(tensor, layer)) is None:
        return TensorSpec(shape, tensor.dtype, name=name), None
    shape[tensor.split_axis] *= group.nranks
    spec = TensorSpec(shape, tensor.dtype, Mesh(mp=group.nranks), Shard(tensor.split_axis), name)
    return spec, group.rank


def is_held_here(tensor: Any) -> bool:
    """False for a tensor whose mesh is another pipeline stage's."""
    return not tensor.is_dist() or dist.get_rank() in tensor.process_mesh.process_ids


def _fleet_group(tensor: Any, layer: Any) -> Any:
    marks = vars(tensor)
    if not marks.get("is_distributed") or marks.get("split_axis") is None:
        return None
    return getattr(layer, "model_parallel_group", None) or internals.model_parallel_group()


def spec_from(
    shape: Sequence[int], dtype: Any, mesh: Any, placements: Sequence[Any], name: str | None
) -> TensorSpec:
    ours = mesh_from(mesh)
    # Paddle takes too few placements, and `shard_layer` gives too many.
    placements = [*placements, *[dist.Replicate()] * len(ours.shape)][: len(ours.shape)]
    options = [internals.shard_options(each) if each.is_shard() else {} for each in placements]
    order = sorted(range(len(options)), key=lambda axis: options[axis].get("shard_order", 0))
    converted = [
        _placement(*each, shape) for each in zip(placements, options, ours.shape, strict=True)
    ]
    dims = [each.dim for each in converted if isinstance(each, Shard)]
    split_order = order if len(set(dims)) < len(dims) else None
    return TensorSpec(shape, dtype, ours, converted, name, split_order=split_order)


def _placement(
    placement: Any, options: dict[str, int], ranks: int, shape: Sequence[int]
) -> Placement:
    if not placement.is_shard():
        return Partial() if placement.is_partial() else Replicate()
    dim, pieces = options["dim"], options.get("split_factor", 1)
    if pieces > 1 and shape[dim] % (pieces * ranks):
        return DealtShard(dim, -(-shape[dim] // (pieces * ranks)))
    return Shard(dim, [shape[dim] // pieces] * pieces if pieces > 1 else None)


def mesh_from(mesh: Any) -> Mesh:
    return Mesh.from_ranks(np.reshape(mesh.process_ids, mesh.shape), mesh.dim_names)


def paddle_mesh(mesh: Mesh) -> Any:
    return dist.ProcessMesh(np.reshape(mesh.ranks, mesh.shape).tolist(), list(mesh.names))


def paddle_placement(placement: Placement) -> Any:
    if not isinstance(placement, Shard):
        return dist.Partial() if isinstance(placement, Partial) else dist.Replicate()
    if len(set(placement.segments or ())) > 1:
        raise UsageError(f"Paddle has no placement like {placement}: it needs equal segments.")
    return dist.Shard(placement.dim, split_factor=len(placement.segments or [0]))


def paddle_placements(spec: TensorSpec) -> list[Any]:
    placements = spec.placements or ()
    converted = [paddle_placement(placement) for placement in placements]
    for axis, placement in enumerate(placements):
        if isinstance(placement, DealtShard) and spec.mesh:
            rounds = -(-spec.shape[placement.dim] // (placement.run * spec.mesh.shape[axis]))
            converted[axis] = dist.Shard(placement.dim, split_factor=rounds)
        rivals = [other for other in spec.split_order if placements[other] == placement]
        if isinstance(placement, Shard) and rivals != sorted(rivals):
            converted[axis] = dist.Shard(placement.dim, shard_order=rivals.index(axis))
    return converted


def check_placements(tensor: Any, placements: Sequence[Any]) -> None:
    """Paddle would crash the process."""
    for placement in placements:
        if placement.is_shard() and not 0 <= placement.get_dim() < tensor.ndim:
            raise UsageError(
                f"Tensor {tensor.name!r} has {tensor.ndim} dimensions, so Paddle cannot place it "
                f"by {placement}. Count dimensions from 0."
            )
