"""Lets tensors that plain construction keeps in one memory share it after the fill.

A *twin* is a cell's attribute that is all of one of its parameters, as ``Embedding.init_tensor``
is. Filling it would put the whole weight on every rank, so it follows the parameter instead.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Tensor, nn

from hyperinit.core.recipes.kinds import Cast
from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.mindspore import deferred, internals
from hyperinit.platforms.mindspore.arrays import local_tensor, to_array
from hyperinit.platforms.mindspore.records import recipe_of, record_of, was_consumed
from hyperinit.plugins import Recipe


def find_twins(layer: Any) -> None:
    for name, value in internals.attributes(layer):
        consumed = isinstance(value, Tensor) and was_consumed(value)
        record = record_of(value)
        for leaf, parameter in internals.parameters(layer).items() if consumed or record else ():
            theirs = record_of(parameter)
            if theirs and theirs.recipe is recipe_of(value):
                if not record:  # The parameter was made from this result of ``initializer``.
                    vars(layer)[name] = parameter.data
                    record = deferred.record(vars(layer)[name])
                if theirs.storage is record.storage:  # A copy has the same recipe too.
                    record.twin = record.twin or leaf


def is_twin(layer: Any, value: Any) -> bool:
    """It is one no longer once its parameter has been given other memory, except by a cast."""
    record = record_of(value)
    if not record or (parameter := internals.parameters(layer).get(record.twin or "")) is None:
        return False
    if isinstance(layer, nn.Embedding):  # Nothing reads its ``init_tensor``.
        return True
    theirs = record_of(local_tensor(parameter))
    return theirs is not None and _uncast(theirs.recipe) is _uncast(record.recipe)


def _uncast(recipe: Recipe) -> Recipe:
    return _uncast(recipe.base) if isinstance(recipe, Cast) else recipe


def join_twins(layer: Any) -> None:
    for _, value in internals.attributes(layer):
        record = record_of(value)
        parameter = internals.parameters(layer).get(record.twin or "") if record else None
        if parameter is not None and not parameter.has_init:
            deferred.release(value, local_tensor(parameter))


def view_of(base: Any, geometry: Geometry) -> Any:
    if geometry.shape == base.shape and geometry.is_all_of(base.shape):
        return base
    return internals.as_strided(base.data, *geometry)


class RealMemory:
    """How filled tensors come to share their memory again."""

    view = staticmethod(view_of)
    values = staticmethod(to_array)
    rebind = staticmethod(internals.set_memory)

    def assign(self, tensor: Any, source: Any) -> None:
        # A float32 view of a weight that was filled in half precision keeps its own digits.
        theirs = to_array(source)
        if not np.array_equal(to_array(tensor).astype(theirs.dtype), theirs):
            tensor.data.copy_(source.data.astype(tensor.dtype))
