"""Element types. Inside hyperinit a dtype is always NumPy's, extended by ml_dtypes."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from hyperinit.core.errors import UsageError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"

FLOAT32: DType = np.dtype("float32")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

# The frameworks read "float" as 32 bits, and NumPy as 64.
_ALIASES = {"float": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def as_dtype(dtype: object) -> DType:
    """Translate a name, a NumPy type or any framework's dtype, which all print as their name."""
    if isinstance(dtype, np.dtype):
        return dtype
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return np.dtype(dtype)
    return _named(str(dtype))


@functools.cache
def _named(spelling: str) -> DType:
    name = spelling.rpartition(".")[2].lower()
    try:
        dtype = np.dtype(_ALIASES.get(name, name))
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not (dtype.kind in "biuc" or is_floating(dtype)):
        raise UsageError(f"Unknown dtype {spelling!r}. Use a name such as 'float32' or 'bfloat16'.")
    return dtype


@functools.cache
def is_floating(dtype: DType) -> bool:
    """Whether this is a real floating-point type, bfloat16 and float8 included."""
    return "float" in dtype.name


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and is_floating(dtype)
