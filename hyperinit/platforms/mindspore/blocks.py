"""The block: what is replaced in MindSpore while one is open.

Deferred tensors look after themselves. The patches catch their creation, and their meeting with
real tensors. Each takes the original first, and calls it in a thread that has no block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from hyperinit.core.dtypes import FLOAT32
from hyperinit.platforms.mindspore import deferred, draws, internals, replay, versions
from hyperinit.platforms.mindspore.arrays import (
    as_shape,
    is_fill_device,
    local_tensor,
    mindspore_dtype,
    moved,
    numpy_dtype,
)
from hyperinit.platforms.mindspore.host import HOST, MindSporeRecording
from hyperinit.platforms.mindspore.innermost import BLOCKS, recording
from hyperinit.platforms.mindspore.records import (
    Record,
    pending_recipe,
    recipe_of,
    record_of,
    waits,
    weight_recipe_of,
)
from hyperinit.platforms.mindspore.roles import is_running_statistic
from hyperinit.plugins import BackendError, Uniform, Unwritten, as_dtype, cast
from hyperinit.recording.blocks import Block, recording_for
from hyperinit.recording.generators import warn_of_seeding
from hyperinit.recording.patching import SharedPatches, patched
from hyperinit.recording.replay import warn_of_draw_now

Function = Callable[..., Any]


@contextmanager
def init_on_device(device: str, include_buffers: bool) -> Iterator[None]:
    if device == "meta" and not internals.operators_call_the_hook():
        raise BackendError(
            "This MindSpore's operators do not call a tensor's __fallback__, so nothing can be "
            f"recorded. hyperinit works with MindSpore {versions.OLDEST} to {versions.NEWEST}."
        )
    with (
        _PATCHES.installed(),
        recording_for(HOST, device, MindSporeRecording) as current,
        BLOCKS.enter(Block(device, include_buffers, current)),
    ):
        yield


@contextmanager
def _patches() -> Iterator[None]:
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, patch: Function, when: Function = recording) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def either(*args: Any, **kwargs: Any) -> Any:
                return patch(original, *args, **kwargs) if when() else original(*args, **kwargs)

            static = isinstance(vars(owner).get(name), staticmethod)
            stack.enter_context(patched(owner, name, staticmethod(either) if static else either))

        wrap(*internals.PARAMETER_ARGUMENTS, _parameter_arguments)
        wrap(Parameter, "__init__", _init_parameter, lambda: BLOCKS.current)
        wrap(Tensor, "__init__", _init_tensor)
        wrap(Tensor, "init_data", _init_data)
        wrap(Tensor, "asnumpy", _asnumpy)
        wrap(Tensor, "assign_value", _assign_value)
        stack.enter_context(patched(Tensor, "data", _data_property(Tensor.data)))
        for name in internals.NATIVE_METHODS:
            wrap(Tensor, name, functools.partial(_call_method, name))
        wrap(Tensor, "bernoulli_", _bernoulli_in_place)
        wrap(nn.Cell, "__init__", _note_cell)
        wrap(nn.Cell, "__setstate__", _note_cell)
        wrap(nn.Cell, "insert_param_to_cell", _insert_parameter)
        wrap(nn.Cell, "register_buffer", _register_buffer, lambda: BLOCKS.current)
        wrap(nn.Embedding, "__init__", _init_embedding)
        wrap(*internals.RUN_OPERATOR, _run_primitive)
        wrap(*internals.EMPTY, _empty)
        wrap(*internals.SEEDING, _set_seed)
        for operator in internals.SEEDED_OPERATORS.values():
            wrap(operator, "__call__", _run_seeded)
        for operator in internals.LIST_OPERATORS:
            wrap(operator, "__call__", _run_on_tuple)
        for module in internals.RECURRENT_MODULES:
            stack.enter_context(patched(module, "np", _RecordingNumPy()))
        yield


_PATCHES = SharedPatches(_patches)


def _block() -> Block:
    assert BLOCKS.current
    return BLOCKS.current


def _parameter_arguments(original: Function, data: Any, *options: Any) -> Any:
    if not isinstance(data, Tensor):
        return original(data, *options)
    return Tensor, None, data.dtype, data.shape, deferred.REFUSAL


def _init_parameter(
    original: Function, parameter: Any, default_input: Any, *args: Any, **kwargs: Any
) -> None:
    original(parameter, default_input, *args, **kwargs)
    if internals.has_layout_hooks(parameter):
        record = record_of(local := local_tensor(parameter))
        for reference in list(record.storage.tensors) if record else ():
            deferred.renew_init_mode(reference(), local)
        return
    if recording():
        source = default_input if isinstance(default_input, Tensor) else parameter
        deferred.defer(parameter, Record.of(weight_recipe_of(source)))
    elif pending_recipe(parameter) is None:
        _move(parameter)


def _move(tensor: Any) -> None:
    if (there := moved(tensor, _block().device)) is not tensor:
        internals.set_memory(tensor, there)


def _init_tensor(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> None:
    record = record_of(args[0] if args else kwargs.get("input_data"))
    if record is None or internals.has_layout_hooks(tensor):
        original(tensor, *args, **kwargs)
        return
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    recipe = record.recipe
    original(tensor, shape=recipe.shape, dtype=mindspore_dtype(recipe.dtype), init=deferred.REFUSAL)
    same = dtype is None or as_dtype(dtype) == recipe.dtype
    deferred.defer(tensor, record.alias() if same else record.copied(cast(recipe, dtype)))


def _init_data(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.has_init or args or kwargs:
        return original(tensor, *args, **kwargs)
    return deferred.defer(tensor, Record.of(recipe_of(tensor)))


def _asnumpy(original: Function, tensor: Any) -> Any:
    if tensor.has_init:
        return deferred.defer(tensor, Record.of(recipe_of(tensor))).asnumpy()
    return original(tensor)


def _assign_value(original: Function, tensor: Any, value: Any) -> Any:
    record = record_of(value)
    if record is None:
        return original(tensor, value)
    if waits(record.recipe):
        return deferred.defer(tensor, record.alias())
    return replay.run_now(original, (tensor, value), {})


def _data_property(original: Any) -> property:
    """MindSpore's own setter would leave a real tensor with a deferred one's empty memory."""

    def assign(tensor: Any, value: Any) -> None:
        if recording() and record_of(value):
            tensor.assign_value(value)
        else:
            original.__set__(tensor, value)

    return property(original.__get__, assign)


def _call_method(name: str, original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """A real tensor's own methods would read a deferred argument as empty memory."""
    if record_of(tensor) or not replay.holds_deferred((args, kwargs)):
        return original(tensor, *args, **kwargs)
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return replay.run_now(original, (tensor, *args), kwargs)
    # After ``x += y``, Python binds x to the result, so there is no need to write in place.
    method = getattr(deferred.new_tensor(recipe_of(tensor)), name.replace("__i", "__"))
    return method(*args, **kwargs)


