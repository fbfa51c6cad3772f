"""Meshes, placements, and the arithmetic of which rank holds what."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperinit.core.dtypes import DType, as_dtype
from hyperinit.core.errors import UsageError, UsageTypeError
from hyperinit.core.layout.boxes import Shape, row_major_strides


def as_int(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageTypeError(f"{what} must be an integer, not {value!r}.")
    return operator.index(value)


class Mesh:
    """Ranks arranged along named axes and counted row-major: ``Mesh(dp=2, tp=4)``."""

    def __init__(self, /, **axes: int) -> None:
        self.names = tuple(axes)
        self.shape = tuple(as_int(size, f"Mesh axis {name!r}") for name, size in axes.items())
        if not axes or min(self.shape) < 1:
            raise UsageError(f"A mesh needs axes of size 1 or more, as in Mesh(tp=4), not {axes}.")
        self.size = math.prod(self.shape)
        self.ranks: Sequence[int] = range(self.size)

    @classmethod
    def from_ranks(cls, ranks: Any, names: Sequence[str] | None = None) -> Mesh:
        """The mesh of an engine, from its nested list of process ranks."""
        grid = np.asarray(ranks)
        names = names or [f"axis{axis}" for axis in range(grid.ndim)]
        if len(set(names)) != grid.ndim or np.unique(grid).size != grid.size:
            raise UsageError(
                f"A mesh needs distinct ranks and one name per axis: {ranks}, {names}."
            )
        mesh = cls(**dict(zip(names, grid.shape, strict=True)))
        if not np.array_equal(grid.ravel(), np.arange(grid.size)):
            mesh.ranks = tuple(grid.ravel().tolist())
        return mesh

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """The rank's index along each axis."""
        rank = as_int(rank, "A rank")
        if rank not in self.ranks:
            raise UsageError(f"Rank {rank} is outside {self}, which has {self.size} ranks.")
        index, strides = self.ranks.index(rank), row_major_strides(self.shape)
        return tuple(index // step % size for step, size in zip(strides, self.shape, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.names, self.shape))

    def __repr__(self) -> str:
        if isinstance(self.ranks, range):
            return f"Mesh({', '.join(map('{}={}'.format, self.names, self.shape))})"
        return f"Mesh.from_ranks({np.reshape(self.ranks, self.shape).tolist()}, {self.names})"


class Placement:
    """How a tensor lies along one mesh axis."""


@dataclass(frozen=True, init=False, repr=False)
class Shard(Placement):
    """Split a dimension along a mesh axis, as ``torch.chunk`` does.

    ``segments`` gives the global sizes of the pieces of a fused dimension. Each is split on its
    own, and a rank's parts are joined.
    """

    dim: int
    segments: tuple[int, ...] | None

    def __init__(self, dim: int, segments: Sequence[int] | None = None) -> None:
        if segments is not None:
            segments = _sizes(segments, "Shard's segments")
        vars(self).update(dim=as_int(dim, "Shard's dim"), segments=segments)

    def __repr__(self) -> str:
        segments = "" if self.segments is None else f", segments={self.segments}"
        return f"Shard({self.dim}{segments})"


@dataclass(frozen=True, init=False, repr=False)
class DealtShard(Shard):
    """Runs of ``run`` indices go to the ranks in turn. Unlike segments, the last may be short."""

    run: int

    def __init__(self, dim: int, run: int) -> None:
        super().__init__(dim)
        vars(self).update(run=run)

    def __repr__(self) -> str:
        return f"Shard({self.dim}, in runs of {self.run})"


@dataclass(frozen=True, init=False, repr=False)
class StridedShard(Shard):
    """Like segments, but these are ``pieces`` chunks of what earlier axes have left to the rank."""

    pieces: int

    def __init__(self, dim: int, pieces: int) -> None:
        super().__init__(dim)
        vars(self).update(pieces=pieces)

    def __repr__(self) -> str:
        return f"Shard({self.dim}, in {self.pieces} pieces)"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along a mesh axis holds the same values."""


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is a reduction over a mesh axis. It can be described, but not filled."""


def as_placements(placements: object, mesh: Mesh, what: str) -> tuple[Placement, ...]:
    """Check that there is one placement per mesh axis."""
    if not isinstance(mesh, Mesh):
        raise UsageTypeError(f"{what} needs a hyperinit.Mesh, not {mesh!r}.")
    listed = tuple(placements) if isinstance(placements, list | tuple) else (placements,)
    if not all(isinstance(placement, Placement) for placement in listed):
        raise UsageTypeError(
            f"{what} needs hyperinit's Shard(dim), Replicate() or Partial(), not {placements!r}."
        )
    if len(listed) != len(mesh.shape):
        raise UsageError(f"{what} needs one placement per axis of {mesh}, not {placements!r}.")
    return listed


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A tensor's global shape and dtype, and how it lies on a mesh.

    Mesh axes that share a dimension split it left to right, unless ``split_order`` lists the
    axes in another order. FSDP2 over tensor parallelism does that.
    """

    shape: Shape
    dtype: DType
    mesh: Mesh | None
    placements: tuple[Placement, ...] | None
    name: str | None
    split_order: tuple[int, ...]

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        mesh: Mesh | None = None,
        placements: Placement | Sequence[Placement] | None = None,
        name: str | None = None,
        *,
        split_order: Sequence[int] | None = None,
    ) -> None:
        what = f"Tensor {name!r}" if name else "A tensor"
        shape = _sizes(shape, f"{what}'s shape")
        axes: tuple[int, ...] = ()
        if mesh is not None:
            if placements is None and isinstance(mesh, Mesh):
                placements = [Replicate()] * len(mesh.shape)
            placements = as_placements(placements, mesh, what)
            placements = tuple(_fitted(placement, shape, what) for placement in placements)
            axes = tuple(range(len(placements)))
        elif placements is not None:
            raise UsageError(f"{what} has placements but no mesh.")
        if split_order and tuple(sorted(split_order)) != axes:
            raise UsageError(f"{what}'s split_order must list each mesh axis once: {split_order}.")
        vars(self).update(
            shape=shape,
            dtype=as_dtype(dtype),
            mesh=mesh,
            placements=placements,
            name=name,
            split_order=tuple(split_order or axes),
        )

    def _as(self, dtype: DType) -> TensorSpec:
        """With another dtype, which unlike ``replace`` checks nothing again."""
        twin = object.__new__(TensorSpec)
        vars(twin).update(vars(self), dtype=dtype)
        return twin

    def local_shape(self, rank: int) -> Shape:
        """The shape of the rank's shard."""
        return tuple(sum(map(len, spans)) for spans in held_spans(self, rank))

    def boxes(self, rank: int) -> list[tuple[slice, ...]]:
        """The regions of the global tensor that the rank holds, each usable as an index."""
        return [
            tuple(slice(span.start, span.stop) for span in box)
            for box in itertools.product(*held_spans(self, rank))
        ]

    def slice_index(self, rank: int) -> int:
        """A number that is equal for replicas, and differs otherwise."""
        index = 0
        for placement, part, parts in splits(self, rank):
            if not isinstance(placement, Replicate):
                index = index * parts + part
        return index

    @property
    def dims_mapping(self) -> tuple[int, ...]:
        """For each dimension, the mesh axis that splits it first, or -1."""
        mapping = [-1] * len(self.shape)
        for axis in reversed(self.split_order):
            if self.placements and isinstance(placement := self.placements[axis], Shard):
                mapping[placement.dim] = axis
        return tuple(mapping)

    def __repr__(self) -> str:
        fields = [str(self.shape), repr(self.dtype.name)]
        if self.mesh:
            fields += [repr(self.mesh), repr(self.placements)]
        if self.name:
            fields.append(f"name={self.name!r}")
        if list(self.split_order) != sorted(self.split_order):
            fields.append(f"split_order={self.split_order}")
        return f"TensorSpec({', '.join(fields)})"


def _sizes(sizes: Sequence[int], what: str) -> Shape:
    try:
        checked = tuple(map(operator.index, sizes))
    except TypeError:
        raise UsageTypeError(f"{what} must be a sequence of integers, not {sizes!r}.") from None
    if checked and min(checked) < 0:
        raise UsageError(f"{what} cannot hold a negative size: {checked}.")
    return checked


def _fitted(placement: Placement, shape: Shape, what: str) -> Placement:
    if not isinstance(placement, Shard):
        return placement
    if not -len(shape) <= placement.dim < len(shape):
        raise UsageError(f"{what} has shape {shape}, so {placement}'s dimension is out of range.")
    size = shape[placement.dim]
    if placement.segments is not None and sum(placement.segments) != size:
        raise UsageError(f"{what} has shape {shape}, so {placement} must add up to {size}.")
    if isinstance(placement, DealtShard):
        return DealtShard(placement.dim % len(shape), placement.run)
    if isinstance(placement, StridedShard):
        return StridedShard(placement.dim % len(shape), placement.pieces)
    return Shard(placement.dim % len(shape), placement.segments)


def splits(spec: TensorSpec, rank: int) -> Iterator[tuple[Placement, int, int]]:
    """Each placement in the order applied, with the rank's part and the number of parts."""
    if spec.mesh and spec.placements:
        coordinates = spec.mesh.coordinates(rank)
        for axis in spec.split_order:
            yield spec.placements[axis], coordinates[axis], spec.mesh.shape[axis]


def held_spans(spec: TensorSpec, rank: int) -> list[list[range]]:
    """For each dimension, the runs of indices that the rank holds. None of them is empty."""
    held = [[range(size)] if size else [] for size in spec.shape]
    for placement, part, parts in splits(spec, rank):
        if isinstance(placement, DealtShard):
            spans, run = held[placement.dim], placement.run
            starts = range(part * run, sum(map(len, spans)), parts * run)
            held[placement.dim] = [each for at in starts for each in _stretch(spans, at, run)]
        elif isinstance(placement, StridedShard):
            spans, count = held[placement.dim], placement.pieces
            pieces = (_chunk(spans, piece, count) for piece in range(count))
            held[placement.dim] = [run for piece in pieces for run in _chunk(piece, part, parts)]
        elif isinstance(placement, Shard):
            dim, kept, start = placement.dim, [], 0
            for size in placement.segments or (spec.shape[dim],):
                inside = [range(max(s.start, start), min(s.stop, start + size)) for s in held[dim]]
                kept += _chunk(inside, part, parts)
                start += size
            held[dim] = kept
    return held


def joined_spans(spec: TensorSpec, ranks: Sequence[int]) -> list[list[range]]:
    """For each dimension, the runs of indices that any of the ranks holds."""
    if len(ranks) == 1:
        return held_spans(spec, ranks[0])
    joined: list[list[range]] = []
    for held in zip(*(held_spans(spec, rank) for rank in ranks), strict=True):
        runs: list[range] = []
        for span in sorted(itertools.chain(*held), key=lambda span: span.start):
            if runs and span.start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(span.stop, runs[-1].stop))
            else:
                runs.append(span)
        joined.append(runs)
    return joined


def _chunk(spans: list[range], part: int, parts: int) -> list[range]:
    """One of ``torch.chunk``'s parts of the spans laid end to end."""
    size = -(-sum(map(len, spans)) // parts)
    return _stretch(spans, part * size, size)


def _stretch(spans: list[range], start: int, size: int) -> list[range]:
    """Up to ``size`` indices from ``start`` on, of the spans laid end to end."""
    chunk = []
    for span in spans:
        if piece := span[max(start, 0) : max(start + size, 0)]:
            chunk.append(piece)
        start -= len(span)
    return chunk
