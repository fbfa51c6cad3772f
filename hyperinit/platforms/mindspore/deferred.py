"""Deferred tensors: MindSpore's own uninitialised ones, in a subclass of their class.

Overriding methods per tensor, instead of patching ``Tensor``, also guards them outside a block.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import Initializer, initializer

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import warn
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.indexing import is_basic
from hyperinit.platforms.mindspore import internals, recorder, views, writes
from hyperinit.platforms.mindspore.arrays import (
    is_fill_device,
    mindspore_dtype,
    numpy_dtype,
    to_tensor,
)
from hyperinit.platforms.mindspore.errors import cannot_move, label, still_deferred
from hyperinit.platforms.mindspore.innermost import outside_blocks, recording
from hyperinit.platforms.mindspore.records import (
    RECORD,
    Record,
    forget,
    pending_recipe,
    record_of,
    values_now,
)
from hyperinit.plugins import Recipe, RecipeError, cast
from hyperinit.recording.arguments import map_leaves


class _Refusal(Initializer):
    """Stands where MindSpore looks for the initialiser that would fill the whole tensor."""

    def __call__(self, array: Array) -> NoReturn:
        raise still_deferred(array)


REFUSAL = _Refusal()


class _NotCompilableError(RecipeError, NotImplementedError):
    """MindSpore's compiler swallows every other kind."""


def _uninitialised(shape: Shape, dtype: DType) -> Any:
    return Tensor(shape=shape, dtype=mindspore_dtype(dtype), init=REFUSAL)


@functools.lru_cache(maxsize=1024)  # Making one waits for MindSpore's operator thread.
def _meta_memory(shape: Shape, dtype: DType) -> Any:
    """A tensor that takes this from a deferred one, unseen, fails instead of reading zeros."""
    return internals.empty(shape, dtype=mindspore_dtype(dtype), device="meta")


def defer(tensor: Any, new: Record, shape: Shape | None = None) -> Any:
    """Take away a tensor's memory, and let it be what the record says.

    ``shape`` is for a tensor that an engine has shrunk to one rank's part of the recipe.
    """
    recipe = new.recipe
    if old := record_of(tensor):
        new.origin, new.root = old.origin, old.root
        new.storage.kept |= old.storage.kept
        shape = shape or (tensor.shape if old.recipe.shape == recipe.shape else None)
    shape = shape or recipe.shape
    internals.set_memory(tensor, _meta_memory(shape, recipe.dtype))
    tensor.init = REFUSAL
    if isinstance(tensor, Parameter):
        tensor.init_mode, new.storage.parameter = _uninitialised(shape, recipe.dtype), True
        vars(tensor.init_mode)[RECORD] = new  # hyper-parallel makes a DTensor of this tensor.
    if not isinstance(tensor, Deferred):
        tensor.__class__ = _deferred_class(tensor.__class__)
    vars(tensor)[RECORD] = new
    if current := recording():
        current.note_storage(new.storage, tensor)
    return tensor


def renew_init_mode(parameter: Any, taken: Any) -> None:
    """If a DTensor has taken a parameter's ``init_mode``, its other holders need another."""
    if getattr(parameter, "init_mode", None) is taken:
        defer(parameter, record(parameter))


def new_tensor(source: Record | Recipe) -> Any:
    new = source if isinstance(source, Record) else Record.of(source)
    return defer(_uninitialised((), new.recipe.dtype), new)


def record(tensor: Any) -> Record:
    """The record of a tensor that is known to have one."""
    found: Record = vars(tensor)[RECORD]
    return found


def release(tensor: Any, memory: Any) -> None:
    """Make a tensor ordinary again, with the memory of another."""
    internals.set_memory(tensor, memory)
    tensor.init = memory.init
    if isinstance(tensor, Parameter):
        tensor.init_mode = memory if memory.has_init else None
    if isinstance(tensor, Deferred):
        tensor.__class__ = type(tensor).__bases__[1]
    forget(tensor)


