"""A deferred tensor is one without memory that carries a `Record`.

The record stands in the tensor's init function, because Paddle hands that on to its shards.
"""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import paddle

from hyperinit.core.errors import warn
from hyperinit.platforms.paddle import arrays, internals
from hyperinit.platforms.paddle.views import View
from hyperinit.plugins import Recipe, RecipeError, as_dtype, cast
from hyperinit.recording import records
from hyperinit.recording.blocks import Block, Recording
from hyperinit.recording.patching import Innermost

FILL_FIRST = "Call hyperinit.materialize(model) or hyperinit.load(model, checkpoint) first."

BLOCKS: Innermost[Block] = Innermost()
# Unlike the block, its recording stays current while our own code calls Paddle.
RECORDINGS: Innermost[Recording] = Innermost()


def outside_blocks() -> AbstractContextManager[None]:
    """Let Paddle behave as usual in this thread."""
    return BLOCKS.enter(None) if BLOCKS.current else nullcontext()


@dataclass(eq=False)
class Storage(records.Storage):
    place: Any = None  # where the model's code put it, if it said so


@dataclass(eq=False)
class Record(records.ViewRecord):
    storage: Storage
    view: View | None = None
    data: Any = None  # the tensor's ``data``, to notice when that is assigned to
    data_of: weakref.ref[Any] | None = None  # the tensor whose ``data`` this one is
    same_on_all_ranks: bool = False  # A broadcast would change nothing.

    @property
    def whole(self) -> Recipe:
        """The recipe of all of the storage."""
        return self._base()

    def __call__(self, tensor: Any, block: object = None) -> None:
        if not internals.has_memory(tensor):
            raise RecipeError(
                f"Tensor {tensor.name!r} was deferred by hyperinit, so initialize() cannot fill "
                f"it. {FILL_FIRST}"
            )


# By id, the real tensors that were made in a block. Only their views are all known.
_real: dict[int, tuple[weakref.ref[Any], Storage]] = {}


def record_of(tensor: Any) -> Record | None:
    """A deferred tensor's record, after catching up with what Paddle did outside a block."""
    function: object = internals.init_function(tensor)
    record: object = function and internals.unwrapped(function)
    if not isinstance(record, Record):
        return None
    if internals.has_memory(tensor):
        return record if record is function else None
    if record is not function:  # `shard_tensor` made it of a deferred tensor.
        return attach_copy(tensor, record)
    shown, dtype = record.view or record.whole, as_dtype(tensor.dtype)
    if dtype != shown.dtype:
        attach(tensor, cast(record.recipe, dtype))
    elif shown.shape != (0,) and not internals.is_same_data(tensor, record.data):  # That raises.
        attach(tensor, record.storage, record.view)
        warn(
            f"The data of the deferred tensor {tensor.name!r} was assigned to outside a block, "
            "which had no effect. Do that inside `with init_empty_weights():`."
        )
    elif tuple(tensor.shape) != shown.shape:  # `shard_tensor` shrank it to the shard's shape.
        attach(tensor, record.storage, record.view)
    return record


def storage_of(tensor: Any) -> Storage | None:
    record = record_of(tensor)
    return record.storage if record else _real.get(id(tensor), (None, None))[1]


def attach(tensor: Any, storage: Storage | Recipe, view: View | None = None) -> Record:
    """Defer a tensor on a storage, or on a new one with a recipe. Its old views stay behind."""
    new = isinstance(storage, Recipe)
    storage = Storage(storage) if isinstance(storage, Recipe) else storage
    record = internals.init_function(tensor)
    if isinstance(record, Record):
        _inherit(storage, record.storage)
    else:
        record = Record(storage)
        internals.set_init_function(tensor, record)
    record.storage = storage
    record.view = None if view is None or view.is_all_of(record.whole) else view
    shown = view or record.whole
    unchanged = (tuple(tensor.shape), as_dtype(tensor.dtype)) == (shown.shape, shown.dtype)
    with outside_blocks():
        if internals.has_memory(tensor) or not unchanged:
            blank = internals.without_memory(shown.shape, arrays.paddle_dtype(shown.dtype))
            internals.replace_data(tensor, laid_out_like(tensor, blank))
        record.data = internals.DATA.__get__(tensor)
    storage.tensors.append(weakref.ref(tensor))
    if RECORDINGS.current:
        RECORDINGS.current.note_storage(storage, new=new)
    return record


