"""Lets tensors that plain construction keeps in one memory share it after the fill.

A *twin* is a cell's attribute that is all of one of its parameters, as ``Embedding.init_tensor``
is. Filling it would put the whole weight on every rank, so it follows the parameter instead.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from mindspore import Tensor

from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.mindspore import deferred, internals
from hyperinit.platforms.mindspore.arrays import local_tensor, to_array
from hyperinit.platforms.mindspore.records import recipe_of, record_of, was_consumed
from hyperinit.recording.aliases import Alias, share_memory

_PLACE = "_hyperinit_place"  # where a tensor lay, from its install until the fill is finished


def find_twins(layer: Any) -> None:
    for name, value in internals.attributes(layer):
        consumed = isinstance(value, Tensor) and was_consumed(value)
        if consumed and not record_of(value):
            value = vars(layer)[name] = deferred.new_tensor(recipe_of(value))
        if (record := record_of(value)) and record.twin is None:
            for leaf, parameter in internals.parameters(layer).items():
                theirs = record_of(parameter)
                # A copy has the same recipe too, but memory of its own.
                shares = theirs and (consumed or theirs.storage is record.storage)
                if theirs and shares and theirs.recipe is record.recipe:
                    record.twin, record.storage.kept = leaf, True


def twin_of(layer: Any, value: Any) -> Any:
    """The parameter that an attribute follows, or ``None``."""
    record = record_of(value)
    return internals.parameters(layer).get(record.twin) if record and record.twin else None


def join_twins(layer: Any) -> None:
    for _, value in internals.attributes(layer):
        parameter = twin_of(layer, value)
        if parameter is not None and not parameter.has_init:
            deferred.release(value, local_tensor(parameter))


def note_place(tensor: Any) -> None:
    if record := record_of(tensor):
        vars(tensor)[_PLACE] = record.storage.identity, record.geometry


def awaits_sharing(tensor: Any) -> bool:
    return _PLACE in vars(tensor)


def join_views(tensors: Iterable[tuple[str, Any, bool]]) -> None:
    """Takes each tensor's name, the tensor, and whether it is persistent."""
    found = []
    for name, tensor, persistent in tensors:
        if place := vars(tensor).pop(_PLACE, None):
            found.append(Alias(name, tensor, place[0], place[1], persistent))
    share_memory(_Memory(), found)


def view_of(base: Any, geometry: Geometry) -> Any:
    if geometry.shape == base.shape and geometry.is_all_of(base.shape):
        return base
    return internals.as_strided(base.data, *geometry)


class _Memory:
    view = staticmethod(view_of)
    values = staticmethod(to_array)
    rebind = staticmethod(internals.set_memory)

    def assign(self, tensor: Any, source: Any) -> None:
        # A float32 view of a weight that was filled in half precision keeps its own digits.
        theirs = to_array(source)
        if not np.array_equal(to_array(tensor).astype(theirs.dtype), theirs):
            tensor.data.copy_(source.data.astype(tensor.dtype))