def _bernoulli_in_place(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The one random method that passes through no operator written in Python."""
    if not record_of(tensor):
        warn_of_draw_now("bernoulli_", draws.REAL_TARGET)
    return original(tensor, *args, **kwargs)


def _note_cell(original: Function, cell: Any, *args: Any, **kwargs: Any) -> None:
    original(cell, *args, **kwargs)
    _block().recording.note_layer(cell)
    for name, parameter in internals.parameters(cell).items():  # A deep copy has some already.
        _treat_as_buffer(name, parameter)


def _insert_parameter(
    original: Function, cell: Any, param_name: str, param: Any, *args: Any, **kwargs: Any
) -> None:
    original(cell, param_name, param, *args, **kwargs)
    _treat_as_buffer(param_name, param)


def _treat_as_buffer(name: str, parameter: Any) -> None:
    if is_running_statistic(name, parameter) and (storage := HOST.storage_of(parameter)):
        storage.parameter = False
        storage.kept |= _block().include_buffers
        _block().recording.settle(storage)


def _register_buffer(
    original: Function, cell: Any, name: str, tensor: Any, *args: Any, **kwargs: Any
) -> None:
    block = _block()
    if isinstance(tensor, Tensor) and not internals.has_layout_hooks(tensor):
        if block.defers:
            tensor = block.recording.register_buffer(cell, tensor, block.include_buffers)
        elif block.include_buffers and pending_recipe(tensor) is None:
            tensor = moved(tensor, block.device)
    original(cell, name, tensor, *args, **kwargs)


def _init_embedding(original: Function, cell: Any, *args: Any, **kwargs: Any) -> None:
    """MindSpore zeroes the padding row in a NumPy copy of the whole table."""
    row = args[5] if len(args) > 5 else kwargs.pop("padding_idx", None)
    original(cell, *args[:5], **kwargs)
    table = cell.embedding_table
    if row is not None:
        if type(row) is not int or not 0 <= row < cell.vocab_size:
            original(cell, *args[:5], **kwargs, padding_idx=row)  # It raises.
        cell.padding_idx = row
        table[row] = 0
    cell.init_tensor = table.data
    deferred.record(cell.init_tensor).twin = "embedding_table"


def _run_primitive(original: Function, primitive: Any, name: str, args: Any) -> Any:
    # MindSpore would miss deferred tensors that are in a list.
    if replay.holds_deferred(args) or draws.is_random(name, primitive):
        return deferred.operate(name, original, (primitive, name, args), {})
    return original(primitive, name, args)


def _run_seeded(original: Function, operator: Any, *args: Any, **kwargs: Any) -> Any:
    return deferred.operate(operator.name, functools.partial(original, operator), args, kwargs)


def _run_on_tuple(original: Function, operator: Any, tensors: Any, *args: Any) -> Any:
    return original(operator, tuple(tensors) if isinstance(tensors, list) else tensors, *args)


def _set_seed(original: Function) -> None:
    warn_of_seeding("MindSpore", nn.Cell)
    original()


def _empty(original: Function, *sizes: Any, dtype: Any = None, **options: Any) -> Any:
    if not sizes or not is_fill_device(options.get("device") or "meta"):
        return original(*sizes, dtype=dtype, **options)
    shape = as_shape(sizes[0] if len(sizes) == 1 else sizes)
    return deferred.new_tensor(Unwritten(shape, numpy_dtype(dtype or FLOAT32)))


class _RecordingNumPy:
    """NumPy as the recurrent layers see it. They use ``np.random`` and ``np.float32`` only."""

    def __getattr__(self, name: str) -> Any:
        return self if name == "random" and recording() else getattr(np, name)

    def uniform(self, low: float, high: float, size: Any) -> Any:
        return deferred.new_tensor(draws.drawn(Uniform(low, high), size))

    def randn(self, *shape: int) -> Any:
        return deferred.new_tensor(draws.drawn(draws.STANDARD_NORMAL, shape))
