"""hyper-parallel's ``hsdp``, which leaves each rank one block of a parameter's rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from hyperinit.core.errors import warn
from hyperinit.core.layout.specs import as_int
from hyperinit.core.random.stream import derive_key
from hyperinit.core.recipes.base import Mosaic, Reshape, View
from hyperinit.core.recipes.kinds import Cast
from hyperinit.platforms.mindspore.errors import label
from hyperinit.platforms.mindspore.records import pending_recipe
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


def warn_if_uncounted(tensor: Any) -> None:
    if block_index(tensor) is None or getattr(tensor, "hsdp_effective_shard_size", None):
        return
    if (recipe := pending_recipe(tensor)) and recipe.shape == tensor.shape:
        warn(
            f"{label(tensor)} has an hsdp_init_index, but its number of blocks is unknown, and so "
            "is its whole shape. Set its hsdp_effective_shard_size to that number."
        )


def recipe_of_block(recipe: Recipe, index: int, count: int) -> Recipe:
    """A recipe that has a block's shape, with the random numbers of block ``index``."""

    @cache
    def moved(source: Recipe) -> Recipe:
        match source:
            case Draw(fixed_key=None) if source.shape:
                return _block_of_draw(source, index, count)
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
            case Replay(inputs=()):  # a pattern, such as Identity
                return Replay(source.shape, source.dtype, source.name, _by_own_shape(source.run))
            case Replay():
                inputs = list(map(moved, source.inputs))
                return Replay(source.shape, source.dtype, source.name, source.run, inputs)
        return source

    return moved(recipe)


def _by_own_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    """It warns when the values are computed, since a load has no use for them."""

    def warning(*args: Any) -> Any:
        warn(
            "A block of hsdp was initialised by its own shape, so its fan-out or pattern is not "
            "the whole weight's. For the weights of the unsplit model, build that under "
            "hyperinit.init_empty_weights(), and then shard it."
        )
        return function(*args)

    return warning


class _DrawWithOwnFans(Draw):
    fill = _by_own_shape(Draw.fill)


def _block_of_draw(draw: Draw, index: int, count: int) -> Recipe:
    """With the distribution, and so the fans, of the block's own shape."""
    (rows, *rest), distribution, skipped = draw.shape, draw.distribution, 0
    if isinstance(distribution, Sampler):
        sample = _by_own_shape(distribution.sample)
        distribution = Sampler(
            distribution.name,
            lambda shape, seed: sample(shape, derive_key(seed, "", index).seed if index else seed),
        )
    else:
        skipped = index * rows
    same_fans = draw.resized((count * rows, *rest)).distribution == draw.distribution
    kind = Draw if same_fans else _DrawWithOwnFans
    longer = kind((skipped + rows, *rest), draw.dtype, distribution)
    longer.serial = draw.serial
    return longer.window((range(skipped, skipped + rows), *map(range, rest)))
