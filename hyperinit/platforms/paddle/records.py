"""A deferred tensor is one without storage that carries a `Record`.

The record stands in the tensor's init function, because Paddle hands that on to copies and shards.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any

import paddle

from hyperinit.platforms.paddle import arrays, internals
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Origin, Recipe, RecipeError, as_dtype, cast

# An attribute that tells where a filled tensor lay, until `materialize` or `load` finishes.
FILLED = "_hyperinit_filled"


@dataclass(eq=False, slots=True)
class Memory:
    """What would be in the storage that a tensor shares with its views."""

    recipe: Recipe


@dataclass(eq=False, slots=True)
class Record:
    memory: Memory
    view: View | None = None
    waits: bool = False  # It is a parameter, or comes from one.
    is_buffer: bool = False  # It is deferred because the block included buffers.
    origin: Origin | None = None
    root: weakref.ref[Any] | None = None  # the model that it was built in

    @property
    def recipe(self) -> Recipe:
        return self.view.read(self.memory.recipe) if self.view else self.memory.recipe

    def write(self, patch: Recipe) -> None:
        self.memory.recipe = self.view.write(self.memory.recipe, patch) if self.view else patch

    def copy(self) -> Record:
        return replace(self, memory=Memory(self.recipe), view=None)

    def __call__(self, tensor: Any, block: object = None) -> None:
        if not internals.has_storage(tensor):
            raise RecipeError(
                f"Tensor {tensor.name!r} was deferred by hyperinit, so initialize() cannot fill "
                "it. Call hyperinit.materialize(model) or hyperinit.load(model, checkpoint) first."
            )


def record_of(tensor: Any) -> Record | None:
    record = internals.init_function(tensor)
    if not isinstance(record, Record):
        return None
    dtype = as_dtype(tensor.dtype)
    if dtype != (record.view or record.memory.recipe).dtype:  # It was cast outside a block.
        record.memory, record.view = Memory(cast(record.recipe, dtype)), None
    return record


def attach(tensor: Any, memory: Memory, view: View | None = None) -> Record:
    """Defer a tensor, or point a deferred one at other memory. Its other views keep the old."""
    record = internals.init_function(tensor)
    if not isinstance(record, Record):
        record = Record(memory, waits=isinstance(tensor, internals.Parameter))
        internals.set_init_function(tensor, record)
    record.memory = memory
    record.view = None if view is None or view.is_all_of(memory.recipe) else view
    shown = view or memory.recipe
    unchanged = (tuple(tensor.shape), as_dtype(tensor.dtype)) == (shown.shape, shown.dtype)
    if internals.has_storage(tensor) or not unchanged:
        blank = internals.without_storage(shown.shape, arrays.paddle_dtype(shown.dtype))
        internals.replace_storage(tensor, laid_out_like(tensor, blank))
    return record


def restore_shape(tensor: Any, shard: Any) -> None:
    """Paddle shrinks a tensor without storage to the shard that it cuts from it."""
    shrunk = not internals.has_storage(tensor) and tuple(tensor.shape) == internals.local_shape(
        shard
    )
    if shrunk and (record := record_of(tensor)):
        attach(tensor, record.memory, record.view)


def deferred(memory: Memory, view: View | None = None, *, waits: bool = False) -> Any:
    """A new deferred tensor."""
    shown = view or memory.recipe
    tensor = internals.without_storage(shown.shape, arrays.paddle_dtype(shown.dtype))
    attach(tensor, memory, view).waits = waits
    return tensor


def laid_out_like(model: Any, whole: Any) -> Any:
    if not model.is_dist():
        return whole
    placements = internals.placements_of(model)
    return paddle.Tensor(whole, process_mesh=model.process_mesh, placements=placements)


# The real tensors that were made in a block, each with those that share its storage. Only these
# can still be deferred later: the views of any other are unknown, and would miss the write.
_relatives: dict[int, list[weakref.ref[Any]]] = {}


def note_real(tensor: Any, viewed: Any = None) -> None:
    """Note a tensor that was made in a block, perhaps as a view of another."""
    key = id(tensor)
    relatives = [] if viewed is None else _relatives.get(id(viewed))
    if relatives is None or tensor.is_dist():
        _relatives.pop(key, None)
    elif _relatives.get(key) is not relatives:
        relatives[:] = [each for each in relatives if each() is not None]
        relatives.append(weakref.ref(tensor, lambda _: _relatives.pop(key, None)))
        _relatives[key] = relatives


def is_noted(tensor: Any) -> bool:
    return id(tensor) in _relatives


def defer_real(tensor: Any) -> list[Any]:
    """Defer a real tensor that was made in a block, with its views. Return them all, or none."""
    if not is_noted(tensor) or not internals.has_storage(tensor):
        return []
    living = [each for reference in _relatives[id(tensor)] if (each := reference()) is not None]
    sharing = [each for each in living if internals.share_storage(each, tensor)]
    views = [View.of(each) if len(sharing) > 1 else None for each in sharing]
    whole = _all_storage(tensor, sharing) if len(sharing) > 1 else tensor
    memory = Memory(arrays.recipe_of_values(arrays.to_array(whole)))
    for each, view in zip(sharing, views, strict=True):
        _relatives.pop(id(each), None)
        attach(each, memory, view).waits = False
    return sharing


def _all_storage(tensor: Any, sharing: list[Any]) -> Any:
    size = internals.storage_bytes(tensor) // tensor.element_size()
    covering = (each for each in sharing if View.of(each).geometry.is_all_of((size,)))
    return next(covering, tensor.as_strided([size], [1], 0))
