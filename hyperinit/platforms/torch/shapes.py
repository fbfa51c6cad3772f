"""What an operator returns, as meta tensors.

Most of PyTorch's meta kernels are Python. They are slow, and the first one imports the compiler,
so the common cases are answered here.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.calls import Call
from hyperinit.platforms.torch.writes import fills_or_copies


def infer(call: Call) -> Any:
    """The call's return value. ``NotImplementedError`` means that only running it can tell."""
    in_place = len(call.written) == 1 and call.written[0] is call["self"]
    if fills_or_copies(call) and (in_place or not call.written):
        return _in_place(call) if in_place else _new(call)
    if call.op.is_pointwise and (in_place or (not call.written and _contiguous(call))):
        # One element shows the dtype, and has PyTorch check the arguments.
        probe = call.map(lambda t: torch.ones((1,) * t.ndim, dtype=t.dtype, device=CPU)).run()
        if isinstance(probe, torch.Tensor):
            if in_place:
                return _in_place(call)
            return torch.empty(_broadcast(call), dtype=probe.dtype, device=META)
    if call.op.name in ("_sample_dirichlet", "binomial") and not call.written:  # No meta kernels.
        return torch.empty(_broadcast(call), dtype=call.tensors[0].dtype, device=META)
    if call.op.name == "geqrf" and not call.written:  # Nor has this one.
        matrix = _on_meta(call["self"])
        return torch.empty_like(matrix), matrix.new_empty(
            *matrix.shape[:-2], min(matrix.shape[-2:])
        )
    try:
        return call.run_as(call.map(_on_meta, device=META, generator=None, pin_memory=None))
    except Exception as error:
        if call.op.needs_values:
            raise NotImplementedError from error
        raise


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _contiguous(call: Call) -> bool:
    return all(tensor.is_contiguous() for tensor in call.tensors)


def _broadcast(call: Call) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(tuple(tensor.shape) for tensor in call.tensors))
    except ValueError as error:
        raise RuntimeError(f"{call.op.name}: {error}") from None  # as PyTorch would


def _in_place(call: Call) -> torch.Tensor:
    target = call["self"]
    if len(call.tensors) > 1 and (shape := _broadcast(call)) != tuple(target.shape):
        raise RuntimeError(f"{call.op.name}: shape {shape} does not fit {tuple(target.shape)}.")
    return target


def _new(call: Call) -> torch.Tensor:
    if call.op.name in ("empty_strided", "empty_permuted", "new_empty_strided"):
        return call.map(_on_meta, device=META, pin_memory=None).run()
    template, dtype = call["self"], call["dtype"]
    if template is not None:
        dtype = dtype or template.dtype
    elif dtype is None and call.op.name == "full":
        dtype = torch.full((), call["fill_value"], device=CPU).dtype
    if template is None or call["size"] is not None:
        order = call["memory_format"]
        return torch.empty(call["size"] or (), dtype=dtype, device=META, memory_format=order)
    order = call["memory_format"] or torch.preserve_format
    if template.is_contiguous() and order in (torch.preserve_format, torch.contiguous_format):
        return torch.empty(template.shape, dtype=dtype, device=META)
    return torch.empty_like(template, dtype=dtype, device=META, memory_format=order)
