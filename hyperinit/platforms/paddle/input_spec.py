"""The description of a distributed input, for Paddle's static graphs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle
import paddle.distributed as dist

from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.core.errors import UsageTypeError
from hyperinit.platforms.paddle import arrays, internals, layouts
from hyperinit.plugins import UsageError


class DistributedInputSpec(internals.DistributedInputSpec):
    """An input's shape and dtype, and how it lies on a mesh. Paddle takes it for its own.

    Args:
        shape: The global shape. ``None`` or -1 is a size that varies.
        mesh: Paddle's ``ProcessMesh``, which is copied, or a `hyperinit.Mesh`.
        placements: Paddle's or hyperinit's, by mesh axis. Axes without one are replicated.
        local_shape: The default is this rank's part, or the first rank's if it is not in the mesh.
    """

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: Any = "float32",
        name: str | None = None,
        stop_gradient: bool = False,
        mesh: Any = None,
        placements: Sequence[Any] | None = None,
        local_shape: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(shape, list | tuple) or not all(isinstance(n, int | None) for n in shape):
            raise UsageTypeError(f"An input's shape is a list of integers or None, not {shape!r}.")
        # Not Paddle's distributed constructor, which needs a mesh and drops placements.
        dtype = arrays.paddle_dtype(arrays.numpy_dtype(dtype))
        paddle.static.InputSpec.__init__(self, list(shape), dtype, name, stop_gradient)
        if mesh is None and placements:
            raise UsageError(f"Input {name!r} has placements but no mesh.")
        self.mesh = None if mesh is None else _own_mesh(mesh)
        self.placements = None if mesh is None else self._fitted(placements or ())
        self.local_shape = self._local_shape() if local_shape is None else list(local_shape)
        if len(self.local_shape) != len(self.shape):
            raise UsageError(f"Input {name!r} has shape {self.shape}, so not local {local_shape}.")

    @classmethod
    def from_dtensor(
        cls, dtensor: Any, name: str | None = None, shape: Sequence[int | None] | None = None
    ) -> DistributedInputSpec:
        """The spec of a distributed tensor. ``shape`` replaces its own, to let a size vary."""
        if not isinstance(dtensor, paddle.Tensor) or not dtensor.is_dist():
            raise UsageError(f"from_dtensor needs a tensor from shard_tensor, not {dtensor!r}.")
        local = internals.local_shape(dtensor) if shape is None else None
        shape = list(dtensor.shape) if shape is None else shape
        mesh, placements = dtensor.process_mesh, internals.placements_of(dtensor)
        return cls(shape, dtensor.dtype, name, dtensor.stop_gradient, mesh, placements, local)

    @classmethod
    def from_spec(cls, spec: TensorSpec) -> DistributedInputSpec:
        """The input that a `hyperinit.TensorSpec` describes."""
        if not isinstance(spec, TensorSpec):
            raise UsageTypeError(f"from_spec needs a hyperinit.TensorSpec, not {spec!r}.")
        placements = layouts.paddle_placements(spec)
        return cls(spec.shape, spec.dtype, spec.name, mesh=spec.mesh, placements=placements)

    def to_spec(self) -> TensorSpec:
        """The same as a `hyperinit.TensorSpec`, which needs every size."""
        if -1 in self.shape:
            raise UsageError(f"Input {self.name!r} has shape {self.shape}. Give all its sizes.")
        return self._spec()

    @property
    def dims_mapping(self) -> list[int]:
        """For each dimension, the mesh axis that splits it first, or -1."""
        return list(self._spec().dims_mapping)

    def batch(self, batch_size: Any) -> DistributedInputSpec:
        """Add a first dimension, which is not split."""
        super().batch(batch_size)
        return self._shifted(1, [self.shape[0], *self.local_shape])

    def unbatch(self) -> DistributedInputSpec:
        """Drop the first dimension."""
        super().unbatch()
        return self._shifted(-1, self.local_shape[1:])

    def _shifted(self, by: int, local_shape: list[int]) -> DistributedInputSpec:
        self.local_shape = local_shape
        for axis, placement in enumerate(self.placements or ()):
            if placement.is_shard() and self.placements:
                dim = placement.get_dim() + by
                self.placements[axis] = _moved(placement, dim) if dim >= 0 else dist.Replicate()
        return self

    def _spec(self) -> TensorSpec:
        shape = [max(size, 0) for size in self.shape]
        if self.mesh is None or self.placements is None:
            return TensorSpec(shape, self.dtype, name=self.name)
        return layouts.spec_from(shape, self.dtype, self.mesh, self.placements, self.name)

    def _fitted(self, placements: Sequence[Any]) -> list[Any]:
        """One of Paddle's placements per mesh axis, with dimensions counted from 0."""
        axes, rank = len(self.mesh.shape), len(self.shape)  # type: ignore[union-attr]
        listed = list(placements) if isinstance(placements, list | tuple) else [placements]
        fitted = []
        for each in listed + [Replicate()] * (axes - len(listed)):
            if isinstance(each, Shard | Replicate | Partial):
                each = layouts.paddle_placement(each)
            if not isinstance(each, dist.Placement):
                raise UsageTypeError(f"Input {self.name!r} needs placements, not {each!r}.")
            if each.is_shard() and not -rank <= each.get_dim() < rank:
                raise UsageError(f"Input {self.name!r} has shape {self.shape}, so not {each}.")
            fitted.append(_moved(each, each.get_dim() % rank) if each.is_shard() else each)
        if not all(each.is_replicated() for each in fitted[axes:]):
            raise UsageError(f"Input {self.name!r} has {axes} mesh axes, so not {placements}.")
        return fitted[:axes]

    def _local_shape(self) -> list[int]:
        spec, rank = self._spec(), dist.get_rank()
        if spec.mesh and rank not in spec.mesh.ranks:
            rank = spec.mesh.ranks[0]
        pairs = zip(self.shape, spec.local_shape(rank), strict=True)
        return [-1 if size == -1 else local for size, local in pairs]

    def _identity(self) -> tuple[object, ...]:
        reductions = tuple(str(each) for each in self.placements or () if each.is_partial())
        layout = replace(self._spec(), name=None)
        ranks = layout.mesh and tuple(layout.mesh.ranks)
        return tuple(self.shape), layout, ranks, reductions, self.stop_gradient

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DistributedInputSpec):
            return False
        return (self.name, self._identity()) == (other.name, other._identity())

    def __hash__(self) -> int:
        return hash(self._identity())

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedInputSpec:
        twin = copy.copy(self)
        twin.mesh = self.mesh and _own_mesh(self.mesh)
        twin.placements, twin.local_shape = copy.copy(self.placements), list(self.local_shape)
        return twin

    def __repr__(self) -> str:
        return (
            f"{paddle.static.InputSpec.__repr__(self)[:-1]}, mesh={self._spec().mesh}, "
            f"placements={self.placements}, local_shape={self.local_shape})"
        )


def _own_mesh(mesh: Any) -> Any:
    if not isinstance(mesh, Mesh | internals.ProcessMesh):
        raise UsageTypeError(f"A mesh is Paddle's ProcessMesh or a hyperinit.Mesh, not {mesh!r}.")
    return layouts.paddle_mesh(mesh if isinstance(mesh, Mesh) else layouts.mesh_from(mesh))


def _moved(shard: Any, dim: int) -> Any:
    return dist.Shard(**{**internals.shard_options(shard), "dim": dim})
