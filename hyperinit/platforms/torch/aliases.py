"""Lets tensors that were views of one storage share their memory again, once they are filled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from hyperinit.core.errors import warn
from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.torch.entries import Entry


class _View(NamedTuple):
    name: str
    tensor: torch.Tensor
    geometry: Geometry
    persistent: bool  # so it may have been loaded, and then its values must win


def share_memory(filled: Iterable[tuple[str, Entry, bool]]) -> None:
    """Takes each tensor's name and entry, and whether checkpoints hold it."""
    storages: dict[torch.UntypedStorage, dict[Entry, _View]] = {}
    for name, entry, persistent in filled:
        if entry.memory and tuple(entry.whole.shape) == entry.memory[1].shape:
            view = _View(name, entry.whole, entry.memory[1], persistent)
            storages.setdefault(entry.memory[0], {}).setdefault(entry, view)
    for by_entry in (each for each in storages.values() if len(each) > 1):
        views = sorted(by_entry.values(), key=lambda view: not view.persistent)
        size = max(view.tensor.numel() for view in views)
        covering = (v for v in views if v.geometry.is_all_of((size,)) and v.tensor.is_contiguous())
        if base := next(covering, None):
            for view in views:
                if view is not base:
                    _join(view, base, size)


def _join(view: _View, base: _View, size: int) -> None:
    shape, strides, offset = view.geometry
    if offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) >= size:
        return
    own = view.tensor.data
    part = base.tensor.data.as_strided(shape, strides, base.tensor.storage_offset() + offset)
    if own.dtype != part.dtype and not (own.is_floating_point() and part.is_floating_point()):
        return
    if not view.persistent:
        own.copy_(part)
    elif not base.persistent:
        part.copy_(own)
    elif own.dtype == part.dtype and not torch.equal(own, part):
        warn(
            f"{view.name!r} and {base.name!r} were built on the same memory, but have been given "
            "different values. They no longer share it."
        )
        return
    if own.dtype == part.dtype:
        view.tensor.data = part
