"""Weights of a wrapper subclass, such as torchao's. They keep their class through a fill.

A transparent one only wraps its values, and is filled through the tensor inside. An opaque one,
such as a quantised weight, takes values only through its own ``copy_``.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU
from hyperinit.plugins import UsageError

_take_plain_values: weakref.WeakSet[type] = weakref.WeakSet()  # the classes that were tried


def is_opaque(tensor: torch.Tensor) -> bool:
    return internals.is_wrapper(internals.local_tensor(tensor))


def no_recipe(tensor: torch.Tensor) -> str:
    return (
        f"is a deferred {type(internals.local_tensor(tensor)).__name__}, which keeps its "
        "values in a form of its own. Quantise or convert the model after materialize or load."
    )


def copy_into(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """As ``load_state_dict`` does it. Dispatch must be on, or the wrapper would be written to."""
    with torch.no_grad():
        internals.local_wrapper(tensor).copy_(internals.local_wrapper(source))


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    """A wrapper's own ``clone`` may quantise it anew."""
    if not hasattr(tensor, "__tensor_flatten__") or not is_opaque(tensor):
        return tensor.detach().clone()
    names, context = tensor.__tensor_flatten__()
    inner = {name: cloned(getattr(tensor, name)) for name in names}
    return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def check_load(tensor: torch.Tensor, source: torch.Tensor | None) -> None:
    """Try on a copy whether a wrapper takes ``source``, by default plain values."""
    wrapper = internals.local_wrapper(tensor)
    kind, opaque = internals.plain_class(wrapper), is_opaque(tensor)
    if opaque and tensor.is_meta:
        raise UsageError(no_recipe(tensor))
    if not internals.is_wrapper(wrapper) or (source is None and kind in _take_plain_values):
        return
    try:
        with torch.random.fork_rng(devices=[]):  # Some round at random.
            _try_copy(wrapper, source, opaque)
    except Exception as error:
        given = "plain values" if source is None else f"the checkpoint's {type(source).__name__}"
        raise UsageError(
            f"is a {kind.__name__}, which does not take {given} ({type(error).__name__}: "
            f"{str(error)[:100]}). Load the model first, and quantise or convert it afterwards."
        ) from error
    if source is None:
        _take_plain_values.add(kind)


def _try_copy(wrapper: torch.Tensor, source: Any, opaque: bool) -> None:
    if opaque:
        values = torch.ones(wrapper.shape, dtype=wrapper.dtype, device=CPU)
        copy_into(cloned(wrapper), values if source is None else source)
        return
    shape = [min(size, 2) for size in wrapper.shape]
    inside = torch.zeros(shape, dtype=wrapper.dtype, device=CPU)
    copy_into(internals.rewrapped(wrapper, inside), torch.full_like(inside, 3))
    if not torch.equal(inside, torch.full_like(inside, 3)):
        raise NotImplementedError("it keeps them in a form of its own")
