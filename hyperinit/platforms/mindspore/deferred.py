"""Deferred tensors: MindSpore's own uninitialised ones, in a subclass of their class.

Overriding methods per tensor, instead of patching ``Tensor``, also guards them outside a block.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import Initializer, initializer

from hyperinit.core.dtypes import Array
from hyperinit.core.errors import warn
from hyperinit.core.recipes.indexing import is_basic
from hyperinit.platforms.mindspore import internals, recorder, replay, writes
from hyperinit.platforms.mindspore.arrays import mindspore_dtype, numpy_dtype, to_tensor
from hyperinit.platforms.mindspore.current import outside_blocks, recording
from hyperinit.platforms.mindspore.records import (
    RECORD,
    Record,
    forget,
    pending_recipe,
    recipe_of,
    record_of,
    values_now,
)
from hyperinit.plugins import Recipe, RecipeError


class _Refusal(Initializer):
    """Stands where MindSpore looks for the initialiser that would fill the whole tensor."""

    def __call__(self, array: Array) -> NoReturn:
        raise recorder.still_deferred(f"A tensor of shape {array.shape}")


REFUSAL = _Refusal()


class _NotCompilableError(RecipeError, NotImplementedError):
    """MindSpore's compiler swallows every other kind."""


def hollow(recipe: Recipe) -> Any:
    """An ordinary tensor without memory."""
    return Tensor(shape=recipe.shape, dtype=mindspore_dtype(recipe.dtype), init=REFUSAL)


def defer(tensor: Any, record: Record) -> Any:
    """Take away a tensor's memory, and let it be what the record says."""
    if old := record_of(tensor):
        record.origin, record.root = old.origin, old.root
    empty = hollow(record.recipe)
    internals.set_memory(tensor, empty)
    tensor.init = REFUSAL
    if isinstance(tensor, Parameter):
        tensor.init_mode = empty
    if not isinstance(tensor, Deferred):
        tensor.__class__ = _deferred_class(tensor.__class__)
    vars(tensor)[RECORD] = record
    if isinstance(tensor, Parameter) or (old and old.storage.holder):
        record.storage.holder = weakref.ref(tensor)
    if block := recording():
        block.notes.tensors[id(tensor)] = tensor
    return tensor


def new_tensor(record: Record) -> Any:
    return defer(hollow(record.recipe), record)


def release(tensor: Any, memory: Any) -> None:
    """Make a tensor ordinary again, with the memory of another."""
    internals.set_memory(tensor, memory)
    tensor.init = memory.init
    if isinstance(tensor, Parameter):
        tensor.init_mode = memory if memory.has_init else None
    if isinstance(tensor, Deferred):
        tensor.__class__ = type(tensor).__bases__[1]
    forget(tensor)


def realize(tensor: Any) -> None:
    release(tensor, to_tensor(values_now(recipe_of(tensor))))


