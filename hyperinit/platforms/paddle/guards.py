"""How deferred tensors and their layers behave outside a block, where Paddle is not patched.

Copies and casts keep their recipes. What Paddle would get silently wrong raises: without storage,
``numpy()`` is an empty array and ``item()`` is 0. The guards are attributes of the objects
themselves, and go when those get their values.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from types import MethodType
from typing import Any

import paddle

from hyperinit.platforms.paddle import arrays, internals, records
from hyperinit.platforms.paddle.current import BLOCKS, outside_blocks
from hyperinit.platforms.paddle.records import Memory, Record
from hyperinit.plugins import RecipeError, cast

_FILL_FIRST = "Call hyperinit.materialize(model) or hyperinit.load(model, checkpoint) first."


def current_record(tensor: Any) -> Record | None:
    """A deferred tensor's record. One that `shard_tensor` made outside a block gets its own."""
    function = internals.init_function(tensor)
    if function is not None and not isinstance(function, Record):
        inherited = internals.unwrapped(function)
        if isinstance(inherited, Record) and not internals.has_storage(tensor):
            internals.set_init_function(tensor, inherited.copy())
            guard_tensor(tensor)
    return records.record_of(tensor)


def deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    record = current_record(tensor)
    assert record
    with outside_blocks():
        blank = internals.without_storage(tensor.shape, tensor.dtype)
        if isinstance(tensor, internals.Parameter):
            twin = internals.Parameter(list(tensor.shape), tensor.dtype)
            internals.replace_storage(twin, records.laid_out_like(tensor, blank))
        else:
            twin = records.laid_out_like(tensor, blank)
    memo[id(tensor)] = twin
    memo[id(record)] = copied = record.copy()
    if record.root and (root := memo.get(id(record.root()))) is not None:
        copied.root = weakref.ref(root)
    attributes = {key: value for key, value in vars(tensor).items() if key not in _TENSOR_GUARDS}
    vars(twin).update(copy.deepcopy(attributes, memo))
    twin.name = tensor.name + paddle.utils.unique_name.generate("_deepcopy")
    twin.stop_gradient, twin.persistable = tensor.stop_gradient, tensor.persistable
    if block := BLOCKS.current:
        block.record_of(twin)
    else:
        guard_tensor(twin)
    return twin


def cast_in_place(tensor: Any, device: Any, dtype: Any, blocking: bool) -> Any:
    """What `Layer.to` does to each tensor."""
    with outside_blocks():
        record = current_record(tensor)
        if record is None or internals.has_storage(tensor):
            return _PADDLES_CAST(None, tensor, device, dtype, blocking)
        if device is not None:
            _refuse_move(tensor)
        if dtype is not None:
            records.attach(tensor, Memory(cast(record.recipe, arrays.numpy_dtype(dtype))))
        return tensor


_PADDLES_CAST = getattr(paddle.nn.Layer, internals.CAST_METHOD)


def _cast(tensor: Any, dtype: Any) -> Any:
    record = current_record(tensor)
    assert record
    result = records.deferred(Memory(cast(record.recipe, arrays.numpy_dtype(dtype))), waits=True)
    guard_tensor(result)
    return result


def _detach(tensor: Any) -> Any:
    record = current_record(tensor)
    assert record
    alias = paddle.Tensor.detach(tensor)
    records.attach(alias, record.memory, record.view).waits = True
    guard_tensor(alias)
    return alias


class _NoAddress(Fraction):
    """Code can compare it to find ties. It is no `int`, so that C cannot be made to read it."""

    @property
    def _as_parameter_(self) -> None:  # What `ctypes` asks for.
        raise RecipeError(f"The tensor is deferred, so it has no memory to read. {_FILL_FIRST}")


def address_of(tensor: Any) -> Fraction:
    record = current_record(tensor)
    assert record
    offset = record.view.geometry.offset * record.view.dtype.itemsize if record.view else 0
    return _NoAddress(offset - (id(record.memory) << 40))


