"""Decides what each of Paddle's operations does inside a block.

Real operands give real results. Randomness and deferred operands give deferred ones: by a formula
where there is one, and else by replay. Reading a value computes it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from hyperinit.platforms.paddle import arrays, guards, internals, operands, records
from hyperinit.platforms.paddle.formulas import ELEMENTWISE, FORMULAS
from hyperinit.platforms.paddle.records import Record
from hyperinit.platforms.paddle.replay import Call, record_call, tensors_in, zeros_for
from hyperinit.plugins import Constant, Recipe
from hyperinit.recording.blocks import Block
from hyperinit.recording.replay import warn_of_draw_now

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
# These point a tensor at the storage of another: the positions of the two.
_REBINDING = {"_set_impl": (0, 1), "set_data": (0, 1), "_share_underline_tensor_to": (1, 0)}


def dispatch(block: Block, call: Call) -> Any:
    """Run or record a call. The block must be suspended, so that Paddle behaves as usual."""
    tensors = call.tensors()
    deferred = [record for record in map(operands.use, tensors) if record]
    if call.name in _REBINDING:
        return _rebind(call, *(call.args[index] for index in _REBINDING[call.name]))
    creates = block.defers and (call.name in _RANDOM or call.name in _ALLOCATING)
    if call.name == "get_tensor" or not (deferred or (creates and paddle.in_dynamic_mode())):
        return _run_real(block, call, tensors)
    if call.name == "data_ptr":
        return guards.address_of(tensors[0])
    if call.name in _NEEDS_LAYOUT_ONLY:
        zeros = zeros_for(deferred[0])
        return _run_real(block, call.map(lambda each: zeros if each is tensors[0] else each), [])
    if _needs_values(call):
        return _run_real(block, call.map(operands.read), tensors)

    if any(isinstance(each, np.ndarray) for each in (*call.args, *call.kwargs.values())):
        block.recording.other_generators.warn_if_used()
    written = _written(call)
    if not all(map(operands.writable, written)):
        if block.defers and call.name in _RANDOM:
            warn_of_real_draw(written[0])
        return call.map(operands.read).run()
    recipe = _by_formula(call)
    # Only a large constant is worth deferring, in case it becomes a parameter.
    small = isinstance(recipe, Constant) and math.prod(recipe.shape) < _LARGE
    if call.name in _ALLOCATING and not written and not deferred and (small or recipe is None):
        return _run_real(block, call, tensors)
    if recipe is None:
        result = record_call(call, written, draws=call.name in _RANDOM)
    elif written:
        records.write(written[0], recipe)
        result = written[0] if call.name not in ("set_value", "set_tensor") else None
    else:
        result = records.deferred(recipe)
    _inherit(call, deferred, result)
    if call.name in _ALLOCATING and small and not written:  # `ones_like(weight)`, say
        records.note_real(result := operands.read(result))
    return result


def warn_of_real_draw(tensor: Any) -> None:
    warn_of_draw_now(f"Tensor {tensor.name!r}", "is real and was not made in this block")


def _run_real(block: Block, call: Call, tensors: list[Any]) -> Any:
    result = call.run()
    for output in tensors_in(result) if block.defers else ():
        is_new = not any(output is each for each in tensors)
        if is_new and output.is_dense() and internals.has_memory(output):
            viewed = (t for t in tensors if t.is_dense() and internals.share_memory(t, output))
            records.note_real(output, next(viewed, None))
    return result


def _needs_values(call: Call) -> bool:
    if call.name == "_getitem_dygraph":
        indices = tensors_in(call.args[1:])
        return any(index.dtype == paddle.bool and operands.use(index) for index in indices)
    return call.name in _NEEDS_VALUES or call.name.startswith("sparse_")


def _written(call: Call) -> list[Any]:
    in_place = call.name.endswith("_") and not call.name.endswith("__")
    positions = _WRITTEN.get(call.name, (0,) if in_place else ())
    given = [call.args[index] for index in positions if index < len(call.args)]
    if in_place and not call.args:
        given = call.tensors()[:1]
    return tensors_in([*given, call.kwargs.get("out")])


def _by_formula(call: Call) -> Recipe | None:
    options = [key for key, value in call.kwargs.items() if value is not None]
    if call.name not in FORMULAS or set(options) - {"out", "name", "blocking", "non_blocking"}:
        return None
    call = replace(call, kwargs={})
    if not call.name.endswith("_like"):  # For those only the shape counts, so copy no values.
        call = call.map(lambda x: operands.recipe_of(x) if isinstance(x, paddle.Tensor) else x)
    try:
        return FORMULAS[call.name](*call.args) or _folded(call)
    except TypeError:  # One of the other signatures that Paddle accepts.
        return None


def _folded(call: Call) -> Recipe | None:
    """Arithmetic on constants is a constant, which Paddle computes from one element of each."""
    recipes = [each for each in call.args if isinstance(each, Recipe)]
    if call.name not in ELEMENTWISE or not all(isinstance(each, Constant) for each in recipes):
        return None
    if any(isinstance(each, np.ndarray | list | tuple) for each in call.args):
        return None
    on_samples = call.map(
        lambda each: (
            arrays.to_tensor(each.value.reshape((1,) * len(each.shape)).copy())
            if isinstance(each, Constant)
            else each
        )
    )
    value = arrays.to_array(on_samples.run_on_cpu())
    shape = np.broadcast_shapes(*(recipe.shape for recipe in recipes))
    return Constant(shape, value.dtype, value.reshape(()))


def _rebind(call: Call, target: Any, source: Any) -> Any:
    if not operands.use(target) and not operands.use(source):
        call.run()
        if records.storage_of(target):
            records.put_on(target, records.storage_of(source))
        return None
    if not operands.writable(target):
        return call.map(lambda each: operands.read(each) if each is source else each).run()
    record = operands.writable(source)
    if source.is_dist() and not internals.has_memory(source):
        internals.replace_data(target, source)
    elif source.is_dist():
        blank = internals.without_memory(source.shape, source.dtype)
        internals.replace_data(target, records.laid_out_like(source, blank))
    if record:
        records.attach(target, record.storage, record.view)
    else:
        records.attach(target, arrays.recipe_of_real(source))
    return None


def _inherit(call: Call, deferred: list[Record], result: Any) -> None:
    """Give new tensors what they take from a call beside their values."""
    tensors, storages = call.tensors(), [record.storage for record in deferred]
    places = [each for each in call.args if isinstance(each, internals.Place)]
    places += (storage.place for storage in storages if storage.place)
    allocates = call.name in _ALLOCATING
    needs_gradients = paddle.is_grad_enabled() and not all(each.stop_gradient for each in tensors)
    for output in tensors_in(result):
        record = records.record_of(output)
        if record is None or any(output is each for each in tensors):
            continue
        if record.storage not in storages:
            record.storage.place = places[0] if places else None
            record.storage.derived = not allocates and any(
                storage.parameter or storage.derived for storage in storages
            )
        if call.name == "data":
            record.data_of = weakref.ref(tensors[0])
        elif needs_gradients and not allocates and call.name != "detach":
            output.stop_gradient = not paddle.is_floating_point(output)
