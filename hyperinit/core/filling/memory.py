"""Host memory for shards."""

from __future__ import annotations

import math
import mmap

import numpy as np

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.layout.boxes import Shape

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def host_array(shape: Shape, dtype: DType) -> Array:
    """Untouched memory, aligned for vector code."""
    size = math.prod(shape) * dtype.itemsize
    if size >= HUGE_PAGE and hasattr(mmap, "MAP_PRIVATE"):
        # With no padding, the system merges neighbours: it allows only so many mappings.
        return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype).reshape(shape)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)
