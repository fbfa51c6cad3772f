"""`init_on_device`, and the patches that are in place while any thread is inside one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from hyperinit.platforms.paddle import arrays, constructors, guards, internals, operands, pipelines
from hyperinit.platforms.paddle.constructors import Function
from hyperinit.platforms.paddle.host import HOST
from hyperinit.platforms.paddle.operators import dispatch
from hyperinit.platforms.paddle.records import BLOCKS, RECORDINGS, outside_blocks
from hyperinit.platforms.paddle.replay import Call
from hyperinit.plugins import UsageError, patched
from hyperinit.recording.blocks import Block, Recording, recording_for
from hyperinit.recording.patching import SharedPatches
from hyperinit.recording.records import Storage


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


@contextmanager
def _patches() -> Iterator[None]:
    tensor = paddle.Tensor
    handlers = [(tensor, name, _recorder(name)) for name in internals.TENSOR_METHODS]
    handlers += [*constructors.HANDLERS, (*internals.SYNCHRONIZING, pipelines.synchronize)]
    getters = {name: _recorder(name) for name in ("data", "strides", "offset")}
    getters["place"] = constructors.get_place
    with ExitStack() as stack:
        stack.callback(id, guards.ClassGuards.held())  # They must not go from under our patches.
        stack.enter_context(_operators_recorded())
        for name, handler in getters.items():
            original = getattr(tensor, name)
            setter = _in_block(original.__set__, _recorder(f"set_{name}"))
            stack.enter_context(
                patched(tensor, name, property(_in_block(original.__get__, handler), setter))
            )
        for owner, name, handler in handlers:
            if hasattr(owner, name) or name not in internals.OPTIONAL:
                stack.enter_context(patched(owner, name, _in_block(getattr(owner, name), handler)))
        yield


@functools.cache
def _in_block(original: Function, handler: Function) -> Function:
    """``handler(block, original, ...)`` for a thread in a block, and else ``original``."""
    paddles = functools.update_wrapper(functools.partial(internals.call, original), original)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        block = BLOCKS.current
        return handler(block, paddles, *args, **kwargs) if block else paddles(*args, **kwargs)

    return functools.update_wrapper(replacement, original)


@functools.cache
def _recorder(name: str) -> Function:
    def handler(block: Block, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with outside_blocks():
            return dispatch(block, Call(name, original, args, kwargs))

    return handler


@contextmanager
def _operators_recorded() -> Iterator[None]:
    """There are some 1,500, so they are swapped in bulk."""
    bindings = internals.operator_bindings()
    originals = [namespace[key] for namespace, key, _ in bindings]
    try:
        for (namespace, key, name), original in zip(bindings, originals, strict=True):
            namespace[key] = _in_block(original, _recorder(name))
        yield
    finally:
        for (namespace, key, _), original in zip(bindings, originals, strict=True):
            namespace[key] = original


_PATCHES = SharedPatches(_patches)
