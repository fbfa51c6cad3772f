"""Carries values, dtypes and device names between MindSpore and NumPy."""

from __future__ import annotations

from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor

from hyperinit.core.devices import neutral_device
from hyperinit.core.dtypes import BFLOAT16, Array, DType
from hyperinit.core.recipes.strided import Geometry
from hyperinit.platforms.mindspore import internals
from hyperinit.plugins import UsageError, as_dtype

_TARGETS = {"cpu": "CPU", "gpu": "GPU", "npu": "Ascend"}


def numpy_dtype(dtype: Any) -> DType:
    return as_dtype(internals.dtype_with_id(dtype) if isinstance(dtype, int) else dtype)


def as_shape(sizes: Any) -> tuple[int, ...]:
    return (sizes,) if isinstance(sizes, int) else tuple(map(int, sizes))


def mindspore_dtype(dtype: DType) -> Any:
    if dtype.kind not in "biufc" and dtype != BFLOAT16:
        raise UsageError(f"MindSpore cannot hold {dtype} here. Use bfloat16 or a NumPy type.")
    return mindspore.bool_ if dtype.kind == "b" else getattr(mindspore, dtype.name)


def local_tensor(tensor: Any) -> Any:
    """The part of hyper-parallel's DTensor that this rank holds. Any other tensor is its own.

    Its class moves between modules from version to version, so it is known by its attributes.
    """
    is_dtensor = hasattr(type(tensor), "to_local") and hasattr(type(tensor), "local_shape")
    return tensor.to_local() if is_dtensor else tensor


def to_array(tensor: Any) -> Array:
    """A real tensor's values. The array may share its memory."""
    if tensor.dtype == mindspore.bfloat16:  # With NumPy 2, asnumpy() raises.
        dense = tensor.contiguous()
        internals.synchronize()  # get_bytes does not wait for operators.
        return np.frombuffer(dense.get_bytes(), BFLOAT16).reshape(tensor.shape)
    array: Array = tensor.asnumpy()
    return array


def to_tensor(array: Array, device: str = "cpu") -> Any:
    """A tensor that, on the CPU, shares a writable array's memory."""
    mindspore_dtype(array.dtype)
    return moved(Tensor.from_numpy(array), device)


def place_in(base: Any, tensor: Any) -> Geometry | None:
    """Where a real tensor lies in the memory of a contiguous one, if it does."""
    if not tensor.size:
        return None
    internals.synchronize()  # On a device, a result has no address until its operator has run.
    if not 0 != tensor.untyped_storage().data_ptr() == base.untyped_storage().data_ptr():
        return None
    return Geometry(tensor.shape, tuple(tensor.stride()), tensor.storage_offset())


def moved(tensor: Any, device: str) -> Any:
    target = _TARGETS[device.partition(":")[0]]
    return tensor if tensor.device.startswith(target) else tensor.move_to(target)


def is_fill_device(name: str) -> bool:
    """Whether a deferred tensor goes there anyway: it is the meta device, or the accelerator."""
    accelerator = process_device().partition(":")[0]
    return name == "meta" or "cpu" != accelerator == neutral_device(name).partition(":")[0]


def process_device() -> str:
    """A process of MindSpore has one device beside the CPU at most."""
    target, index = mindspore.get_current_device()
    return "cpu" if target == "meta" else neutral_device(f"{target}:{index}")