def operate(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    return _as_tensors(recorder.operate(name, function, args, kwargs))


def _as_tensors(results: Any) -> Any:
    return replay.map_leaves(results, lambda x: new_tensor(x) if isinstance(x, Record) else x)


@functools.cache
def _deferred_class(plain: type) -> type:
    mixin = DeferredParameter if issubclass(plain, Parameter) else Deferred
    namespace = {"__slots__": (), "__module__": plain.__module__}
    made: type = type(plain)(plain.__name__, (mixin, plain), namespace)
    return made


class Deferred(internals.TensorHooks):
    """Overrides all that would touch a tensor's memory without passing through an operator."""

    __slots__ = ()

    _hyperinit_operate = staticmethod(operate)

    def __new__(cls, source: Any, *args: Any, **kwargs: Any) -> Any:
        """``Parameter(tensor)`` asks the tensor's class for the new object."""
        if not issubclass(cls, Parameter):
            return Tensor(source, *args, **kwargs)
        return _blank_parameter(_record(source).recipe)

    def _hyperinit_values(self: Any) -> Array:
        if not recording():
            raise recorder.still_deferred(recorder.label(self))
        return values_now(_record(self).recipe)

    def asnumpy(self: Any) -> Array:
        values: Array = self._hyperinit_values()
        record, block = _record(self), recording()
        if block:
            record.storage.lend(values, record.steps)
            block.notes.lenders.append(record.storage)
        return values

    def get_bytes(self: Any) -> bytes:
        return bytes(self._hyperinit_values().tobytes())

    def to_dlpack(self: Any) -> NoReturn:
        raise recorder.still_deferred(recorder.label(self))

    def init_data(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not recording():
            raise recorder.still_deferred(recorder.label(self))
        return self

    def move_to(self: Any, to: str, blocking: bool = True) -> NoReturn:
        raise recorder.cannot_move(self, to)

    @property
    def data(self: Any) -> Any:
        return new_tensor(_record(self).view())

    @data.setter
    def data(self: Any, value: Any) -> None:
        self.assign_value(value)

    def assign_value(self: Any, value: Any) -> Any:
        return self if value is self else defer(self, writes.replacement(_record(self), value))

    def set_(self: Any, source: Any) -> Any:
        return self.assign_value(source)

    def set_dtype(self: Any, dtype: Any) -> Any:
        defer(self, _record(self).converted(numpy_dtype(dtype)))
        return dtype

    def contiguous(self: Any) -> Any:
        return self

    def __getitem__(self: Any, index: Any) -> Any:
        if is_basic(basic := writes.plain_index(index)):
            return new_tensor(_record(self).view(writes.indexing(basic)))
        return operate("__getitem__", operator.getitem, (self, index), {})

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        writes.set_item(_record(self), index, value)

    def __copy__(self: Any) -> Any:
        return new_tensor(Record.of(_record(self).recipe))

    copy = __copy__

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        record, twin = _record(self), copy.copy(self)
        memo[id(self)] = twin
        for name, value in vars(self).items():
            if name not in vars(twin):
                vars(twin)[name] = copy.deepcopy(value, memo)
        _record(twin).twin = record.twin
        _record(twin).origin = None if recording() else record.origin
        if record.storage.holder:
            _record(twin).storage.holder = weakref.ref(twin)
        return twin

    def __reduce_ex__(self: Any, protocol: object) -> NoReturn:
        raise RecipeError(
            f"{recorder.label(self)} is deferred, and recipes cannot be pickled. Materialise the "
            "model first, or build it in the process that needs it."
        )

    def __repr__(self: Any) -> str:
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, deferred)"

    def __str__(self) -> str:
        return repr(self)


class DeferredParameter(Deferred):
    __slots__ = ()

    # A compiled function would compute with zeros. The compiler asks most parameters for
    # ``__self__``, and lets our error through. It asks all for their name, and gives up with an
    # error of its own.
    @property
    def __self__(self: Any) -> NoReturn:
        if internals.is_asked_by_compiler():
            raise _NotCompilableError(recorder.still_deferred(recorder.label(self)))
        raise AttributeError("__self__")

    @property
    def name(self: Any) -> Any:
        if internals.is_asked_by_compiler():
            warn(str(error := recorder.still_deferred(recorder.label(self))))
            raise error
        return Parameter.name.fget(self)

    @name.setter
    def name(self: Any, name: str | None) -> None:
        Parameter.name.fset(self, name)

    def set_data(self: Any, data: Any, slice_shape: bool = False) -> Any:
        if not isinstance(data, Tensor | int | float):
            return Parameter.set_data(self, data)  # It raises.
        if not isinstance(data, Tensor):
            data = to_tensor(np.array(data, numpy_dtype(self.dtype)))
        if not recording() and pending_recipe(data) is None:
            # Real values for all of it, as from load_param_into_net, leave nothing to record.
            release(self, data if data.dtype == self.dtype else data.astype(self.dtype))
        else:
            record = writes.replacement(_record(self), data)
            defer(self, record if data.dtype == self.dtype else record.converted(self.dtype))
        self.sliced = slice_shape
        return self

    def clone(self: Any, init: Any = "same") -> Any:
        twin = Parameter.clone(self)
        if isinstance(init, str) and init == "same":
            return twin
        values = initializer(init, self.shape, self.dtype)
        if recording():
            return twin.set_data(values)
        # An optimizer's state is no part of the model, so MindSpore fills it at its first use.
        release(twin, values)
        return twin

    def copy(self: Any) -> Any:
        return self.clone()

    def __copy__(self: Any) -> Any:
        twin = _blank_parameter(_record(self).recipe)
        with outside_blocks():
            Parameter.__init__(
                twin, twin.init_mode, self.name, self.requires_grad, self.layerwise_parallel
            )
        return twin

    def __repr__(self: Any) -> str:
        return str(Parameter.__str__(self))


def _record(tensor: Any) -> Record:
    record: Record = vars(tensor)[RECORD]
    return record


def _blank_parameter(recipe: Recipe) -> Any:
    """A deferred parameter whose ``__init__`` has yet to run."""
    with outside_blocks():
        parameter = Parameter.__new__(Parameter, 0)
    return defer(parameter, Record.of(recipe))
