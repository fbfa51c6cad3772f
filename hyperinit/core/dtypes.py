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
    """Translate whatever `numpy.dtype` takes, or a framework's dtype that prints as its name."""
    if isinstance(dtype, np.dtype):
        return dtype
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return np.dtype(dtype)
    found = _named(str(dtype))
    if found is None and dtype is not None:  # NumPy takes None for float64.
        found = _numeric(dtype)
    if found is None:
        raise UsageError(
            f"Unknown dtype {str(dtype)!r}. Use a name such as 'float32' or 'bfloat16'."
        )
    return found


@functools.cache
def _named(spelling: str) -> DType | None:
    name = spelling.rpartition(".")[2]
    if len(name.lstrip("<=")) > 1:  # NumPy's letters differ by case: "B" is uint8, and "b" int8.
        name = name.lower()
    return _numeric(_ALIASES.get(name, name))


def _numeric(spelling: Any) -> DType | None:
    try:
        dtype: DType = np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError):
        return None
    return dtype if dtype.kind in "biuc" or is_floating(dtype) else None


@functools.cache
def is_floating(dtype: DType) -> bool:
    """Whether this is a real floating-point type, bfloat16 and float8 included."""
    return "float" in dtype.name


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and is_floating(dtype)
