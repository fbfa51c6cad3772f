"""How deferred tensors and their layers behave outside a block, where Paddle is not patched.

Copies and casts keep their recipes. What Paddle would get silently wrong raises: without memory,
``numpy()`` is an empty array and ``item()`` is 0. Most guards stand on the objects themselves,
and go when those get their values.
"""

from __future__ import annotations

import copy
import math
import sys
import threading
import weakref
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import paddle

from hyperinit.platforms.paddle import arrays, internals, operands, records
from hyperinit.platforms.paddle.records import BLOCKS, FILL_FIRST, Record
from hyperinit.plugins import RecipeError, Unknown, cast

_TAKEN_OUTSIDE = (
    "was given the data of a deferred tensor outside a block. Do that inside "
    "`with init_empty_weights():`, or after materialize."
)


def _record(tensor: Any) -> Record:
    record = records.record_of(tensor)
    assert record
    return record


def _waits(tensor: Any) -> bool:
    return records.record_of(tensor) is not None and not internals.has_memory(tensor)


def deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    original = _record(tensor)
    twin = records.laid_out_like(tensor, internals.without_memory(tensor.shape, tensor.dtype))
    if isinstance(tensor, internals.Parameter):
        twin, blank = internals.Parameter(list(tensor.shape), tensor.dtype), twin
        internals.replace_data(twin, blank)
    memo[id(tensor)] = twin
    memo[id(original)] = record = records.attach_copy(twin, original)
    if original.root and (root := memo.get(id(original.root()))) is not None:
        record.root = weakref.ref(root)
    attributes = {key: value for key, value in vars(tensor).items() if key not in _TENSOR_GUARDS}
    vars(twin).update(copy.deepcopy(attributes, memo))
    twin.name = tensor.name + paddle.utils.unique_name.generate("_deepcopy")
    twin.stop_gradient, twin.persistable = tensor.stop_gradient, tensor.persistable
    return twin if records.RECORDINGS.current else guard_tensor(twin)


def cast_in_place(tensor: Any, device: Any, dtype: Any, blocking: bool) -> Any:
    """What `Layer.to` does to each tensor."""
    if BLOCKS.current or not _waits(tensor):
        layers_own = getattr(paddle.nn.Layer, internals.CAST_METHOD)
        return layers_own(None, tensor, device, dtype, blocking)
    if device is not None:
        _refuse_move(tensor)
    if dtype is not None:
        records.attach(tensor, cast(_record(tensor).recipe, arrays.numpy_dtype(dtype)))
    return tensor


def _cast(tensor: Any, dtype: Any) -> Any:
    recipe = cast(_record(tensor).recipe, arrays.numpy_dtype(dtype))
    return guard_tensor(records.deferred(records.Storage(recipe, derived=True)))