def _refuse_move(tensor: Any, *_: Any, **__: Any) -> None:
    raise RecipeError(
        f"Tensor {tensor.name!r} is deferred, so it cannot be moved to a device. Pass device= to "
        "hyperinit.materialize or hyperinit.load instead."
    )


def _refuse_read(tensor: Any, *_: Any, **__: Any) -> None:
    raise RecipeError(f"Tensor {tensor.name!r} is deferred, and has no values yet. {_FILL_FIRST}")


def refuse_local_part(tensor: Any) -> None:
    raise RecipeError(
        f"Tensor {tensor.name!r} is deferred, so a write to its local part would be lost. Write to "
        "the tensor itself inside a block, or use its local part after hyperinit.materialize."
    )


def refuse_if_deferred(tensor: Any) -> None:
    if not internals.has_storage(tensor) and 0 not in internals.local_shape(tensor):
        _refuse_read(tensor)


def _refuse_forward(layer: Any, inputs: object) -> None:
    own = {**internals.own_parameters(layer), **internals.own_buffers(layer)}
    for name, tensor in () if BLOCKS.current else own.items():
        if tensor is not None and current_record(tensor) and not internals.has_storage(tensor):
            raise RecipeError(
                f"A {type(layer).__name__} cannot run, as its {name!r} is deferred. {_FILL_FIRST}"
            )


_TENSOR_GUARDS: dict[str, Callable[..., Any]] = {
    "__deepcopy__": deep_copy,
    "cast": _cast,
    "detach": _detach,
    "data_ptr": address_of,
    "contiguous": _refuse_read,  # `DataParallel` asks for it, to broadcast the weights.
    "numpy": _refuse_read,
    "item": _refuse_read,
    internals.COPY_METHOD: _refuse_move,
    internals.LOCAL_METHOD: refuse_local_part,
}


def _guarded(name: str, reference: weakref.ref[Any], *args: Any, **kwargs: Any) -> Any:
    # The reference is weak because the garbage collector cannot see a tensor's attributes.
    tensor = reference()
    if tensor is None:
        raise RecipeError(f"The tensor is deferred, and has no values yet. {_FILL_FIRST}")
    if BLOCKS.current or internals.has_storage(tensor) or not current_record(tensor):
        return getattr(type(tensor), name)(tensor, *args, **kwargs)
    return _TENSOR_GUARDS[name](tensor, *args, **kwargs)


_UNBOUND_GUARDS = {name: partial(_guarded, name) for name in _TENSOR_GUARDS}


def guard_tensor(tensor: Any) -> None:
    reference = weakref.ref(tensor)
    vars(tensor).update({name: MethodType(f, reference) for name, f in _UNBOUND_GUARDS.items()})


def release_tensor(tensor: Any) -> None:
    """Make a tensor an ordinary one."""
    internals.set_init_function(tensor, None)
    for name in _TENSOR_GUARDS:
        vars(tensor).pop(name, None)


def adopt_shard(shard: Any, replaced: Any) -> None:
    """Mend what `shard_tensor` does outside a block, once its result takes a place in a layer."""
    if replaced is not None:  # It may be tied, and so be sharded again.
        records.restore_shape(replaced, shard)
    if current_record(shard):
        return
    # It hands nothing on to the shard of a tensor that is not a parameter.
    blank = not internals.has_storage(shard) and not internals.init_function(shard)
    record = current_record(replaced) if blank and replaced is not None else None
    if record and replaced.shape == shard.shape:
        internals.set_init_function(shard, record.copy())
        guard_tensor(shard)


def guard_layer(layer: Any, *, holds_deferred: bool) -> None:
    vars(layer)[internals.CAST_METHOD] = cast_in_place
    if holds_deferred:
        internals.set_first_hook(layer, _refuse_forward)


def release_layer(layer: Any) -> None:
    if vars(layer).get(internals.CAST_METHOD) is cast_in_place:
        del vars(layer)[internals.CAST_METHOD]
    internals.set_first_hook(layer, None)
