"""Between Paddle's real tensors and NumPy's arrays."""

from __future__ import annotations

import math
import mmap
import sys
from typing import Any

import numpy as np
import paddle

from hyperinit.core.dtypes import BFLOAT16, FLOAT32, Array, DType
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.kinds import constant_in
from hyperinit.platforms.paddle import internals
from hyperinit.plugins import Constant, Recipe, UsageError, Values, as_dtype

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def numpy_dtype(dtype: Any) -> DType:
    """Any of Paddle's spellings. Its old one for bfloat16 is uint16."""
    found = as_dtype("float64" if str(dtype) == "VarType.FP64" else dtype)
    return BFLOAT16 if found == np.uint16 else found


def paddle_dtype(dtype: DType) -> Any:
    native = getattr(paddle, dtype.name, None)
    if not isinstance(native, paddle.dtype) or as_dtype(native) != dtype:
        raise UsageError(f"Paddle has no dtype {dtype}. Choose another.")
    return native


def to_array(tensor: Any) -> Array:
    """A copy of a real tensor's values."""
    values: Array = tensor.numpy()
    return values.view(as_dtype(tensor.dtype))


def to_tensor(values: Array, place: Any = None) -> Any:
    """A tensor of a contiguous, writable array. On the CPU, the default, it shares its memory."""
    native = paddle_dtype(values.dtype)
    # Paddle reads uint16 as bfloat16, and takes no array of 8-bit floats.
    carrier: Any = np.uint16 if values.dtype == BFLOAT16 else values.dtype
    if values.dtype.name.startswith("float8"):
        carrier = np.uint8
    tensor = internals.without_memory((), "float32")
    tensor.get_tensor().set(values.view(carrier), paddle.CPUPlace(), True)
    tensor = tensor if tensor.dtype == native else tensor.view(native)
    stays = place is None or internals.as_place(place).is_cpu_place()
    return tensor if stays else internals.copied_to(tensor, place)


def untouched_zeros(shape: Shape, dtype: DType) -> Any:
    """A tensor that costs no memory until it is written, however large it is."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 20 or not hasattr(mmap, "MAP_PRIVATE"):
        return to_tensor(np.zeros(shape, dtype))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return to_tensor(np.frombuffer(memory, dtype).reshape(shape))


def recipe_of_values(values: Array) -> Recipe:
    """A recipe that takes over an array, or lets go of it if it holds one value throughout."""
    return constant_in(values) or Values(values)


def recipe_of_real(tensor: Any) -> Recipe:
    return recipe_of_values(to_array(tensor))


def constant(shape: Shape, dtype: DType, value: Any) -> Recipe:
    """A constant, rounded by Paddle's own rules."""
    if value in (0, 1):
        return Constant(shape, dtype, value)
    # Paddle rounds to float16 by way of float32, but 3.1 truncates in the second step.
    first = FLOAT32 if dtype == np.float16 else dtype
    return Constant(shape, dtype, to_array(internals.scalar(value, paddle_dtype(first))))


def move(tensor: Any, device: str) -> None:
    """Move a real tensor, keeping the object."""
    place = internals.place_named(device)
    if internals.has_memory(tensor) and str(tensor.place) != str(place):
        internals.replace_data(tensor, internals.copied_to(tensor, place))
