"""hyper-parallel's ``hsdp``, which leaves each rank one block of a parameter's rows."""

from __future__ import annotations

from functools import cache
from typing import Any

from hyperinit.core.layout.specs import as_int
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Mosaic, Reshape, View
from hyperinit.core.recipes.kinds import Cast
from hyperinit.platforms.mindspore.errors import label
from hyperinit.plugins import Draw, Pointwise, Recipe, Replay, Sampler, UsageError


def block_index(tensor: Any) -> int | None:
    """``hsdp`` sets this on parameters that wait for their values, and users may too."""
    index = getattr(tensor, "hsdp_init_index", None)
    if index is None or not tensor.shape:
        return None
    if (index := as_int(index, f"{label(tensor)}'s hsdp_init_index")) < 0:
        raise UsageError(f"{label(tensor)}'s hsdp_init_index cannot be negative: {index}.")
    return index


def block_count(tensor: Any, whole: tuple[int, ...] | None = None) -> int:
    """How many blocks there are, from the engine or the uncut shape. It is 1 if neither tells."""
    if count := getattr(tensor, "hsdp_effective_shard_size", None):
        return int(count)
    is_cut = whole and block_index(tensor) is not None and whole != tensor.shape
    return whole[0] // max(tensor.shape[0], 1) if whole and is_cut else 1


def recipe_of_block(recipe: Recipe, index: int) -> Recipe:
    """A recipe that has a block's shape, with the random numbers of block ``index``."""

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

    return moved(recipe)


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
