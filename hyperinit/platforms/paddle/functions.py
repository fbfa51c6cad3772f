"""What Paddle's constructors and initialisers do inside a block.

Each takes the block, then the function that it stands in for, and then that one's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from hyperinit.platforms.paddle import (
    arrays,
    guards,
    initializers,
    internals,
    layouts,
    modules,
    records,
    settling,
)
from hyperinit.platforms.paddle.current import Block, outside_blocks
from hyperinit.platforms.paddle.recorder import warn_of_real_draw
from hyperinit.platforms.paddle.records import Memory
from hyperinit.platforms.paddle.replay import write
from hyperinit.plugins import RecipeError, Unwritten

Function = Callable[..., Any]


def get_place(block: Block, original: Function, /, tensor: Any) -> Any:
    """Code asks a tensor for its place to put others there."""
    return internals.default_place() if records.record_of(tensor) else original(tensor)


def initialize(
    kind: type, block: Block, original: Function, /, init: Any, var: Any, *args: Any, **kwargs: Any
) -> Any:
    with outside_blocks():
        find = block.defer if block.defers else block.record_of
        if not isinstance(var, paddle.Tensor) or not find(var):
            if block.defers and initializers.draws(kind, init):
                warn_of_real_draw(var)
            result = original(init, var, *args, **kwargs)
            if isinstance(var, internals.Parameter) and not block.defers:
                arrays.move(var, block.device)
            return result
        if recipe := initializers.recipe_for(kind, init, var):
            if isinstance(init, paddle.nn.initializer.Assign):
                block.other_generators.warn_if_used()
            if kind in initializers.IN_PLACE:
                write(block, var, recipe)
            else:
                block.attach(var, Memory(recipe))
            return None
    return original(init, var, *args, **kwargs)


def initialize_now(
    block: Block, original: Function, /, init: Any, param: Any, *args: Any, **kwargs: Any
) -> Any:
    """The innermost block wins over `LazyGuard`, which any thread may have entered."""
    return init.forward(param, *(args or [kwargs.get("block")]))


def initialize_lazy(block: Block, original: Function, /, parameter: Any) -> None:
    """Its initialiser is recorded, or has run."""
    with outside_blocks():
        block.record_of(parameter)


def set_init_function(block: Block, original: Function, /, parameter: Any, function: Any) -> None:
    with outside_blocks():
        original(parameter, function)
        block.record_of(parameter)


def new_tensor(block: Block, original: Function, /, tensor: Any, *args: Any, **kwargs: Any) -> None:
    source = args[0] if args else kwargs.get("value")
    with outside_blocks():
        record = block.record_of(source) if isinstance(source, paddle.Tensor) else None
        if record and "process_mesh" in kwargs:
            layouts.check_placements(source, kwargs["placements"])
            original(tensor, *args, **kwargs)
            records.restore_shape(source, tensor)
            internals.set_init_function(tensor, record.copy())
            block.record_of(tensor)
        elif record:
            original(tensor)
            block.attach(tensor, record.memory, record.view).waits = record.waits
        elif block.defers and args and not kwargs and all(type(size) is int for size in args):
            original(tensor)
            block.attach(tensor, Memory(Unwritten(args, "float32")))
        else:
            original(tensor, *args, **kwargs)
            if block.defers and isinstance(source, np.ndarray):
                block.other_generators.warn_if_used()
            if block.defers and internals.has_storage(tensor):
                records.note_real(tensor, source if isinstance(source, paddle.Tensor) else None)


def new_parameter(
    block: Block, original: Function, /, parameter: Any, *args: Any, **kwargs: Any
) -> None:
    with outside_blocks():
        original(parameter, *args, **kwargs)
        if block.defers:
            block.attach(parameter, Memory(Unwritten(tuple(parameter.shape), parameter.dtype)))


def new_parameter_from(
    block: Block, original: Function, /, parameter: Any, data: Any = None, *args: Any, **kwargs: Any
) -> None:
    with outside_blocks():
        if data is None or not block.defers:
            original(parameter, data if data is None else block.read(data), *args, **kwargs)
            return
        original(parameter, internals.without_storage(data.shape, data.dtype), *args, **kwargs)
        block.attach(parameter, Memory(Unwritten(tuple(data.shape), data.dtype)))
    internals.replace_storage(parameter, data)


def deep_copy(block: Block, original: Function, /, tensor: Any, memo: dict[int, Any]) -> Any:
    with outside_blocks():
        if not block.record_of(tensor):
            twin = original(tensor, memo)
            if block.defers:
                records.note_real(twin)
            # The only real parameters that are noted are running statistics.
            is_weight = isinstance(twin, internals.Parameter) and not records.is_noted(tensor)
            if is_weight and block.defers and (record := block.defer(twin)):
                record.waits = True
            return twin
    return guards.deep_copy(tensor, memo)


def copy_to(block: Block, original: Function, /, parameter: Any, *args: Any) -> Any:
    if records.record_of(parameter):
        return guards.deep_copy(parameter, {})
    with outside_blocks():
        return original(parameter, *args)


def new_layer(block: Block, original: Function, /, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    block.layers[id(layer)] = layer


def register(block: Block, original: Function, /, layer: Any, name: str, value: Any) -> None:
    original(layer, name, value)
    if isinstance(value, paddle.Tensor | paddle.nn.Layer) and block.defers:
        with outside_blocks():
            if id(layer) not in block.layers:  # An earlier block's model may have a new tie.
                block.changed[id(layer)] = layer
            if isinstance(value, paddle.Tensor):
                _settle_buffer(block, layer, name)


def register_buffer(
    block: Block, original: Function, /, layer: Any, name: str, *args: Any, **kwargs: Any
) -> None:
    original(layer, name, *args, **kwargs)
    if block.defers:
        with outside_blocks():
            _settle_buffer(block, layer, name)


def _settle_buffer(block: Block, layer: Any, name: str) -> None:
    buffers = internals.own_buffers(layer)
    if modules.is_running_statistic(layer, name) and name not in buffers:
        statistic = getattr(layer, name)
        record = block.record_of(statistic)
        if record and not (block.include_buffers or record.recipe.random or record.recipe.external):
            settling.make_real([(statistic, record)])
    elif block.include_buffers and (buffer := buffers.get(name)) is not None:
        record = block.defer(buffer)
        if record is None and internals.has_storage(buffer):
            if id(buffer) not in block.buffer_copies:
                blank = internals.without_storage(buffer.shape, buffer.dtype)
                twin = records.laid_out_like(buffer, blank)
                block.attach(twin, Memory(block.recipe_of(buffer)))
                block.buffer_copies[id(buffer)] = (buffer, twin)
            buffers[name] = block.buffer_copies[id(buffer)][1]
            record = block.record_of(buffers[name])
        if record:
            record.is_buffer = True


def cast_tensor(block: Block, original: Function, /, layer: Any, *args: Any) -> Any:
    return guards.cast_in_place(*args)


def new_embedding(
    block: Block, original: Function, /, layer: Any, *args: Any, **kwargs: Any
) -> None:
    """Paddle skips the padding row of a weight without storage."""
    original(layer, *args, **kwargs)
    row = internals.padding_row(layer)
    if row is not None and records.record_of(layer.weight):
        layer.weight[row] = 0.0


def flatten(block: Block, original: Function, /, layer: Any) -> None:
    original(layer)
    if layer.could_use_cudnn and any(map(records.record_of, layer.parameters())):
        internals.forget_fused_weight(layer)


def fuse(block: Block, original: Function, /, weights: Any, *args: Any) -> Any:
    return None if any(map(records.record_of, weights)) else original(weights, *args)


def local_part(block: Block, original: Function, /, tensor: Any) -> Any:
    with outside_blocks():
        return guards.refuse_local_part(tensor) if block.record_of(tensor) else original(tensor)


def save(block: Block, original: Function, /, state: Any, *args: Any, **kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: real(each) for key, each in value.items()}
        if isinstance(value, paddle.Tensor) and value.is_dist() and block.record_of(value):
            guards.refuse_if_deferred(value)
        return block.read(value) if isinstance(value, paddle.Tensor) else value

    with outside_blocks():
        return original(real(state), *args, **kwargs)


def reshard(
    block: Block, original: Function, /, dist_tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    if internals.init_function(dist_tensor) and not internals.has_storage(dist_tensor):
        raise RecipeError(
            f"Tensor {dist_tensor.name!r} is deferred, so Paddle cannot reshard it. Give "
            "shard_tensor the layout that it should have, or reshard it after materialize."
        )
    return original(dist_tensor, *args, **kwargs)
