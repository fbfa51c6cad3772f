"""The random stream as a Triton kernel, with the CPU's bits. docs/stream.md specifies them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hyperinit.core.random.kernel.transform import transform_of
from hyperinit.core.random.stream import Distribution, Key

# A fused multiply-add rounds once where the CPU rounds twice.
OPTIONS = {"enable_fp_fusion": False, "num_warps": 4}
# A program's rows, and its Philox blocks in each.
LONG_TILE, SHORT_TILE = (1, 512), (32, 16)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Axis(NamedTuple):
    size: int
    step: int  # in the draw
    stride: int  # in the output


def draw(
    distribution: Distribution, key: Key, out: torch.Tensor, offset: int, strides: Sequence[int]
) -> bool:
    """`kernel.draw` on the current stream. Declines rare dtypes and boxes by returning False."""
    axes = _merge(out.shape, strides, out.stride())
    if axes is None or out.dtype not in _DTYPES:
        return False
    if not out.numel():
        return True
    columns, rows, planes = axes
    sizes = (offset, columns.size, rows.step, rows.stride, planes.step, planes.stride)
    aligned = columns.stride == 1 and not any(size % 4 for size in sizes)
    blocks = columns.size // 4 + (0 if aligned else 2)
    height, width = LONG_TILE if rows.size == 1 or blocks >= 4 * LONG_TILE[1] else SHORT_TILE
    across, down = -(-blocks // width), -(-rows.size // height)

    transform = transform_of(distribution)
    table, lower_at = None, 0
    if transform.upper is not None and transform.lower is not None:
        table = _on_device(transform.upper.tobytes() + transform.lower.tobytes(), out.device)
        lower_at = 0 if transform.lower is transform.upper else transform.upper.size
    # As int32, floats and keys have one type whatever their values, so nothing is compiled again.
    constants = struct.unpack("<8i", struct.pack("<4f", *transform[:4]) + key.digest)
    _draw[(across * down * planes.size,)](
        out.view(torch.int16) if out.dtype == torch.bfloat16 else out,
        table,
        lower_at,
        *constants,
        *(offset, columns.size, columns.stride, *rows, planes.step, planes.stride, across, down),
        ALIGNED=aligned,
        HEIGHT=height,
        WIDTH=width,
        **OPTIONS,
    )
    return True


def _merge(
    shape: Sequence[int], steps: Sequence[int], strides: Sequence[int]
) -> list[_Axis] | None:
    """The box as three axes, of which the first runs through consecutive positions."""
    axes = [_Axis(1, 1, 1)]
    for axis in sorted(
        map(_Axis, shape, steps, strides), key=lambda axis: (not axis.step, axis.step)
    ):
        size, step, stride = axes[-1]
        if axis.size == 1:
            continue
        if axis.step == size * step and (axis.stride == size * stride or size == 1):
            axes[-1] = _Axis(size * axis.size, step, axis.stride // size)
        else:
            axes.append(axis)
    return axes + [_Axis(1, 0, 0)] * (3 - len(axes)) if len(axes) <= 3 else None


@functools.cache
def _on_device(tables: bytes, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(tables), dtype=torch.float32).to(device)


@triton.jit(do_not_specialize=range(2, 21))
def _draw(
    out: tl.tensor,
    table: tl.tensor,
    lower_at: tl.int32,
    scale: tl.int32,
    shift: tl.int32,
    low: tl.int32,
    high: tl.int32,
    key0: tl.int32,
    key1: tl.int32,
    key2: tl.int32,
    key3: tl.int32,
    offset: tl.int64,
    columns: tl.int64,
    column_stride: tl.int64,
    rows: tl.int64,
    row_step: tl.int64,
    row_stride: tl.int64,
    plane_step: tl.int64,
    plane_stride: tl.int64,
    across: tl.int32,
    down: tl.int32,
    ALIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    tile = (program % across).to(tl.int64)
    row = (program // across % down).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    plane = (program // across // down).to(tl.int64)
    first = offset + plane * plane_step + row * row_step
    block = (first >> 2) + tile * WIDTH + tl.arange(0, WIDTH)[None, :]

    x0, x1 = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    x2 = tl.full((HEIGHT, WIDTH), key2, tl.int32).to(tl.uint32)
    x3 = tl.full((HEIGHT, WIDTH), key3, tl.int32).to(tl.uint32)
    k0, k1 = key0.to(tl.uint64), key1.to(tl.uint64)
    for turn in tl.static_range(10):
        p0, p1 = x0.to(tl.uint64) * 0xD2511F53, x2.to(tl.uint64) * 0xCD9E8D57
        x0 = (p1 >> 32).to(tl.uint32) ^ x1 ^ (k0 + turn * 0x9E3779B9).to(tl.uint32)
        x2 = (p0 >> 32).to(tl.uint32) ^ x3 ^ (k1 + turn * 0xBB67AE85).to(tl.uint32)
        x1, x3 = p1.to(tl.uint32), p0.to(tl.uint32)
    word = tl.reshape(tl.join(tl.join(x0, x2), tl.join(x1, x3)), (HEIGHT, 4 * WIDTH)).to(tl.int32)

    if table is None:
        y = (word >> 7 | 1).to(tl.float32) * 2.0**-24
    else:
        distance = 0x4F000000 - ((word | 1).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        x = (distance & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True) - 1.0
        entry = table + ((distance >> 23) + (word >> 31 & lower_at))
        y = tl.load(entry + 5 * 32)
        for power in tl.static_range(4, -1, -1):
            y = y * x + tl.load(entry + power * 32)
        y = (y.to(tl.int32, bitcast=True) ^ (word >> 31 << 31)).to(tl.float32, bitcast=True)
    value = y * scale.to(tl.float32, bitcast=True) + shift.to(tl.float32, bitcast=True)
    value = tl.maximum(value, low.to(tl.float32, bitcast=True))
    value = tl.minimum(value, high.to(tl.float32, bitcast=True))
    if out.dtype.element_ty == tl.int16:
        # This is bfloat16. Triton's interpreter, which tests this kernel, would truncate it.
        bits = value.to(tl.int32, bitcast=True)
        value = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    column = tile * (4 * WIDTH) + tl.arange(0, 4 * WIDTH)[None, :]
    start = plane * plane_stride + row * row_stride
    if ALIGNED:
        # Showing the compiler that these are multiples of 4 lets it store four values at once.
        place, inside = start // 4 * 4 + column, column < columns // 4 * 4
    else:
        column = column - (first & 3)
        place, inside = start + column * column_stride, (column >= 0) & (column < columns)
    tl.store(out + place, value.to(out.dtype.element_ty), inside & (row < rows))
