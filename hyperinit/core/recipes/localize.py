"""Turns a recipe that was recorded with local shapes into one rank's part of the global one."""

from __future__ import annotations

from typing import TypeAlias

from hyperinit.core.errors import RecipeError
from hyperinit.core.layout.specs import Shard, TensorSpec, held_spans, splits
from hyperinit.core.recipes.base import Mosaic, Recipe, Reshape, View
from hyperinit.core.recipes.joining import cut
from hyperinit.core.recipes.kinds import Cast, Draw, Pointwise

# For the dimensions of a recipe that are split: which dimension of the tensor each one is.
_SplitDims: TypeAlias = dict[int, int]


def localize(recipe: Recipe, spec: TensorSpec, rank: int) -> Recipe:
    """Grow each draw to its global shape, and keep the rank's part. All else stays as recorded."""
    held = held_spans(spec, rank)
    blocks: dict[int, tuple[int, int]] = {}
    segments: dict[int, set[int]] = {}
    for placement, part, parts in splits(spec, rank):
        if isinstance(placement, Shard) and parts > 1:
            block, count = blocks.get(placement.dim, (0, 1))
            blocks[placement.dim] = (block * parts + part, count * parts)
            segments.setdefault(placement.dim, set()).update(placement.segments or ())

    def grown(draw: Draw, dims: _SplitDims) -> Recipe:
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

    def visit(step: Recipe, dims: _SplitDims) -> Recipe:
        if not step.random or not dims:
            return step
        match step:
            case Draw(fixed_key=None):
                return grown(step, dims)
            case Reshape(base=Draw(portable=True, fixed_key=None) as draw) if not callable(
                draw.rule
            ):
                return grown(draw.resized(step.shape), dims)
            case Cast():
                return Cast(visit(step.base, dims), step.dtype)
            case Pointwise():
                return Pointwise(step.operation, *(visit(each, dims) for each in step.inputs))
            case Mosaic():
                return step.map(lambda piece: visit(piece, dims))
            case View():
                moved = {n: axis.dim for n, axis in enumerate(step.axes) if axis.dim in dims}
                # A dimension of size 1 that the base lacks is one expert of several, say.
                repeated = all(step.shape[dim] > 1 for dim in dims if dim not in moved.values())
                uncut = all(step.base.shape[n] == step.shape[dim] for n, dim in moved.items())
                if repeated and uncut:
                    base = visit(step.base, {n: dims[dim] for n, dim in moved.items()})
                    return base.view(step.shape, step.axes)
        raise unknown_global_form(spec.name)

    return visit(recipe, {dim: dim for dim in blocks})


def unknown_global_form(name: str | None) -> RecipeError:
    return RecipeError(
        f"Tensor {name!r} was built with its local shape by code whose global form is unknown, or "
        "which read its random values. Build it with its global shape, or fill all of it with one "
        "standard initialiser."
    )
