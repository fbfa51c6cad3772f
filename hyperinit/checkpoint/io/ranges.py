"""The recipes at the leaves of a stored tensor, and how a box of one is read."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.received import Arrived, Receiving
from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape, regrouped
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import Axis, Context, Recipe, walk
from hyperinit.core.recipes.external import External

REQUEST_BYTES = 4 << 20
REQUEST_GAP_BYTES = 256 << 10  # Fetching less than this in vain is faster than asking again.

_SCRATCH_BYTES = 512 << 10  # It stays in a core's cache between the read and the cast.
_LONG_RUN_BYTES = 64 << 10  # This much is worth a system call of its own.
_WINDOW_BYTES = 8 << 20

# Mapped pages count as resident memory, however many threads there are.
_windows = threading.BoundedSemaphore(8)


class InFile(External):
    """A recipe whose bytes lie in one file."""

    def __init__(self, file: CheckpointPath, shape: Sequence[int], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.file = file

    @cached_property
    def strides(self) -> Shape:
        """In bytes. Where they are not known, as they would usually be."""
        return row_major(self.shape, self.dtype.itemsize)

    @property
    def source(self) -> str:
        return str(self.file)

    @property
    def remote(self) -> bool:
        return self.file._local is None

    def expect(self, box: Box) -> None:
        """Requests take in small gaps, so a column shard costs nearly all of its tensor."""
        if not (self.file._may_download and self.remote):
            return
        itemsize, strides = self.dtype.itemsize, self.strides
        shape = tuple(len(box[dim]) for dim in self.order)
        steps = tuple(box[dim].step * strides[dim] * (len(box[dim]) > 1) for dim in self.order)
        merged = widest_gap(shape, steps) <= REQUEST_GAP_BYTES
        size = extent(shape, steps, itemsize) if merged else boxes.volume(box) * itemsize
        self.file._will_read(size, now=False)

    @property
    def store(self) -> CheckpointPath:
        return self.file


class FileRange(InFile):
    """Elements at ``offset + i * strides[0] + j * strides[1] + ...`` bytes into a file."""

    def __init__(
        self, file: CheckpointPath, offset: int, shape: Shape, dtype: DType, strides: Shape
    ) -> None:
        super().__init__(file, shape, dtype)
        self.offset, self.strides = offset, strides

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]))

    def view(self, shape: Shape, axes: Sequence[Axis]) -> FileRange:
        offset, strides = self.offset, [0] * len(shape)
        for axis, stride in zip(axes, self.strides, strict=True):
            offset += axis.start * stride
            if axis.dim is not None and shape[axis.dim] > 1:
                strides[axis.dim] = axis.step * stride
        return FileRange(self.file, offset, shape, self.dtype, tuple(strides))

    def reshape(self, shape: Shape) -> Recipe:
        """Still one range, unless dimensions are merged that do not follow each other."""
        strides = [0] * len(shape)
        for ours, theirs in regrouped(self.shape, shape):
            sizes, steps = [self.shape[d] for d in ours], [self.strides[d] for d in ours]
            if steps != [steps[-1] * each for each in boxes.row_major_strides(tuple(sizes))]:
                return super().reshape(shape)
            inner = boxes.row_major_strides(tuple(shape[dim] for dim in theirs))
            for dim, step in zip(theirs, inner, strict=True):
                strides[dim] = step * steps[-1]
        return FileRange(self.file, self.offset, shape, self.dtype, tuple(strides))

    def fill(self, box: Box, out: Array, context: Context) -> None:
        pairs = list(zip(box, self.strides, strict=True))
        offset = self.offset + sum(span.start * stride for span, stride in pairs)
        steps = [span.step * stride for span, stride in pairs if len(span) > 1]
        order = sorted(range(len(steps)), key=lambda dim: -steps[dim])
        strides = tuple(steps[dim] for dim in order)
        self._copy(offset, strides, out.squeeze().transpose(order), context)

    def _copy(self, offset: int, strides: Shape, out: Array, context: Context) -> None:
        """Fill ``out``, whose dimensions are in the file's order, in as few reads as pay."""
        itemsize = self.dtype.itemsize
        span = extent(out.shape, strides, itemsize)
        run = contiguous_bytes(out.shape, strides, itemsize)
        # Mappings are for what the system has in memory: elsewhere, each fault is a small read.
        local = None if isinstance(context, Receiving) else self.file._local
        if run == out.size * itemsize and out.dtype == self.dtype and out.flags.c_contiguous:
            self._read(offset, out, context)
            return
        # A mapped window spares short runs a system call each, and a cast one copy.
        worth_mapping = run < _LONG_RUN_BYTES or (run == span and out.dtype != self.dtype)
        windowed = worth_mapping and span > _LONG_RUN_BYTES
        if local is None:
            limit = REQUEST_BYTES if widest_gap(out.shape, strides) <= REQUEST_GAP_BYTES else 0
        elif windowed:
            limit = _WINDOW_BYTES
        else:
            limit = _SCRATCH_BYTES if span <= max(run, _LONG_RUN_BYTES) else 0
        if span > limit:
            row = extent(out.shape[1:], strides[1:], itemsize)
            rows = 1 + max(limit - row, 0) // max(strides[0], 1)
            for start in range(0, len(out), rows):
                part = out[start : start + rows]
                if len(part) == 1:
                    self._copy(offset + start * strides[0], strides[1:], part[0, ...], context)
                else:
                    self._copy(offset + start * strides[0], strides, part, context)
        elif local and windowed:
            with _windows:
                if (window := local.map(offset, span)) is None:
                    self._copy_through_scratch(offset, span, strides, out, context)
                else:
                    kernel.convert(np.ndarray(out.shape, self.dtype, window, 0, strides), out)
                    local.check_unchanged()
                    context.reads.append(out.size * itemsize)
                del window
        else:
            self._copy_through_scratch(offset, span, strides, out, context)

    def _copy_through_scratch(
        self, offset: int, span: int, strides: Shape, out: Array, context: Context
    ) -> None:
        has_gaps = span > out.size * self.dtype.itemsize
        arrived = self._arrived(offset, span, context) if has_gaps else []
        if arrived and len(arrived[0].data) == span:
            scratch = arrived[0].data
        else:
            self._read(offset, scratch := np.empty(span, np.uint8), context)
        kernel.convert(np.ndarray(out.shape, self.dtype, scratch, 0, strides), out)

    def _read(self, offset: int, out: Array, context: Context) -> None:
        flat, done = out.reshape(-1).view(np.uint8), 0
        for start, data in self._arrived(offset, len(flat), context):
            self._fetch(offset + done, flat[done : start - offset], context)
            done = start - offset + len(data)
            flat[start - offset : done] = data
        self._fetch(offset + done, flat[done:], context)

    def _arrived(self, offset: int, size: int, context: Context) -> list[Arrived]:
        if isinstance(context, Receiving) and context.file is self.file:
            return list(context.parts(offset, offset + size))
        return []

    def _fetch(self, offset: int, out: Array, context: Context) -> None:
        if size := len(out):
            self.file._will_read(size, now=True)
            self.file._read_into(offset, out.data)
            context.reads.append(size)