def _inherit(new: Storage, old: Storage) -> None:
    new.parameter |= old.parameter
    new.kept |= old.kept
    new.derived |= old.derived
    new.holder, new.place = new.holder or old.holder, new.place or old.place


def attach_copy(tensor: Any, original: Record) -> Record:
    """Make a tensor the copy of a deferred one: equal to it now, and independent from here on."""
    internals.set_init_function(tensor, None)
    record = attach(tensor, cast(original.recipe, as_dtype(tensor.dtype)))
    _inherit(record.storage, original.storage)
    record.origin, record.root = original.origin, original.root
    return record


def deferred(storage: Storage | Recipe, view: View | None = None) -> Any:
    """A new deferred tensor."""
    shown = view or (storage if isinstance(storage, Recipe) else storage.recipe)
    assert shown
    tensor = internals.without_memory(shown.shape, arrays.paddle_dtype(shown.dtype))
    attach(tensor, storage, view)
    return tensor


def write(tensor: Any, recipe: Recipe) -> None:
    """Overwrite a deferred tensor in place. With a new shape or dtype, it gets a new storage."""
    record = record_of(tensor)
    if record and (tuple(tensor.shape), as_dtype(tensor.dtype)) == (recipe.shape, recipe.dtype):
        record.write(recipe)
    else:
        attach(tensor, recipe)


def place_of(storage: Storage) -> Any:
    return storage.place or internals.default_place()


def laid_out_like(model: Any, whole: Any) -> Any:
    if not model.is_dist():
        return whole
    placements = internals.placements_of(model)
    return paddle.Tensor(whole, process_mesh=model.process_mesh, placements=placements)


def note_real(tensor: Any, viewed: Any = None) -> None:
    """Note a real tensor that a block has made, perhaps as a view of another."""
    assert RECORDINGS.current
    fresh = Storage(None, made_in=RECORDINGS.current.stamp)
    put_on(tensor, fresh if viewed is None else storage_of(viewed))


def put_on(tensor: Any, storage: Storage | None) -> None:
    """Say which storage a real tensor lies in. ``None`` is for one that no block has made."""
    key = id(tensor)
    if storage is None or tensor.is_dist():
        _real.pop(key, None)
    else:
        _real[key] = weakref.ref(tensor, lambda _: _real.pop(key, None)), storage
        storage.tensors.append(weakref.ref(tensor))


def take_memory(tensor: Any) -> Storage:
    """Defer a real tensor that was made in a block, with its views."""
    real = _real[id(tensor)][1]
    alive = {id(each): each for ref in real.tensors if (each := ref()) is not None}
    sharing = [each for each in alive.values() if internals.share_memory(each, tensor)]
    views = [View.of(each) if len(sharing) > 1 else None for each in sharing]
    whole = _all_memory(tensor, sharing) if len(sharing) > 1 else tensor
    storage = Storage(arrays.recipe_of_real(whole), made_in=real.made_in, place=tensor.place)
    storage.holder = real.holder
    for each, view in zip(sharing or [tensor], views or [None], strict=True):
        _real.pop(id(each), None)
        attach(each, storage, view)
    return storage


def _all_memory(tensor: Any, sharing: list[Any]) -> Any:
    size = internals.memory_bytes(tensor) // tensor.element_size()
    covering = [each for each in sharing if View.of(each).geometry.is_all_of((size,))]
    return covering[0] if covering else tensor.as_strided([size], [1], 0)
