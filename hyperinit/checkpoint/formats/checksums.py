"""The runs of bytes for which a file carries a checksum, and the tensors that lie in them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import REQUEST_BYTES, FileRange, Lazy
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.dtypes import Array
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Axis, Context, Recipe, walk

# Up to these sizes, a checksum costs under a tenth of the read. See docs/formats.md.
_CHECKED_LOCAL_BYTES = 8 << 10
_CHECKED_REMOTE_BYTES = 256 << 10


@dataclass(frozen=True)
class Record:
    """A range of a file. ``crc`` is its CRC-32, or 0 if the file has none for it."""

    file: CheckpointPath
    span: range
    name: str = ""
    crc: int = 0

    covers_only_its_bytes: ClassVar[bool] = True

    def read(self) -> bytes:
        """All of it, checked."""
        data = self.file.read(self.span.start, len(self.span))
        self.require(zlib.crc32(data))
        return data

    def check(self) -> None:
        crc = 0
        self.file._will_read(len(self.span), now=True)
        for data in self.covered():
            crc = zlib.crc32(data, crc)
        self.require(crc)

    def covered(self) -> Iterator[bytes]:
        return self.bytes_in(self.span)

    def bytes_in(self, span: range) -> Iterator[bytes]:
        for start in span[::REQUEST_BYTES]:
            yield self.file.read(start, min(REQUEST_BYTES, span.stop - start))

    def require(self, crc: int) -> None:
        if self.crc not in (0, crc):
            raise damaged(self.file, f"the checksum of its {self.name} is wrong")


class InRecord(FileRange):
    """A tensor that remembers which checksum covers it."""

    def __init__(self, place: FileRange, record: Record) -> None:
        super().__init__(place.file, place.offset, place.shape, place.dtype, place.strides)
        self.record = record

    def view(self, shape: Shape, axes: Sequence[Axis]) -> InRecord:
        return InRecord(super().view(shape, axes), self.record)

    def reshape(self, shape: Shape) -> Recipe:
        return in_record(super().reshape(shape), self.record)

    def _read(self, offset: int, out: Array, context: Context) -> None:
        super()._read(offset, out, context)
        limit = _CHECKED_LOCAL_BYTES if self.file._local else _CHECKED_REMOTE_BYTES
        is_whole = range(offset, offset + out.nbytes) == self.record.span
        if is_whole and out.nbytes <= limit and self.record.covers_only_its_bytes:
            self.record.require(zlib.crc32(out.reshape(-1).view(np.uint8).data))


def in_record(recipe: Recipe, record: Record) -> Recipe:
    return InRecord(recipe, record) if record.crc and isinstance(recipe, FileRange) else recipe


def check_all(contents: Contents) -> int:
    """Read every record that holds a tensor and has a checksum, and return their number."""
    records = {
        record: None
        for entry in contents.tensors.values()
        for tensor in (entry.tensors if isinstance(entry, Parts) else [entry])
        for record in _records_in(recipe_of(tensor))
    }
    for record in records:
        record.check()
    return len(records)


def _records_in(recipe: Recipe) -> Iterator[Record]:
    for each in walk(recipe):
        if isinstance(each, Lazy):
            yield from _records_in(each.resolve())
        elif isinstance(each, InRecord):
            yield each.record
