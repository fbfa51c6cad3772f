"""MindSpore's ``.ckpt``: a run of protobuf messages, each with a name and a tensor's bytes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hyperinit.checkpoint.formats.checksums import Record, in_record
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.protobuf import MessageReader
from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath, cut_off
from hyperinit.checkpoint.io.ranges import Unreadable, quantised
from hyperinit.checkpoint.stored.chunks import from_runs
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensors import (
    StoredTensor,
    known_dtype,
    recipe_of,
    sizes,
    stored_at,
)
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

# The checksum covers the whole file, which no rank should have to read if it is large.
MAX_CHECKED_BYTES = 64 << 20

_HASH_TABLE = "a hash table"
_TRAILER = b"crc_num"
_TRAILER_BYTES = 17
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# A message that starts with a name, and goes on with a tensor that has a type.
_START = re.compile(
    rb"\x0a%b\x0a%b[^\x00-\x1f]*[\x12\x1a]%b(\x0a%b)?(\x08%b)*\x12[\x03-\x10][A-Za-z]"
    % ((_VARINT,) * 5)
)
# A block's length, and a number that names the cipher.
_ENCRYPTED = re.compile(rb".{4}[\xd8-\xda]\x5e\x3a\x7f", re.S)


class _Message(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    content: range


class MindSporeSave(CheckpointFormat):
    name = "mindspore"

    def recognizes(self, path: CheckpointPath) -> bool:
        return bool(_START.match(path.head) or _ENCRYPTED.match(path.head))

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        tensors, body = {}, _body(path)
        numbers = (message for message in _messages(body) if message.dtype != "str")
        for name, messages in itertools.groupby(numbers, lambda message: message.name):
            if name in tensors:
                raise damaged(path, f"it holds {name!r} twice")
            tensors[name] = StoredTensor(_recipe(body, list(messages)), "mindspore")
        return tensors

    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        """Only texts: MindSpore saves numbers as tensors."""
        texts = (message for message in _messages(_body(path)) if message.dtype == "str")
        return {(text.name,): partial(_read_text, path, text.content) for text in texts}


def _read_text(file: CheckpointPath, span: range) -> str:
    with parsing(file, "a text"):
        return (
            file.read(span.start, len(span)).decode("utf-32-le").rstrip("\0")
        )  # as NumPy holds it


def _body(file: CheckpointPath) -> Record:
    """The file without its optional checksum."""
    if _ENCRYPTED.match(file.head):
        raise CheckpointError(
            f"{file} is a MindSpore checkpoint that is encrypted. Read it with "
            "mindspore.load_checkpoint(dec_key=...), and pass the result to load."
        )
    size = file.size - _TRAILER_BYTES
    trailer = file.read(size, _TRAILER_BYTES) if size > 0 else b""
    if (found := trailer.find(_TRAILER + b"\0")) < 0:
        return Record(file, range(file.size))
    if found:
        raise cut_off(file, file.size + found)
    body = Record(file, range(size), "contents", int.from_bytes(trailer[len(_TRAILER) :], "big"))
    if size <= MAX_CHECKED_BYTES:
        body.check()
    return body


def _messages(body: Record) -> Iterator[_Message]:
    reader = MessageReader(body.file)
    for _, message in reader.each_field(body.span):
        value = reader.fields(message)
        [name] = map(reader.text, value[1])
        if value[3]:  # a MapParameter
            yield _Message(name, (), _HASH_TABLE, range(0))
            continue
        [tensor] = map(reader.fields, value[2])
        [dtype], [content] = tensor[2], tensor[3]
        if not isinstance(content, range):
            raise damaged(body.file, "it has a number in place of a tensor's bytes")
        shape = sizes(body.file, reader.numbers(tensor[1]))
        yield _Message(name, shape, reader.text(dtype).lower(), content)


def _recipe(body: Record, messages: Sequence[_Message]) -> Recipe:
    """A tensor over 512 MiB comes in several messages, cut at any element."""
    file, (name, shape, kind, _) = body.file, messages[0]
    spans = [message.content for message in messages]
    size = sum(map(len, spans))
    if shape == (0,) and size:  # how scalars are spelled
        shape = ()
    if kind == _HASH_TABLE:
        return Unreadable(file, shape, kind, "Save its export_data() as plain tensors.")
    if (dtype := known_dtype(kind)) is None:
        return quantised(file, shape, kind)
    if size != math.prod(shape) * dtype.itemsize or any(
        message[:3] != messages[0][:3] or len(message.content) % dtype.itemsize
        for message in messages
    ):
        raise damaged(file, f"it is cut off or repeats itself: {name!r} {shape} has {size} bytes")
    if not size:
        return recipe_of(stored_at(file, 0, shape, dtype))
    runs = (stored_at(file, span.start, [len(span) // dtype.itemsize], dtype) for span in spans)
    return from_runs(shape, dtype, [in_record(recipe_of(run), body) for run in runs])
