"""What Paddle's constructors and initialisers do inside a block.

Each handler takes the block, the function that it stands in for, and that one's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import stream
from paddle.nn import Layer

from hyperinit.platforms.paddle import (
    arrays,
    guards,
    initializers,
    internals,
    layers,
    layouts,
    operands,
    records,
)
from hyperinit.platforms.paddle.internals import Parameter
from hyperinit.platforms.paddle.operators import warn_of_real_draw
from hyperinit.platforms.paddle.records import outside_blocks
from hyperinit.platforms.paddle.replay import tensors_in
from hyperinit.plugins import RecipeError, Unwritten
from hyperinit.recording.blocks import Block
from hyperinit.recording.conditions import is_guard
from hyperinit.recording.generators import warn_of_seeding

Function = Callable[..., Any]
HANDLERS: list[tuple[Any, str, Function]] = []


def handles(*targets: tuple[Any, str], suspended: bool = True) -> Callable[[Function], Function]:
    """Put a handler in place of methods. Unless ``suspended``, what it calls is recorded."""

    def add(handler: Function) -> Function:
        wrapped = records.BLOCKS.enter(None)(handler) if suspended else handler
        HANDLERS.extend((owner, name, wrapped) for owner, name in targets)
        return handler

    return add


def get_place(block: Block, original: Function, /, tensor: Any) -> Any:
    """Code asks a tensor for its place to put others there."""
    record = records.record_of(tensor)
    return internals.as_place(records.place_of(record.storage)) if record else original(tensor)


@handles((Tensor, internals.MEMORY_METHOD), suspended=False)
def has_memory(block: Block, original: Function, /, tensor: Any) -> bool:
    """A constructor must not skip the writes that it takes for wasted, so it is told yes."""
    if original(tensor):
        return True
    return internals.init_function(tensor) is not None and is_guard("paddle", Layer)


def initialize(
    kind: type, block: Block, original: Function, /, init: Any, var: Any, *args: Any, **kwargs: Any
) -> Any:
    with outside_blocks():
        find = operands.writable if block.defers else operands.use
        if not isinstance(var, Tensor) or not find(var):
            if block.defers and initializers.draws(kind, init):
                warn_of_real_draw(var)
            result = original(init, var, *args, **kwargs)
            if isinstance(var, Parameter) and not block.defers:
                arrays.move(var, block.device)
            return result
        if recipe := initializers.recipe_for(kind, init, var):
            if isinstance(init, paddle.nn.initializer.Assign):
                block.recording.other_generators.warn_if_used()
            if kind in initializers.IN_PLACE:
                records.write(var, recipe)
            else:
                records.attach(var, recipe)
            return None
    return original(init, var, *args, **kwargs)


HANDLERS += (
    (kind, "__call__" if "__call__" in vars(kind) else "forward", partial(initialize, kind))
    for kind in internals.SETTINGS
)


@handles((internals.Initializer, "__call__"), suspended=False)
def initialize_now(
    block: Block, original: Function, /, init: Any, param: Any, *args: Any, **kwargs: Any
) -> Any:
    """The innermost block wins over `LazyGuard`, which any thread may have entered."""
    return init.forward(param, *(args or [kwargs.get("block")]))


@handles((Parameter, "initialize"))
def initialize_lazy(block: Block, original: Function, /, parameter: Any) -> None:
    """Its initialiser is recorded, or has run."""
    operands.use(parameter)


@handles((Parameter, "set_init_func"))
def set_init_function(block: Block, original: Function, /, parameter: Any, function: Any) -> None:
    original(parameter, function)
    operands.use(parameter)


@handles((Tensor, "__init__"))
def new_tensor(block: Block, original: Function, /, tensor: Any, *args: Any, **kwargs: Any) -> None:
    source = args[0] if args else kwargs.get("value")
    record = operands.use(source) if isinstance(source, Tensor) else None
    if record and "process_mesh" in kwargs:
        layouts.check_placements(source, kwargs["placements"])
        original(tensor, *args, **kwargs)
        records.record_of(source)  # This restores the shape that Paddle has shrunk.
        records.attach_copy(tensor, record)
    elif record:
        original(tensor)
        records.attach(tensor, record.storage, record.view)
    elif block.defers and args and not kwargs and all(type(size) is int for size in args):
        original(tensor)
        records.attach(tensor, Unwritten(args, "float32"))
    else:
        original(tensor, *args, **kwargs)
        if block.defers and isinstance(source, np.ndarray):
            block.recording.other_generators.warn_if_used()
        if block.defers and internals.has_memory(tensor):
            records.note_real(tensor, source if isinstance(source, Tensor) else None)


@handles((Parameter, internals.INIT_BY_SHAPE))
def new_parameter(
    block: Block, original: Function, /, parameter: Any, *args: Any, **kwargs: Any
) -> None:
    original(parameter, *args, **kwargs)
    if block.defers:
        _defer_new(parameter)


@handles((Parameter, internals.INIT_BY_TENSOR), suspended=False)
def new_parameter_from(
    block: Block, original: Function, /, parameter: Any, data: Any = None, *args: Any, **kwargs: Any
) -> None:
    with outside_blocks():
        if data is None or not block.defers:
            original(parameter, operands.read(data), *args, **kwargs)
            return
        original(parameter, internals.without_memory(data.shape, data.dtype), *args, **kwargs)
        _defer_new(parameter)
    internals.replace_data(parameter, data)


def _defer_new(parameter: Any) -> None:
    record = records.attach(parameter, Unwritten(tuple(parameter.shape), parameter.dtype))
    record.storage.parameter = True


@handles((Tensor, "__deepcopy__"), (Parameter, "__deepcopy__"))
def deep_copy(block: Block, original: Function, /, tensor: Any, memo: dict[int, Any]) -> Any:
    if not operands.use(tensor):
        twin = original(tensor, memo)
        if block.defers:
            records.note_real(twin)
        # The only real parameters that a block has made are running statistics.
        is_weight = isinstance(twin, Parameter) and not records.storage_of(tensor)
        if is_weight and block.defers and (record := operands.writable(twin)):
            record.storage.parameter = True
        return twin
    return guards.deep_copy(tensor, memo)


@handles((Parameter, internals.COPY_METHOD))
def copy_to(block: Block, original: Function, /, parameter: Any, place: Any, *args: Any) -> Any:
    if not records.record_of(parameter):
        return original(parameter, place, *args)
    return cast_tensor(block, original, None, guards.deep_copy(parameter, {}), place, None, True)


@handles((Layer, "__init__"), (Layer, "__setstate__"), suspended=False)
def new_layer(block: Block, original: Function, /, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    block.recording.note_layer(layer)


@handles((Layer, "__setattr__"), (Layer, "register_buffer"), suspended=False)
def register(
    block: Block, original: Function, /, layer: Any, name: str, *args: Any, **kwargs: Any
) -> None:
    """Assigning a tensor to a layer makes it a buffer, as `register_buffer` does."""
    original(layer, name, *args, **kwargs)
    if not block.defers or internals.TABLES[1] not in vars(layer):
        return
    buffers = internals.own_buffers(layer)
    if (buffer := buffers.get(name)) is not None:
        with outside_blocks():
            if operands.use(buffer) or internals.has_memory(buffer):
                buffers[name] = block.recording.register_buffer(
                    layer, buffer, block.include_buffers
                )
    elif layers.is_running_statistic(layer, name):
        with outside_blocks():
            statistic = internals.own_parameters(layer).get(name)
            if statistic is not None and (record := operands.use(statistic)):
                record.storage.parameter = False
                block.recording.register_buffer(layer, statistic, block.include_buffers)
                block.recording.settle(record.storage)


@handles((Layer, internals.CAST_METHOD))
def cast_tensor(
    block: Block, original: Function, /, layer: Any, tensor: Any, place: Any, *settings: Any
) -> Any:
    """A deferred tensor remembers where it is moved to, and is filled there."""
    if not (record := operands.use(tensor)):
        return original(layer, tensor, place, *settings)
    guards.cast_in_place(tensor, None, *settings)
    record.storage.place = place or record.storage.place
    return tensor


@handles((paddle.nn.Embedding, "__init__"), suspended=False)
def new_embedding(
    block: Block, original: Function, /, layer: Any, *args: Any, **kwargs: Any
) -> None:
    """Paddle skips the padding row of a weight without memory."""
    original(layer, *args, **kwargs)
    row = internals.padding_row(layer)
    if row is not None and records.record_of(layer.weight):
        layer.weight[row] = 0.0


@handles((internals.RNNBase, "flatten_parameters"), suspended=False)
def flatten(block: Block, original: Function, /, layer: Any) -> None:
    original(layer)
    if layer.could_use_cudnn and any(map(records.record_of, layer.parameters())):
        internals.forget_fused_weight(layer)


@handles(internals.FUSING, suspended=False)
def fuse(block: Block, original: Function, /, weights: Any, *args: Any) -> Any:
    return None if any(map(records.record_of, weights)) else original(weights, *args)


@handles((paddle, "seed"), (paddle, "manual_seed"))
def seed(block: Block, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if block.defers:
        warn_of_seeding("Paddle", Layer)
    return original(*args, **kwargs)


@handles((Tensor, internals.LOCAL_METHOD))
def local_part(block: Block, original: Function, /, tensor: Any) -> Any:
    return guards.refuse_local_part(tensor) if operands.use(tensor) else original(tensor)


@handles(*internals.SAVING)
def save(block: Block, original: Function, /, state: Any, *args: Any, **kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: real(each) for key, each in value.items()}
        if isinstance(value, Tensor) and value.is_dist() and operands.use(value):
            guards.refuse_if_deferred(value)
        return operands.read(value)

    return original(real(state), *args, **kwargs)


@handles(*((stream, name) for name in stream.__all__))
def collective(block: Block, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """It needs real tensors, such as those from `paddle.empty` that it is to fill."""
    for tensor in tensors_in((args, kwargs)):
        record = operands.use(tensor)
        if record and record.same_on_all_ranks and original.__name__ == "broadcast":
            return None
        if record and record.storage.waits:
            raise RecipeError(
                f"Tensor {tensor.name!r} is deferred, so {original.__name__} cannot use it. "
                "Communicate after hyperinit.materialize, which gives equal weights to ranks "
                "that pass one seed."
            )
        if record:
            block.recording.settle(record.storage)
    return original(*args, **kwargs)
