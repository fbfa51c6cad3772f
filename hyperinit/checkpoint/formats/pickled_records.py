"""Reads a pickle that is mostly small objects, as a distributed checkpoint's metadata is.

Such a *record* is some 25 instructions, and there are several for each chunk. A pattern finds its
fields at once, and equal bytes mean an equal field, so the ordinary reader runs once for each
distinct one. Whatever the pattern does not fit is left to that reader too.
"""

from __future__ import annotations

import io
import pickle
import re
from typing import Any, TypeAlias

from hyperinit.checkpoint.formats.pickles import Instance, PickleReader, Table, TupleItems
from hyperinit.checkpoint.io.paths import CheckpointPath

# In the instructions of protocols 4 and 5, where \x94 remembers the value before it.
_KNOWN = rb"(?:h.|j....)"  # a value that was remembered
_INTEGER = rb"(?:K.|M..|J....|\x8a\x05.....)"
_TEXT = rb"\x8c(?:%b)\x94" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256))
_INTEGERS = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,32}t)\x94" % ((_INTEGER,) * 4)
_CALL = rb"%b%b\x85\x94R\x94" % (_KNOWN, _INTEGERS)  # as a torch.Size is made
_FIELD = rb"(%b(?:%b|%b|%b|N|%b))" % (_KNOWN, _INTEGER, _CALL, _KNOWN, _TEXT)
# A class, an instance of it, a table of two or three fields, and that as its state.
_RECORD = re.compile(rb"(%b)\)\x81\x94}\x94\(%b%b(?:%b|)ub" % (_KNOWN, *[_FIELD] * 3), re.DOTALL)

# The values that some instructions leave on the stack, and last those that they remember.
_Effect: TypeAlias = tuple[Any, ...]


class RecordReader(PickleReader):
    """Gives what `PickleReader` gives, except that equal fields share their value."""

    def __init__(self, file: CheckpointPath, data: bytes) -> None:
        super().__init__(file, io.BytesIO(data))
        self._data = data
        self._effects: dict[bytes, _Effect] = {}

    def _build(self) -> None:
        """An object is complete, and more of its kind may follow."""
        super()._build()
        if not isinstance(memo := self._memo, list):  # A remembered value may now be replaced.
            return
        at, data, known, push = self._stream.tell(), self._data, self._effects, self._stack.append
        no_arguments = TupleItems()
        while record := _RECORD.match(data, at):
            maker, first, second, third = record.groups()
            instance = Instance((known.get(maker) or self._learn(maker, memo))[0], no_arguments)
            instance.state = state = Table()
            memo += instance, state
            for field in (first, second, third) if third else (first, second):
                name, value, remembered = known.get(field) or self._learn(field, memo)
                state[name] = value
                memo += remembered
            push(instance)
            at = record.end()
        self._stream.seek(at)

    def _learn(self, instructions: bytes, memo: list[Any]) -> _Effect:
        stream, count = self._stream, len(memo)
        self._stream = io.BytesIO(instructions + pickle.STOP)
        self._mark()
        self._run()
        self._stream = stream
        self._effects[instructions] = effect = *self._pop_marked(), memo[count:]
        del memo[count:]
        return effect


def read_records(file: CheckpointPath) -> Any:
    """The value of a file that is one pickle, and holds no arrays."""
    return RecordReader(file, file.read(0, file.size)).read()
