"""Records writes to deferred tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from hyperinit.core.recipes.indexing import is_basic, write_index
from hyperinit.core.recipes.kinds import unknown_in
from hyperinit.platforms.mindspore import replay
from hyperinit.platforms.mindspore.innermost import recording
from hyperinit.platforms.mindspore.records import (
    Record,
    record_of,
    same_draws,
    values_now,
    weight_recipe_of,
)
from hyperinit.plugins import Constant, Recipe, Unknown, Values

_WRITTEN_OUTSIDE = (
    "was written outside any block, where writes cannot be recorded. Repeat the write inside "
    "`with hyperinit.init_empty_weights():`, or make it after materialize."
)


def changing(record: Record) -> Record:
    """Tell the recording of a storage that may come from an earlier block."""
    if current := recording():
        current.note_storage(record.storage)
    return record


def write(record: Record, change: Callable[[Recipe], Recipe], *operands: Any) -> None:
    """Change a tensor in place, and with it all that share its storage."""
    if recording():
        changing(record).write(change(record.recipe))
        record.storage.derived |= replay.holds_parameter(operands)
    else:
        whole = Record(record.storage)
        whole.write(Unknown(whole.recipe.shape, whole.recipe.dtype, _WRITTEN_OUTSIDE))


def replacement(old: Record, value: Any) -> Record:
    """A tensor's record once it has been given ``value``'s memory, as by ``set_data``."""
    given = record_of(value)
    new = given.alias() if given else Record.of(weight_recipe_of(value))
    # Outside a block, a new draw would get no owner.
    if recording() or unknown_in(new.recipe) or same_draws(new.recipe, old.recipe):
        return new
    return Record.of(Unknown(value.shape, value.dtype, _WRITTEN_OUTSIDE))


def as_recipe(value: Any, like: Recipe) -> Recipe:
    """A tensor, number or list that is written to a tensor."""
    if isinstance(value, Tensor):
        return weight_recipe_of(value)
    if isinstance(value, bool | int | float):
        return Constant((), like.dtype, value)
    return Values(np.array(value))


def set_item(record: Record, index: Any, value: Any) -> None:
    def change(old: Recipe) -> Recipe:
        patch = as_recipe(value, old)
        if is_basic(basic := plain_index(index)):
            return write_index(old, basic, patch)
        if _is_list_of_rows(basic) and len(patch.shape) < len(old.shape):
            for row in basic:
                old = write_index(old, row, patch)
            return old
        return replay.replay_write("__setitem__", _set_item, old, (index, value), {})

    write(record, change, value)


def _set_item(tensor: Any, index: Any, value: Any) -> Any:
    tensor[index] = value
    return tensor


def _is_list_of_rows(index: Any) -> bool:
    """Few enough to be kept as regions."""
    return isinstance(index, list) and len(index) <= 64 and all(type(row) is int for row in index)


def plain_index(index: Any) -> Any:
    """An index with Python's integers for scalar integer tensors."""
    if isinstance(index, tuple):
        return tuple(map(plain_index, index))
    if isinstance(index, slice):
        return slice(*map(plain_index, (index.start, index.stop, index.step)))
    if isinstance(index, Tensor) and not index.shape and "Int" in str(index.dtype):
        return values_now(weight_recipe_of(index)).item()
    return index
