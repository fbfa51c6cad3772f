"""Decides what each of Paddle's operations does inside a block.

Real operands give real results. Randomness and deferred operands give deferred ones: by a formula
where there is one, and else by replay. Reading a value computes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from hyperinit.core.errors import warn
from hyperinit.platforms.paddle import arrays, guards, internals, records
from hyperinit.platforms.paddle.current import Block
from hyperinit.platforms.paddle.records import Memory
from hyperinit.platforms.paddle.replay import Call, record_call, tensors_in, write, zeros_for
from hyperinit.platforms.paddle.writes import ELEMENTWISE, FORMULAS
from hyperinit.plugins import Constant, Recipe, Unwritten

_RANDOM = {
    *("gaussian", "gaussian_inplace", "gaussian_inplace_", "truncated_gaussian_random"),
    *("uniform", "uniform_inplace", "uniform_inplace_", "uniform_random_batch_size_like"),
    *("randint", "randperm", "random", "random_", "bernoulli", "binomial", "multinomial"),
    *("poisson", "exponential_", "standard_gamma", "dirichlet", "gumbel_softmax", "rrelu"),
    *("dropout", "dropout_", "shuffle_batch", "top_p_sampling"),
}
_ALLOCATING = {"empty", "empty_like", "full", "full_like"}
_LARGE = 1 << 16  # elements
_NEEDS_LAYOUT_ONLY = {
    *("shape", "shape64", "numel", "is_empty"),
    *("strides", "stride", "get_strides", "offset", "_offset", "is_contiguous"),
}
_NEEDS_VALUES = {
    *("numpy", "_getitem_from_offset", "__dlpack__"),
    *("__bool__", "__float__", "__int__", "__index__", "__complex__"),
    # The shapes of these results depend on the values.
    *("nonzero", "masked_select", "unique", "unique_consecutive", "bincount", "arange"),
    *("repeat_interleave_with_tensor_index", "linspace", "logspace", "sequence_mask"),
}
# The positions of the arguments that are written, where that is not "the first, if in place".
_WRITTEN = {
    **dict.fromkeys(("set_value", "set_tensor", "_setitem_dygraph", "contiguous"), (0,)),
    **dict.fromkeys(("batch_norm", "sync_batch_norm_"), (1, 2)),
    "assign_out_": (1,),
}
# These point a tensor at the memory of another: the positions of the two.
_REBINDING = {"_set_impl": (0, 1), "set_data": (0, 1), "_share_underline_tensor_to": (1, 0)}
_DETACHING = {"detach", "data"}


def dispatch(block: Block, call: Call) -> Any:
    """Run or record a call. The block must be suspended, so that Paddle behaves as usual."""
    tensors = call.tensors()
    deferred = [record for record in map(block.record_of, tensors) if record]
    if call.name in _REBINDING:
        return _rebind(block, call, *(call.args[index] for index in _REBINDING[call.name]))
    creates = block.defers and (call.name in _RANDOM or call.name in _ALLOCATING)
    if call.name == "get_tensor" or not (deferred or (creates and paddle.in_dynamic_mode())):
        return _run_real(block, call, tensors)
    if call.name == "data_ptr":
        return guards.address_of(tensors[0])
    if call.name in _NEEDS_LAYOUT_ONLY:
        return _run_real(block, call.map(_on_tensors(lambda _: zeros_for(deferred[0]))), [])
    if _needs_values(block, call):
        return call.map(_on_tensors(block.read)).run()

    if any(isinstance(each, np.ndarray) for each in (*call.args, *call.kwargs.values())):
        block.other_generators.warn_if_used()
    written = _written(call)
    if not all(block.defer(tensor) for tensor in written):
        if block.defers and call.name in _RANDOM:
            warn_of_real_draw(written[0])
        return call.map(_on_tensors(block.read)).run()  # It writes to a tensor that stays real.
    recipe = _by_formula(block, call)
    if recipe is None and call.name in _ALLOCATING and not deferred and not written:
        return _run_real(block, call, tensors)
    if recipe is None:
        result = record_call(block, call, written, random=call.name in _RANDOM)
    elif written:
        write(block, written[0], recipe)
        result = written[0] if call.name not in ("set_value", "set_tensor") else None
    elif call.name in _ALLOCATING:
        return _allocated(block, recipe)
    else:
        result = block.new_tensor(Memory(recipe), waits=any(each.waits for each in deferred))
    if paddle.is_grad_enabled() and call.name not in _DETACHING:
        _inherit_gradients(tensors, result)
    return result


def warn_of_real_draw(tensor: Any) -> None:
    warn(
        f"Tensor {tensor.name!r} is real and was not made in a block, so its random values are "
        "drawn now from Paddle's generator, and materialize's seed has no effect on them. Make "
        "it inside a block, or seed that generator alike on every rank."
    )


def _on_tensors(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda each: change(each) if isinstance(each, paddle.Tensor) else each


def _run_real(block: Block, call: Call, tensors: list[Any]) -> Any:
    result = call.run()
    for output in tensors_in(result) if block.defers else ():
        if internals.has_storage(output) and not any(output is each for each in tensors):
            viewed = (each for each in tensors if internals.share_storage(each, output))
            records.note_real(output, next(viewed, None))
    return result


def _allocated(block: Block, recipe: Recipe) -> Any:
    """Large constants may become parameters, so they get no memory before the block ends."""
    tensor = block.new_tensor(Memory(recipe))
    if isinstance(recipe, Unwritten) or math.prod(recipe.shape) >= _LARGE:
        return tensor
    real = paddle.to_tensor(block.read(tensor))
    records.note_real(real)
    return real


def _needs_values(block: Block, call: Call) -> bool:
    if call.name == "_getitem_dygraph":
        indices = tensors_in(call.args[1:])
        return any(index.dtype == paddle.bool and block.record_of(index) for index in indices)
    return call.name in _NEEDS_VALUES


def _written(call: Call) -> list[Any]:
    in_place = call.name.endswith("_") and not call.name.endswith("__")
    positions = _WRITTEN.get(call.name, (0,) if in_place else ())
    given = [call.args[index] for index in positions if index < len(call.args)]
    if in_place and not call.args:
        given = call.tensors()[:1]
    return tensors_in([*given, call.kwargs.get("out")])


def _by_formula(block: Block, call: Call) -> Recipe | None:
    options = [key for key, value in call.kwargs.items() if value is not None]
    if call.name not in FORMULAS or set(options) - {"out", "name", "blocking", "non_blocking"}:
        return None
    call = replace(call, kwargs={})
    if call.name.endswith("_like"):  # Only the shape counts, so copy no values.
        operands = call.args
    else:
        operands = call.map(_on_tensors(block.recipe_of)).args
    try:
        return FORMULAS[call.name](*operands) or _folded(call, operands)
    except TypeError:  # One of the other signatures that Paddle accepts.
        return None


def _folded(call: Call, operands: tuple[Any, ...]) -> Recipe | None:
    """Arithmetic on constants is a constant, which Paddle computes from one element of each."""
    recipes = [each for each in operands if isinstance(each, Recipe)]
    if call.name not in ELEMENTWISE or not all(isinstance(each, Constant) for each in recipes):
        return None
    if any(isinstance(each, np.ndarray | list | tuple) for each in operands):
        return None
    samples = [
        arrays.to_tensor(each.value.reshape((1,) * len(each.shape)).copy())
        if isinstance(each, Constant)
        else each
        for each in operands
    ]
    value = arrays.to_array(call.function(*samples))
    shape = np.broadcast_shapes(*(recipe.shape for recipe in recipes))
    return Constant(shape, value.dtype, value.reshape(()))


def _rebind(block: Block, call: Call, target: Any, source: Any) -> Any:
    if not block.record_of(target) and not block.record_of(source):
        call.run()
        return records.note_real(target, source) if records.is_noted(target) else None
    if not block.defer(target):
        return call.map(lambda each: block.read(each) if each is source else each).run()
    record = block.defer(source)
    memory, view = (
        (record.memory, record.view) if record else (Memory(block.recipe_of(source)), None)
    )
    if source.is_dist() and not internals.has_storage(source):
        internals.replace_storage(target, source)
    elif source.is_dist():
        blank = internals.without_storage(source.shape, source.dtype)
        internals.replace_storage(target, records.laid_out_like(source, blank))
    block.attach(target, memory, view)
    return None


def _inherit_gradients(operands: list[Any], result: Any) -> None:
    if not all(operand.stop_gradient for operand in operands):
        for output in tensors_in(result):
            if paddle.is_floating_point(output) and not any(output is each for each in operands):
                output.stop_gradient = False
