"""Turns a recipe that was recorded with local shapes into one rank's part of the global one."""

from __future__ import annotations

from typing import TypeAlias

from hyperinit.core.errors import RecipeError
from hyperinit.core.joining import cut
from hyperinit.core.layout import Shard, TensorSpec, held_spans, splits
from hyperinit.core.recipes import Cast, Draw, Pointwise
from hyperinit.core.sources import Mosaic, Reshape, Source, View

# For the dimensions of a source that are split: which dimension of the tensor each one is.
_SplitDims: TypeAlias = dict[int, int]


def localize(recipe: Source, spec: TensorSpec, rank: int) -> Source:
    """Grow each draw to its global shape, and keep the rank's part. All else stays as recorded."""
    held = held_spans(spec, rank)
    blocks: dict[int, tuple[int, int]] = {}
    segments: dict[int, set[int]] = {}
    for placement, part, parts in splits(spec, rank):
        if isinstance(placement, Shard) and parts > 1:
            block, count = blocks.get(placement.dim, (0, 1))
            blocks[placement.dim] = (block * parts + part, count * parts)
            segments.setdefault(placement.dim, set()).update(placement.segments or ())

    def grown(draw: Draw, dims: _SplitDims) -> Source:
        shape, spans = list(draw.shape), [[range(size)] for size in draw.shape]
        for dim, split in dims.items():
            size, (block, count) = draw.shape[dim], blocks[split]
            if size == recipe.shape[split]:
                shape[dim], spans[dim] = spec.shape[split], held[split]
            elif size * count in segments[split]:  # It was drawn on its own.
                shape[dim], spans[dim] = size * count, [range(block * size, (block + 1) * size)]
            else:
                raise unknown_global_form(spec.name)
        return cut(draw.resized(tuple(shape)), spans)

    def visit(source: Source, dims: _SplitDims) -> Source:
        if not source.random or not dims:
            return source
        match source:
            case Draw(fixed_key=None):
                return grown(source, dims)
            case Reshape(base=Draw(portable=True, fixed_key=None) as draw) if not callable(
                draw.rule
            ):
                return grown(draw.resized(source.shape), dims)
            case Cast():
                return Cast(visit(source.base, dims), source.dtype)
            case Pointwise():
                return Pointwise(source.operation, *(visit(each, dims) for each in source.inputs))
            case Mosaic():
                return source.map(lambda piece: visit(piece, dims))
            case View():
                moved = {n: axis.dim for n, axis in enumerate(source.axes) if axis.dim in dims}
                # A dimension of size 1 that the base lacks is one expert of several, say.
                repeated = all(source.shape[dim] > 1 for dim in dims if dim not in moved.values())
                uncut = all(source.base.shape[n] == source.shape[dim] for n, dim in moved.items())
                if repeated and uncut:
                    base = visit(source.base, {n: dims[dim] for n, dim in moved.items()})
                    return base.view(source.shape, source.axes)
        raise unknown_global_form(spec.name)

    return visit(recipe, {dim: dim for dim in blocks})


def unknown_global_form(name: str | None) -> RecipeError:
    return RecipeError(
        f"Tensor {name!r} was built with its local shape by code whose global form is unknown, or "
        "which read its random values. Build it with its global shape, or fill all of it with one "
        "standard initialiser."
    )
