"""The loops over elements: in C where the extension was built, else in NumPy with the same bits.

Each runs on the calling thread, and in C without the GIL.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from hyperinit.core.dtypes import BFLOAT16, FLOAT32, Array, is_floating
from hyperinit.core.errors import UsageError, warn
from hyperinit.core.layout.boxes import index_of, slabs
from hyperinit.core.random.kernel import reference
from hyperinit.core.random.kernel.tables import erfinv_table
from hyperinit.core.random.kernel.transform import transform_of
from hyperinit.core.random.stream import Distribution, Key

# The C code that this processor runs, the fastest first.
VARIANTS: tuple[str, ...]
try:
    import hyperinit.core.random.kernel.native as native
except ImportError as error:
    VARIANTS, _absence = (), str(error)
else:
    VARIANTS, _absence = native.variants(), ""
variant = VARIANTS[0] if VARIANTS else None

# `Format` in tiles.h.
_FORMATS = {FLOAT32: 0, BFLOAT16: 1, np.dtype("float16"): 2}
_SCRATCH_ELEMENTS = 1 << 16
_first_use = threading.Lock()


def draw(
    distribution: Distribution, key: Key, out: Array, offset: int, strides: Sequence[int]
) -> None:
    """Give ``out[i, j, ...]`` the value at ``offset + i * strides[0] + j * strides[1] + ...``."""
    if len(strides) != out.ndim:
        raise UsageError(f"Give one stride for each dimension of {out.shape}, not {strides}.")
    transform = transform_of(distribution)
    if out.dtype not in _FORMATS:
        for box in slabs(out.shape, _SCRATCH_ELEMENTS):
            piece = out[index_of(box)]
            corner = sum(span.start * stride for span, stride in zip(box, strides, strict=True))
            values = np.empty(piece.shape, FLOAT32)
            draw(distribution, key, values, offset + corner, strides)
            convert(values, piece)
    elif variant is None:
        _warn_once_of_absence()
        reference.draw(transform, key, out, offset, strides)
    else:
        form = _FORMATS[out.dtype]
        native.draw(variant, transform, key.words, out, form, int(offset), tuple(strides))


def erfinv(values: Array) -> Array:
    """The inverse error function in float32, with the same bits everywhere."""
    values = np.require(values, FLOAT32, ["C_CONTIGUOUS", "ALIGNED"])
    out = np.empty(values.shape, FLOAT32)
    if variant is None:
        _warn_once_of_absence()
        reference.erfinv(values.reshape(-1), out.reshape(-1))
    else:
        native.erfinv(variant, erfinv_table(), values, out)
    return out


def convert(values: Array, out: Array) -> None:
    """``out[...] = values``, rounding to nearest-even, and silent about overflow."""
    if values.dtype == out.dtype:
        out[...] = values
        return
    if np.may_share_memory(values, out):
        values = values.copy()
    if values.shape != out.shape:
        values = np.broadcast_to(values, out.shape)
    if (
        variant is not None
        and values.dtype in _FORMATS
        and out.dtype in _FORMATS
        and native.convert(variant, values, _FORMATS[values.dtype], out, _FORMATS[out.dtype])
    ):
        return
    with np.errstate(all="ignore"):
        if values.dtype == np.float64 and out.itemsize < 4 and is_floating(out.dtype):
            # NumPy would round once, but PyTorch's own loader goes through float32.
            for index in map(index_of, slabs(out.shape, _SCRATCH_ELEMENTS)):
                convert(values[index].astype(FLOAT32), out[index])
        elif out.dtype.name == "float8_e4m3fn":  # It has no infinity, and PyTorch saturates.
            for index in map(index_of, slabs(out.shape, _SCRATCH_ELEMENTS)):
                out[index] = np.clip(values[index].astype(FLOAT32), -448, 448)
        else:
            out[...] = values


def advise_huge_pages(array: Array) -> None:
    """Ask for huge pages under fresh memory: faulting small ones in costs more than drawing."""
    if VARIANTS and array.size and array.flags.forc:
        native.advise_huge_pages(array)


def _warn_once_of_absence() -> None:
    if _absence and _first_use.acquire(blocking=False):
        warn(
            f"hyperinit's C kernel is missing ({_absence}), so NumPy draws the same values, many "
            "times more slowly. Install GCC or Clang and Python's headers, then reinstall "
            "hyperinit with `pip install --force-reinstall --no-cache-dir --no-deps`."
        )
