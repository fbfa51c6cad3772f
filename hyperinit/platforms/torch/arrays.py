"""PyTorch's tensors as NumPy arrays and back, without copies."""

from __future__ import annotations

import functools

import numpy as np
import torch

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.layout.boxes import Shape
from hyperinit.plugins import UsageError, as_dtype

CPU = torch.device("cpu")
META = torch.device("meta")


def with_index(device: torch.device) -> torch.device:
    """The device as a tensor on it would report it."""
    if device.type == "cpu":
        return CPU
    if device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise UsageError(f"PyTorch has no dtype {dtype.name}.")
    return found


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(dtype)


class _Memory:
    """Lends a tensor's memory. ``Tensor.numpy`` would forbid resizing it, which engines do."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, size = tensor, tensor.element_size()
        strides = None if tensor.is_contiguous() else tuple(n * size for n in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": strides,
            "typestr": f"|V{size}",
        }


def as_array(tensor: torch.Tensor) -> Array:
    """A plain tensor's values, in its own memory if that is the host's."""
    return _lent(tensor.detach().resolve_conj().resolve_neg().cpu())


def empty_array(shape: Shape, dtype: DType) -> Array:
    """Untouched memory from PyTorch's allocator, which `as_tensor` hands back."""
    return _lent(torch.empty(shape, dtype=torch_dtype(dtype), device=CPU))


def _lent(tensor: torch.Tensor) -> Array:
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), numpy_dtype(tensor.dtype))
    return np.asarray(_Memory(tensor)).view(numpy_dtype(tensor.dtype))


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor in the memory of a writable, contiguous array."""
    dtype = torch_dtype(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=CPU)
    lender = getattr(array.base, "base", None)
    if isinstance(lender, _Memory) and lender.tensor.shape == array.shape:
        return lender.tensor.view(dtype) if lender.tensor.dtype != dtype else lender.tensor.detach()
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape).detach()
