"""`init_on_device`, and the patches that are in place while any thread is inside one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn

from hyperinit.platforms.paddle import functions, internals, settling
from hyperinit.platforms.paddle.current import BLOCKS, Block, outside_blocks
from hyperinit.platforms.paddle.functions import Function
from hyperinit.platforms.paddle.recorder import dispatch
from hyperinit.platforms.paddle.replay import Call
from hyperinit.plugins import UsageError, patched

_HANDLED: list[tuple[Any, str, Function]] = [
    (internals.Initializer, "__call__", functions.initialize_now),
    (paddle.Tensor, "__init__", functions.new_tensor),
    (paddle.Tensor, "__deepcopy__", functions.deep_copy),
    (paddle.Tensor, internals.LOCAL_METHOD, functions.local_part),
    (internals.Parameter, "__init_by_shape__", functions.new_parameter),
    (internals.Parameter, "__init_by_tensor__", functions.new_parameter_from),
    (internals.Parameter, "__deepcopy__", functions.deep_copy),
    (internals.Parameter, internals.COPY_METHOD, functions.copy_to),
    (internals.Parameter, "set_init_func", functions.set_init_function),
    (internals.Parameter, "initialize", functions.initialize_lazy),
    (nn.Layer, "__init__", functions.new_layer),
    (nn.Layer, "__setstate__", functions.new_layer),
    (nn.Layer, "__setattr__", functions.register),
    (nn.Layer, "register_buffer", functions.register_buffer),
    (nn.Layer, internals.CAST_METHOD, functions.cast_tensor),
    (nn.Embedding, "__init__", functions.new_embedding),
    (internals.RNNBase, "flatten_parameters", functions.flatten),
    (*internals.FUSING, functions.fuse),
    *((*each, functions.reshard) for each in internals.RESHARDING),
    *((*each, functions.save) for each in internals.SAVING),
]


@contextmanager
def init_on_device(device: str, include_buffers: bool) -> Iterator[None]:
    if device == "meta" and not paddle.in_dynamic_mode():
        raise UsageError(
            "Paddle is in static graph mode, where parameters cannot be deferred. Build the model "
            "after paddle.disable_static(), or pass backend= if it is another framework's."
        )
    block = Block(device, include_buffers)
    with BLOCKS.enter(block):
        try:
            yield
        finally:
            with outside_blocks():
                settling.settle(block)


@contextmanager
def patches() -> Iterator[None]:
    tensor = paddle.Tensor
    data, place = vars(tensor)["data"], vars(tensor)["place"]
    with ExitStack() as stack:
        stack.enter_context(_operators_recorded())
        for name in internals.TENSOR_METHODS:
            stack.enter_context(patched(tensor, name, _recorded(name, getattr(tensor, name))))
        accessors = _recorded("data", data.__get__), _recorded("set_data", data.__set__)
        stack.enter_context(patched(tensor, "data", property(*accessors)))
        for name in ("strides", "offset"):
            getter = _recorded(name, vars(tensor)[name].__get__)
            stack.enter_context(patched(tensor, name, property(getter)))
        getter = _in_block(place.__get__, functions.get_place)
        stack.enter_context(patched(tensor, "place", property(getter)))
        for kind in internals.SETTINGS:
            name = "__call__" if "__call__" in vars(kind) else "forward"
            stack.enter_context(_around(kind, name, functools.partial(functions.initialize, kind)))
        for owner, name, handler in _HANDLED:
            stack.enter_context(_around(owner, name, handler))
        yield


def _in_block(original: Function, handler: Function) -> Function:
    """``handler(block, original, ...)`` for a thread in a block, and else ``original``."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        block = BLOCKS.current
        return handler(block, original, *args, **kwargs) if block else original(*args, **kwargs)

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
