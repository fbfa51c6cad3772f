"""Lets tensors that were views of one storage share their memory again, once they are filled."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from hyperinit.core.dtypes import Array, as_dtype, is_floating
from hyperinit.core.errors import warn
from hyperinit.core.recipes.strided import Geometry


class Alias(NamedTuple):
    """A filled tensor, and where it lay while it was deferred."""

    name: str
    tensor: Any
    storage: Hashable
    geometry: Geometry
    persistent: bool  # A checkpoint may have filled it, so its values win.


class Memory(Protocol):
    """How a framework handles real tensors, without gradients."""

    def view(self, base: Any, geometry: Geometry, /) -> Any:
        """A view of a tensor's row-major elements, or ``None`` if the framework can make none."""

    def values(self, tensor: Any, /) -> Array: ...

    def assign(self, tensor: Any, source: Any, /) -> None:
        """Copy values into a tensor, casting them."""

    def rebind(self, tensor: Any, view: Any, /) -> None:
        """Let a tensor use the memory of a view."""


def share_memory(memory: Memory, aliases: Iterable[Alias]) -> None:
    """Join the tensors of each storage to one that covers them all. Shards stay on their own."""
    storages: dict[Hashable, dict[int, Alias]] = {}
    for alias in aliases:
        if tuple(alias.tensor.shape) == alias.geometry.shape:
            storages.setdefault(alias.storage, {}).setdefault(id(alias.tensor), alias)
    for by_tensor in (each for each in storages.values() if len(each) > 1):
        group = sorted(by_tensor.values(), key=lambda alias: not alias.persistent)
        size = max(alias.geometry.size for alias in group)
        if base := next((each for each in group if each.geometry.is_all_of((size,))), None):
            _join(memory, base, [each for each in group if each is not base and _fits(each, base)])


def _fits(alias: Alias, base: Alias) -> bool:
    own, theirs = as_dtype(alias.tensor.dtype), as_dtype(base.tensor.dtype)
    alike = own == theirs or (is_floating(own) and is_floating(theirs))
    return alike and alias.geometry.end <= base.geometry.size


def _join(memory: Memory, base: Alias, aliases: list[Alias]) -> None:
    views = ((alias, memory.view(base.tensor, alias.geometry)) for alias in aliases)
    parts = [(alias, part) for alias, part in views if part is not None]
    for alias, part in parts:
        if alias.persistent and not base.persistent:
            memory.assign(part, alias.tensor)
    for alias, part in parts:
        if alias.tensor.dtype != part.dtype:
            if not alias.persistent:
                memory.assign(alias.tensor, part)
        elif not alias.persistent or _bits(memory, alias.tensor) == _bits(memory, part):
            memory.rebind(alias.tensor, part)
        else:
            warn(
                f"{alias.name!r} and {base.name!r} were built on the same memory, but have been "
                "given different values. They no longer share it."
            )


def _bits(memory: Memory, tensor: Any) -> bytes:
    return memory.values(tensor).tobytes()
