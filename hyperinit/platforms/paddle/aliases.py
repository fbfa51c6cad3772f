"""Lets tensors that were views of one storage share their memory again, once they are filled."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle

from hyperinit.core.errors import warn
from hyperinit.platforms.paddle import arrays, internals, records
from hyperinit.platforms.paddle.modules import Member
from hyperinit.platforms.paddle.records import Memory
from hyperinit.platforms.paddle.views import View


class _Alias(NamedTuple):
    member: Member
    view: View


def note_filled(tensor: Any) -> None:
    """Remember where a deferred tensor lay, before it gets its values."""
    if not tensor.is_dist() and (record := records.record_of(tensor)):
        vars(tensor)[records.FILLED] = record.memory, record.view or View.of(tensor)


def share_memory(model_tensors: Iterable[Member]) -> None:
    """Checkpoints may have filled the persistent tensors, so their values win."""
    memories: dict[Memory, list[_Alias]] = {}
    for member in sorted(model_tensors, key=lambda member: not member.persistent):
        memory, view = vars(member.tensor).pop(records.FILLED, (None, None))
        if (
            memory
            and view.shape == tuple(member.tensor.shape)
            and view.dtype == memory.recipe.dtype
        ):
            memories.setdefault(memory, []).append(_Alias(member, view))
    for memory, aliases in memories.items():
        whole = (math.prod(memory.recipe.shape),)
        base = next((each for each in aliases if each.view.geometry.is_all_of(whole)), None)
        if base and len(aliases) > 1:
            _join([alias for alias in aliases if alias is not base], base.member)


def _join(aliases: list[_Alias], base: Member) -> None:
    whole, dtype = base.tensor.detach(), View.of(base.tensor).dtype
    parts = [(member, view._replace(dtype=dtype).of_tensor(whole)) for member, view in aliases]
    for member, part in parts:
        if member.persistent and not base.persistent:
            paddle.assign(member.tensor.detach().astype(part.dtype), part)
    for member, part in parts:
        if member.tensor.dtype != part.dtype:
            if not member.persistent:
                paddle.assign(part.astype(member.tensor.dtype), member.tensor.detach())
        elif not member.persistent or _bits(member.tensor) == _bits(part):
            internals.replace_storage(member.tensor, part)
        else:
            warn(
                f"{member.name!r} and {base.name!r} were built on the same memory, but have been "
                "given different values. They no longer share it."
            )


def _bits(tensor: Any) -> bytes:
    return arrays.to_array(tensor).tobytes()
