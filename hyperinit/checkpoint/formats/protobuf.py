"""Protobuf's wire format. Unlike the protobuf library, this leaves payloads in the file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, stream

# A number, or where a string or a nested message lies in the file.
Field: TypeAlias = int | range

_MAX_TEXT = 4096


class MessageReader:
    def __init__(self, file: CheckpointPath) -> None:
        self._file, self._stream = file, stream(file)

    def each_field(self, message: Field) -> Iterator[tuple[int, Field]]:
        """The fields with their numbers. Other reads may come in between."""
        if not isinstance(message, range):
            raise damaged(self._file, "it has a number in place of a message")
        position = message.start
        while position < message.stop:
            self._stream.seek(position)
            number, kind = divmod(self._varint(), 8)
            if kind not in (0, 2) or not number:
                raise damaged(self._file, f"it has an unknown field at byte {position}")
            value: Field = self._varint()
            position = self._stream.tell()
            if kind == 2 and isinstance(value, int):
                self._file._require(position, value)
                value = range(position, position + value)
                position = value.stop
            if position > message.stop:
                raise damaged(self._file, f"a field runs past its message at byte {message.stop}")
            yield number, value

    def fields(self, message: Field) -> defaultdict[int, list[Field]]:
        found = defaultdict(list)
        for number, value in self.each_field(message):
            found[number].append(value)
        return found

    def text(self, field: Field) -> str:
        if not isinstance(field, range) or len(field) > _MAX_TEXT:
            raise damaged(self._file, "it has an impossible name")
        self._stream.seek(field.start)
        return self._stream.read(len(field)).decode()

    def numbers(self, fields: list[Field]) -> list[int]:
        """A repeated integer field, packed or not."""
        found = []
        for field in fields:
            if isinstance(field, int):
                found.append(field)
                continue
            self._stream.seek(field.start)
            while self._stream.tell() < field.stop:
                found.append(self._varint())
        return found

    def _varint(self) -> int:
        """A signed 64-bit integer."""
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._stream.read(1)):
                self._file._require(self._file.size, 1)
            value |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return (value + (1 << 63)) % (1 << 64) - (1 << 63)
        raise damaged(self._file, "it has a number of more than 64 bits")
