"""`init_on_device`, and the patches that are in place while any thread is inside one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import stream

from hyperinit.platforms.paddle import arrays, constructors, internals, operands, pipelines
from hyperinit.platforms.paddle.constructors import Function
from hyperinit.platforms.paddle.host import HOST
from hyperinit.platforms.paddle.operators import dispatch
from hyperinit.platforms.paddle.records import BLOCKS, RECORDINGS, outside_blocks
from hyperinit.platforms.paddle.replay import Call
from hyperinit.plugins import UsageError, patched
from hyperinit.recording.blocks import Block, Recording, recording_for
from hyperinit.recording.patching import SharedPatches
from hyperinit.recording.records import Storage

_HANDLED: list[tuple[Any, str, Function]] = [
    (internals.Initializer, "__call__", constructors.initialize_now),
    (paddle.Tensor, "__init__", constructors.new_tensor),
    (paddle.Tensor, "__deepcopy__", constructors.deep_copy),
    (paddle.Tensor, internals.MEMORY_METHOD, constructors.has_memory),
    (paddle.Tensor, internals.LOCAL_METHOD, constructors.local_part),
    (internals.Parameter, internals.INIT_BY_SHAPE, constructors.new_parameter),
    (internals.Parameter, "__init_by_tensor__", constructors.new_parameter_from),
    (internals.Parameter, "__deepcopy__", constructors.deep_copy),
    (internals.Parameter, internals.COPY_METHOD, constructors.copy_to),
    (internals.Parameter, "set_init_func", constructors.set_init_function),
    (internals.Parameter, "initialize", constructors.initialize_lazy),
    (nn.Layer, "__init__", constructors.new_layer),
    (nn.Layer, "__setstate__", constructors.new_layer),
    (nn.Layer, "__setattr__", constructors.register),
    (nn.Layer, "register_buffer", constructors.register),
    (nn.Layer, internals.CAST_METHOD, constructors.cast_tensor),
    (nn.Embedding, "__init__", constructors.new_embedding),
    (internals.RNNBase, "flatten_parameters", constructors.flatten),
    (*internals.FUSING, constructors.fuse),
    *((stream, name, constructors.collective) for name in stream.__all__),
    (*internals.SYNCHRONIZING, pipelines.synchronize),
    *((*each, constructors.reshard) for each in internals.RESHARDING),
    *((*each, constructors.save) for each in internals.SAVING),
]


@contextmanager
def init_on_device(device: str, include_buffers: bool) -> Iterator[None]:
    if device == "meta" and not paddle.in_dynamic_mode():
        raise UsageError(
            "Paddle is in static graph mode, where parameters cannot be deferred. Build the model "
            "after paddle.disable_static(), or pass backend= if it is another framework's."
        )
    # A block for a real device records too, since its code may use deferred tensors.
    with _PATCHES.installed(), recording_for(HOST, "meta", _Recording) as recording:
        assert recording
        with RECORDINGS.enter(recording), BLOCKS.enter(Block(device, include_buffers, recording)):
            yield
        for layer in () if device == "meta" else list(recording.layers.values()):
            with outside_blocks():
                for _, tensor, kind in HOST.registered(layer):
                    if kind == "parameter" or include_buffers:
                        arrays.move(tensor, device)


class _Recording(Recording):
    def settle(self, storage: Storage) -> None:
        for tensor in [reference() for reference in storage.tensors]:
            if tensor is not None and internals.has_memory(tensor):
                operands.use(tensor)  # It takes in a write that we did not see.
        super().settle(storage)


def replacements() -> list[tuple[Any, str, Any]]:
    """What stands in Paddle's classes and modules while a block is open, beside the operators."""
    tensor = paddle.Tensor
    data, place = tensor.data, _in_block(tensor.place.__get__, constructors.get_place)
    properties = {
        "data": property(_recorded("data", data.__get__), _recorded("set_data", data.__set__)),
        "place": property(place),
        "strides": property(_recorded("strides", tensor.strides.__get__)),
        "offset": property(_recorded("offset", tensor.offset.__get__)),
    }
    found = [(tensor, name, value) for name, value in properties.items()]
    for name in internals.TENSOR_METHODS:
        if hasattr(tensor, name) or name not in internals.OPTIONAL:
            found.append((tensor, name, _recorded(name, getattr(tensor, name))))
    return found


@contextmanager
def _patches() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_operators_recorded())
        for owner, name, replacement in replacements():
            stack.enter_context(patched(owner, name, replacement))
        for kind in internals.SETTINGS:
            name = "__call__" if "__call__" in vars(kind) else "forward"
            stack.enter_context(
                _around(kind, name, functools.partial(constructors.initialize, kind))
            )
        for owner, name, handler in _HANDLED:
            if hasattr(owner, name) or name not in internals.OPTIONAL:
                stack.enter_context(_around(owner, name, handler))
        yield


def _in_block(original: Function, handler: Function) -> Function:
    """``handler(block, original, ...)`` for a thread in a block, and else ``original``."""

    def paddles(*args: Any, **kwargs: Any) -> Any:
        # Paddle 3.1's C++ takes an empty dictionary for keyword arguments.
        return original(*args, **kwargs) if kwargs else original(*args)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        block = BLOCKS.current
        return handler(block, paddles, *args, **kwargs) if block else paddles(*args, **kwargs)

    paddles.__name__ = original.__name__
    return functools.update_wrapper(replacement, original)


def _around(owner: Any, name: str, handler: Function) -> AbstractContextManager[None]:
    return patched(owner, name, _in_block(getattr(owner, name), handler))


@functools.cache
def _recorded(name: str, original: Function) -> Function:
    def handler(block: Block, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with outside_blocks():
            return dispatch(block, Call(name, original, args, kwargs))

    return _in_block(original, handler)


@contextmanager
def _operators_recorded() -> Iterator[None]:
    """There are some 1,500, so they are swapped in bulk."""
    bindings = internals.operator_bindings()
    originals = [namespace[key] for namespace, key, _ in bindings]
    try:
        for (namespace, key, name), original in zip(bindings, originals, strict=True):
            namespace[key] = _recorded(name, original)
        yield
    finally:
        for (namespace, key, _), original in zip(bindings, originals, strict=True):
            namespace[key] = original


_PATCHES = SharedPatches(_patches)