def _to(tensor: Any, device: Any = None, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if device is not None:
        _refuse_move(tensor)
    return tensor if dtype in (None, tensor.dtype) else _cast(tensor, dtype)


def _detach(tensor: Any) -> Any:
    record, alias = _record(tensor), paddle.Tensor.detach(tensor)
    records.attach(alias, record.storage, record.view)
    return guard_tensor(alias)


def _count(tensor: Any, name: str | None = None) -> Any:
    return paddle.to_tensor(math.prod(tensor.shape), "int64")


class _NoAddress(Fraction):
    """Code can compare it to find ties. It is no `int`, so that C cannot be made to read it."""

    @property
    def _as_parameter_(self) -> None:  # What `ctypes` asks for.
        raise RecipeError(f"The tensor is deferred, so it has no memory to read. {FILL_FIRST}")


def address_of(tensor: Any) -> Fraction:
    record = _record(tensor)
    offset = record.view.geometry.offset * record.view.dtype.itemsize if record.view else 0
    return _NoAddress(offset - (id(record.storage) << 40))


def _refuse_move(tensor: Any, *_: Any, **__: Any) -> None:
    raise RecipeError(
        f"Tensor {tensor.name!r} is deferred, so it cannot be moved to a device. Pass device= to "
        "hyperinit.materialize or hyperinit.load instead."
    )


def _refuse_read(tensor: Any, *_: Any, **__: Any) -> None:
    raise RecipeError(f"Tensor {tensor.name!r} is deferred, and has no values yet. {FILL_FIRST}")


def refuse_local_part(tensor: Any) -> None:
    raise RecipeError(
        f"Tensor {tensor.name!r} is deferred, so a write to its local part would be lost. Write to "
        "the tensor itself inside a block, or use its local part after hyperinit.materialize."
    )


def refuse_if_deferred(tensor: Any) -> None:
    if not internals.has_memory(tensor) and 0 not in internals.local_shape(tensor):
        _refuse_read(tensor)


def _lacks_memory(tensor: Any) -> bool:
    if internals.is_checkpointing(sys._getframe(2).f_globals["__name__"]):
        _refuse_read(tensor)
    return False


def _refuse_forward(layer: Any, inputs: object) -> None:
    own = {**internals.own_parameters(layer), **internals.own_buffers(layer)}
    for name, tensor in () if BLOCKS.current else own.items():
        if tensor is not None and _waits(tensor):
            raise RecipeError(
                f"A {type(layer).__name__} cannot run, as its {name!r} is deferred. {FILL_FIRST}"
            )


_TENSOR_GUARDS: dict[str, Callable[..., Any]] = {
    "__deepcopy__": deep_copy,
    "cast": _cast,
    "astype": _cast,
    internals.TO_METHOD: _to,
    "detach": _detach,
    "numel": _count,
    "data_ptr": address_of,
    "contiguous": _refuse_read,  # `DataParallel` asks for it, to broadcast the weights.
    "numpy": _refuse_read,
    "item": _refuse_read,
    "view": _refuse_read,
    "__reduce_ex__": _refuse_read,
    internals.COPY_METHOD: _refuse_move,
    internals.LOCAL_METHOD: refuse_local_part,
    internals.MEMORY_METHOD: _lacks_memory,
}


def _guarded(name: str, bound: _Bound, *args: Any, **kwargs: Any) -> Any:
    tensor = bound.tensor()
    if tensor is None:  # It was a temporary, as in ``weight.detach().cast(...)``.
        tensor = records.deferred(bound.record.storage, bound.record.view)
    if BLOCKS.current or not _waits(tensor):
        return getattr(type(tensor), name)(tensor, *args, **kwargs)
    return _TENSOR_GUARDS[name](tensor, *args, **kwargs)


_UNBOUND_GUARDS = {name: partial(_guarded, name) for name in _TENSOR_GUARDS}


def _unseen_record(tensor: Any) -> Record | None:
    """The record of a guarded tensor without memory, unless a block is looking after it."""
    is_guarded = isinstance(tensor, paddle.Tensor) and "numpy" in vars(tensor)
    if not is_guarded or records.RECORDINGS.current or internals.has_memory(tensor):
        return None
    return records.record_of(tensor)


def _get_data(tensor: Any) -> Any:
    return _detach(tensor) if _unseen_record(tensor) else internals.DATA.__get__(tensor)


def _set_data(tensor: Any, value: Any) -> None:
    was_deferred, source = _unseen_record(tensor), _unseen_record(value)
    internals.DATA.__set__(tensor, value)
    if source and was_deferred:
        records.attach(tensor, source.storage, source.view)
    elif source:
        _took_no_memory(tensor)


def _init_by_tensor(parameter: Any, data: Any = None, *args: Any, **kwargs: Any) -> None:
    _PLAIN[internals.FROM_TENSOR](parameter, data, *args, **kwargs)
    if _unseen_record(data):
        _took_no_memory(parameter)


def _took_no_memory(tensor: Any) -> None:
    records.attach(tensor, Unknown(tuple(tensor.shape), tensor.dtype, _TAKEN_OUTSIDE))
    guard_tensor(tensor)


def _copy(tensor: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    if _unseen_record(source):  # Paddle would copy nothing.
        _refuse_read(source)
    return internals.call(_PLAIN["copy_"], tensor, source, *args, **kwargs)


def _reshard(tensor: Any, *args: Any) -> Any:
    if _waits(tensor) or (BLOCKS.current and operands.use(tensor)):
        raise RecipeError(
            f"Tensor {tensor.name!r} is deferred, so Paddle cannot reshard it. Give "
            "shard_tensor the layout that it should have, or reshard it after materialize."
        )
    return _PLAIN[internals.RESHARDING[1]](tensor, *args)


def _shard_parameter(stage: Any, parameter: Any) -> None:
    if not _waits(parameter):
        _PLAIN[internals.STAGE_3[1]](stage, parameter)
        return
    record = _record(parameter)
    with records.outside_blocks():
        internals.shard_for_stage_3(stage, parameter)
        records.attach(parameter, record.storage, record.view)


_CLASS_GUARDS = [
    (*internals.RESHARDING, _reshard),
    (*internals.STAGE_3, _shard_parameter),
    (paddle.Tensor, "data", property(_get_data, _set_data)),
    (paddle.Tensor, "copy_", _copy),
    (internals.PUBLIC_PARAMETER, internals.FROM_TENSOR, _init_by_tensor),
]
_PLAIN = {name: vars(owner)[name] for owner, name, _ in _CLASS_GUARDS if name in vars(owner)}


class ClassGuards:
    """For ``data``, sharding, and real tensors that meet a deferred one, no object takes a guard.

    These stand on Paddle's classes, for as long as a deferred tensor or a block holds this.
    """

    _held: ClassVar[weakref.WeakSet[ClassGuards]] = weakref.WeakSet()
    _lock = threading.RLock()

    @classmethod
    def held(cls) -> ClassGuards:
        with cls._lock:
            if (guards := next(iter(cls._held), None)) is None:
                cls._held.add(guards := cls())
                cls._set(guarded=True)
                weakref.finalize(guards, cls._remove)
            return guards

    @classmethod
    def _remove(cls) -> None:
        with cls._lock:
            if not list(cls._held):  # Another thread may have made the next one.
                cls._set(guarded=False)

    @staticmethod
    def _set(*, guarded: bool) -> None:
        for owner, name, guard in _CLASS_GUARDS:
            if name in _PLAIN:
                setattr(owner, name, guard if guarded else _PLAIN[name])


class _Bound(NamedTuple):
    tensor: weakref.ref[Any]  # The garbage collector cannot see a tensor's attributes.
    record: Record
    class_guards: ClassGuards


def guard_tensor(tensor: Any) -> Any:
    bound = _Bound(weakref.ref(tensor), _record(tensor), ClassGuards.held())
    vars(tensor).update({name: MethodType(f, bound) for name, f in _UNBOUND_GUARDS.items()})
    return tensor


def release_tensor(tensor: Any) -> None:
    """Make a tensor an ordinary one."""
    internals.set_init_function(tensor, None)
    for name in _TENSOR_GUARDS:
        vars(tensor).pop(name, None)


def guard_layer(layer: Any) -> None:
    vars(layer)[internals.CAST_METHOD] = cast_in_place
    if internals.own_parameters(layer) or internals.own_buffers(layer):
        internals.set_first_hook(layer, _refuse_forward)


def release_layer(layer: Any) -> None:
    if vars(layer).get(internals.CAST_METHOD) is cast_in_place:
        del vars(layer)[internals.CAST_METHOD]
    internals.set_first_hook(layer, None)