def extent(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The bytes from the first element to the end of the last."""
    if not math.prod(shape):
        return 0
    return itemsize + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def contiguous_bytes(shape: Shape, strides: Shape, itemsize: int) -> int:
    """The length of the runs in which elements follow each other in row-major order."""
    run = itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != run:
            break
        run *= size
    return run


def widest_gap(shape: Shape, strides: Shape) -> int:
    gaps = (step - extent(shape[d + 1 :], strides[d + 1 :], 1) for d, step in enumerate(strides))
    return max(gaps, default=0)


class Lazy(InFile):
    """A recipe whose own header is read at first use, so that a rank skips the others' chunks."""

    has_header = True

    def __init__(
        self, file: CheckpointPath, shape: Shape, dtype: DType, find: Callable[[], Recipe]
    ) -> None:
        super().__init__(file, shape, dtype)
        self._find = find
        self._found: Recipe | None = None

    def resolve(self) -> Recipe:
        if self._found is None:
            self._found = self._find()
        return self._found

    def prepare(self) -> None:
        self.resolve()

    def fill(self, box: Box, out: Array, context: Context) -> None:
        self.resolve().fill(box, out, context)


class Unreadable(InFile):
    """A tensor that is listed, and refused when used. ``kind`` stands in for its dtype."""

    def __init__(self, file: CheckpointPath, shape: Sequence[int], kind: str, advice: str) -> None:
        super().__init__(file, shape, np.dtype(np.uint8))
        self.kind = kind
        self.reason = f"is stored as {kind} in {file}, which hyperinit cannot read. {advice}"

    def fill(self, box: Box, out: Array, context: Context) -> None:
        raise CheckpointError(f"A tensor {self.reason}")


def quantised(file: CheckpointPath, shape: Sequence[int], kind: str) -> Unreadable:
    advice = "Quantised or packed values mean nothing when cast: dequantise them and save again."
    return Unreadable(file, shape, kind, advice)


def unreadable_in(recipe: Recipe) -> Unreadable | None:
    """What keeps a recipe from being read. Its ``reason`` follows the tensor's name."""
    return next((each for each in walk(recipe) if isinstance(each, Unreadable)), None)


def files_of(recipe: Recipe) -> list[CheckpointPath]:
    return list(dict.fromkeys(each.file for each in walk(recipe) if isinstance(each, InFile)))


def row_major(shape: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in boxes.row_major_strides(shape))
