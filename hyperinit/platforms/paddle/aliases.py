"""Lets tensors that were views of one storage share their memory again, once they are filled."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle

from hyperinit.core.errors import warn
from hyperinit.platforms.paddle import arrays, internals, records
from hyperinit.platforms.paddle.modules import Held
from hyperinit.platforms.paddle.records import Memory
from hyperinit.platforms.paddle.views import View


class _Alias(NamedTuple):
    held: Held
    view: View


def note_filled(tensor: Any) -> None:
    """Remember where a deferred tensor lay, before it gets its values."""
    if not tensor.is_dist() and (record := records.record_of(tensor)):
        vars(tensor)[records.FILLED] = record.memory, record.view or View.of(tensor)


def share_memory(model_tensors: Iterable[Held]) -> None:
    """Checkpoints may have filled the persistent tensors, so their values win."""
    memories: dict[Memory, list[_Alias]] = {}
    for held in sorted(model_tensors, key=lambda held: not held.persistent):
        memory, view = vars(held.tensor).pop(records.FILLED, (None, None))
        if memory and view.shape == tuple(held.tensor.shape) and view.dtype == memory.recipe.dtype:
            memories.setdefault(memory, []).append(_Alias(held, view))
    for memory, aliases in memories.items():
        whole = (math.prod(memory.recipe.shape),)
        base = next((each for each in aliases if each.view.geometry.is_all_of(whole)), None)
        if base and len(aliases) > 1:
            _join([alias for alias in aliases if alias is not base], base.held)


def _join(aliases: list[_Alias], base: Held) -> None:
    whole, dtype = base.tensor.detach(), View.of(base.tensor).dtype
    parts = [(held, view._replace(dtype=dtype).of_tensor(whole)) for held, view in aliases]
    for held, part in parts:
        if held.persistent and not base.persistent:
            paddle.assign(held.tensor.detach().astype(part.dtype), part)
    for held, part in parts:
        if held.tensor.dtype != part.dtype:
            if not held.persistent:
                paddle.assign(part.astype(held.tensor.dtype), held.tensor.detach())
        elif not held.persistent or _bits(held.tensor) == _bits(part):
            internals.replace_storage(held.tensor, part)
        else:
            warn(
                f"{held.name!r} and {base.name!r} were built on the same memory, but have been "
                "given different values. They no longer share it."
            )


def _bits(tensor: Any) -> bytes:
    return arrays.to_array(tensor).tobytes()
