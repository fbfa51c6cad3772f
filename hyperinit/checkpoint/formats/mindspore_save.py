"""MindSpore's ``.ckpt``: a run of protobuf messages, each with a name and a tensor's bytes."""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.protobuf import MessageReader
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, cut_off
from hyperinit.checkpoint.io.ranges import quantised
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.checkpoint.stored.tensors import (
    StoredTensor,
    known_dtype,
    recipe_of,
    sizes,
    stored_at,
)
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

# The checksum covers the whole file, which no rank should have to read if it is large.
MAX_CHECKED_BYTES = 64 << 20

_TRAILER = b"crc_num"
_TRAILER_BYTES = 17
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# A message that starts with a name, and goes on with a tensor that has a type.
_START = re.compile(
    rb"\x0a%b\x0a%b[^\x00-\x1f]*[\x12\x1a]%b(\x0a%b)?(\x08%b)*\x12[\x03-\x10][A-Za-z]"
    % ((_VARINT,) * 5)
)


class _Record(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    content: range


class MindSporeSave(CheckpointFormat):
    name = "mindspore"

    def recognizes(self, path: CheckpointPath) -> bool:
        return bool(_START.match(path.head))

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        tensors = {}
        for name, records in itertools.groupby(_records(path), lambda record: record.name):
            if name in tensors:
                raise damaged(path, f"it holds {name!r} twice")
            tensors[name] = StoredTensor(_recipe(path, list(records)), "mindspore")
        return tensors


def _checked_size(file: CheckpointPath) -> int:
    """The file's length without its optional checksum."""
    size = file.size - _TRAILER_BYTES
    trailer = file.read(size, _TRAILER_BYTES) if size > 0 else b""
    if (found := trailer.find(_TRAILER + b"\0")) < 0:
        return file.size
    if found:
        raise cut_off(file, file.size + found)
    if size <= MAX_CHECKED_BYTES:
        checksum = 0
        for start in range(0, size, 1 << 20):
            checksum = zlib.crc32(file.read(start, min(1 << 20, size - start)), checksum)
        if checksum != int.from_bytes(trailer[len(_TRAILER) :], "big"):
            raise damaged(file, "its checksum is wrong")
    return size


def _records(file: CheckpointPath) -> Iterator[_Record]:
    reader = MessageReader(file)
    for _, message in reader.each_field(range(_checked_size(file))):
        value = reader.fields(message)
        if value[3]:  # a MapParameter's hash table
            continue
        [name], [tensor] = value[1], map(reader.fields, value[2])
        [dtype], [content] = tensor[2], tensor[3]
        if not isinstance(content, range):
            raise damaged(file, "it has a number in place of a tensor's bytes")
        shape = sizes(file, reader.numbers(tensor[1]))
        record = _Record(reader.text(name), shape, reader.text(dtype).lower(), content)
        if record.dtype != "str":
            yield record


def _recipe(file: CheckpointPath, records: Sequence[_Record]) -> Recipe:
    """A tensor over 512 MiB comes in several records, cut at any element."""
    name, shape, kind, _ = records[0]
    size = sum(len(record.content) for record in records)
    if shape == (0,) and size:  # how scalars are spelled
        shape = ()
    if (dtype := known_dtype(kind)) is None:
        return quantised(file, shape, kind)
    if size != math.prod(shape) * dtype.itemsize or any(
        record[:3] != records[0][:3] or len(record.content) % dtype.itemsize for record in records
    ):
        raise damaged(file, f"it is cut off or repeats itself: {name!r} {shape} has {size} bytes")
    if len(records) == 1 or not size:
        return recipe_of(stored_at(file, records[0].content.start, shape, dtype))
    chunks, done = [], 0
    for record in records:
        offset, count = record.content.start, len(record.content) // dtype.itemsize
        for box in boxes.of_run(shape, done, done + count):
            chunk = stored_at(file, offset, boxes.shape_of(box), dtype)
            chunks.append((tuple(span.start for span in box), recipe_of(chunk)))
            offset += boxes.volume(box) * dtype.itemsize
        done += count
    return assemble(file, name, shape, dtype, chunks)
