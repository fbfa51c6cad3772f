"""Remembers where each filled tensor lay in its storage, until all of its model is filled."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.recipes.strided import Geometry
from hyperinit.recording.aliases import Alias, Memory, share_memory
from hyperinit.recording.members import Member

_PLACE = "_hyperinit_place"


def note_place(info: TensorInfo, storage: Hashable, geometry: Geometry) -> None:
    # Without the tensor, since the garbage collector cannot see a tensor's attributes.
    vars(info.tensor)[_PLACE] = Alias(info.name, None, storage, geometry, info.persistent)


def awaits_sharing(tensor: Any) -> bool:
    return _PLACE in vars(tensor)


def join_views(memory: Memory, members: Iterable[Member]) -> None:
    noted = [(each.tensor, vars(each.tensor).pop(_PLACE, None)) for each in members]
    share_memory(memory, (alias._replace(tensor=tensor) for tensor, alias in noted if alias))