def operate(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    results = recorder.operate(name, function, args, kwargs)
    return map_leaves(results, lambda x: new_tensor(x) if isinstance(x, Record) else x)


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

    # As in plain construction, since a model's code would skip a meta tensor's initialisation.
    is_meta = False
    device = "CPU"

    def __new__(cls, source: Any, *args: Any, **kwargs: Any) -> Any:
        """``Parameter(tensor)`` asks the tensor's class for the new object."""
        if not issubclass(cls, Parameter):
            return Tensor(source, *args, **kwargs)
        return _blank_parameter(source)

    def _hyperinit_values(self: Any) -> Array:
        if not recording():
            raise still_deferred(self)
        return values_now(record(self).recipe)

    def asnumpy(self: Any) -> Array:
        values: Array = self._hyperinit_values()
        writes.changing(record(self)).storage.lend(values, record(self).view)
        return values

    def get_bytes(self: Any) -> bytes:
        return bytes(self._hyperinit_values().tobytes())

    def to_dlpack(self: Any) -> NoReturn:
        raise still_deferred(self)

    def init_data(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not recording():
            raise still_deferred(self)
        return self

    def move_to(self: Any, to: str, blocking: bool = True) -> Any:
        if not is_fill_device(to):
            raise cannot_move(self, to)
        return self

    @property
    def data(self: Any) -> Any:
        return new_tensor(record(self).alias())

    @data.setter
    def data(self: Any, value: Any) -> None:
        self.assign_value(value)

    def assign_value(self: Any, value: Any) -> Any:
        if not recording() and pending_recipe(value) is None:
            release(self, value)  # Real values for all of it leave nothing to record.
        elif value is not self:
            defer(self, writes.replacement(record(self), value))
        return self

    def set_(self: Any, source: Any) -> Any:
        return self.assign_value(source)

    def set_dtype(self: Any, dtype: Any) -> Any:
        defer(self, record(self).copied(cast(record(self).recipe, numpy_dtype(dtype))))
        return dtype

    def contiguous(self: Any) -> Any:
        geometry = record(self).geometry  # MindSpore also copies what starts at an offset.
        return self if geometry.is_all_of(self.shape) else new_tensor(record(self).copied())

    def __getitem__(self: Any, index: Any) -> Any:
        if is_basic(basic := writes.plain_index(index)):
            return new_tensor(record(self).viewed(views.indexing(basic)))
        return operate("__getitem__", operator.getitem, (self, index), {})

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        writes.set_item(record(self), index, value)

    def __copy__(self: Any) -> Any:
        return new_tensor(record(self).copied())

    copy = __copy__

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        memo[id(self)] = new = copy.copy(self)
        for name, value in vars(self).items():
            if name not in vars(new):
                vars(new)[name] = copy.deepcopy(value, memo)
        record(new).twin = record(self).twin
        record(new).origin = None if recording() else record(self).origin
        return new

    def __reduce_ex__(self: Any, protocol: object) -> NoReturn:
        raise RecipeError(
            f"{label(self)} is deferred, and recipes cannot be pickled. Materialise the model "
            "first, or build it in the process that needs it."
        )

    def __repr__(self: Any) -> str:
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, deferred)"

    def __str__(self) -> str:
        return repr(self)


class DeferredParameter(Deferred):
    __slots__ = ()

    # A compiled function would compute with zeros, so these two properties stop the compiler.
    # It asks most parameters for ``__self__``, and lets our error through. It asks all of them
    # for their name, but then raises an error of its own, so the reason comes as a warning too.
    @property
    def __self__(self: Any) -> NoReturn:
        if internals.is_asked_by_compiler():
            raise _NotCompilableError(still_deferred(self))
        raise AttributeError("__self__")

    @property
    def name(self: Any) -> Any:
        if internals.is_asked_by_compiler():
            warn(str(error := still_deferred(self)))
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
        dtype = self.dtype
        if data.dtype != dtype and pending_recipe(data) is None and not recording():
            data = data.astype(dtype)
        if self.assign_value(data).dtype != dtype:
            self.set_dtype(dtype)
        self.sliced = slice_shape
        return self

    def clone(self: Any, init: Any = "same") -> Any:
        new = Parameter.clone(self)
        if isinstance(init, str) and init == "same":
            return new
        values = initializer(init, self.shape, self.dtype)
        if recording():
            return new.set_data(values)
        # An optimizer's state is no part of the model, so MindSpore fills it at its first use.
        release(new, values)
        return new

    def copy(self: Any) -> Any:
        return self.clone()

    def __copy__(self: Any) -> Any:
        new = _blank_parameter(self)
        with outside_blocks():
            Parameter.__init__(
                new, new.init_mode, self.name, self.requires_grad, self.layerwise_parallel
            )
        return new

    def __repr__(self: Any) -> str:
        return str(Parameter.__str__(self))


def _blank_parameter(source: Any) -> Any:
    """A deferred parameter with a tensor's values, whose ``__init__`` has yet to run."""
    with outside_blocks():
        parameter = Parameter.__new__(Parameter, 0)
    return defer(parameter, Record.of(record(source).recipe), source.shape)
