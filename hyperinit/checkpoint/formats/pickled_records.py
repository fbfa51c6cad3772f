"""Reads a pickle that is mostly small objects, as a distributed checkpoint's metadata is.

Such a *record* is some 25 instructions, and there are several for each chunk. A pattern finds its
fields at once, and equal bytes mean an equal field, so the ordinary reader runs once for each
distinct one. Whatever the pattern does not fit is left to that reader too.
"""

from __future__ import annotations

import io
import pickle
import re
from typing import Any

from hyperinit.checkpoint.formats.pickles import Instance, PickleReader, Table, TupleItems
from hyperinit.checkpoint.io.paths import CheckpointPath

# In the instructions of protocols 4 and 5, where \x94 remembers the value before it.
_KNOWN = rb"(?:h.|j.{4})"  # a value that was remembered
_INTEGER = rb"(?:K.|M..|J.{4}|\x8a\x05.{5})"
_TEXT = rb"\x8c(?:%b)\x94" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256))
_INTEGERS = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,32}t)\x94" % ((_INTEGER,) * 4)
_CALLED_WITH_INTEGERS = rb"%b\x85\x94R\x94" % _INTEGERS  # as a torch.Size is made
_FIELD = rb"(%b(?:%b|%b(?:%b)?|N|%b))" % (_KNOWN, _INTEGER, _KNOWN, _CALLED_WITH_INTEGERS, _TEXT)
# A class, an instance of it, a table of two or three fields, and that as its state.
_RECORD = re.compile(rb"(%b)\)\x81\x94}\x94\(%b%b%b?ub" % (_KNOWN, *(_FIELD,) * 3), re.DOTALL)


class RecordReader(PickleReader):
    """Gives what `PickleReader` gives, except that equal fields share their value."""

    def __init__(self, file: CheckpointPath, data: bytes) -> None:
        super().__init__(file, io.BytesIO(data))
        self._data = data
        # By their bytes: what instructions leave on the stack, and what they remember.
        self._effects: dict[bytes, tuple[list[Any], list[Any]]] = {}

    def _build(self) -> None:
        """An object is complete, and more of its kind may follow."""
        super()._build()
        if not isinstance(memo := self._memo, list):  # A remembered value may now be replaced.
            return
        at, data, effects, nothing = self._stream.tell(), self._data, self._effects, TupleItems()
        while record := _RECORD.match(data, at):
            maker, *fields = record.groups()
            [kind], _ = effects.get(maker) or self._effect_of(maker)
            instance = Instance(kind, nothing)
            instance.state = state = Table()
            memo += instance, state
            for field in filter(None, fields):
                (name, value), remembered = effects.get(field) or self._effect_of(field)
                state[name] = value
                memo += remembered
            self._stack.append(instance)
            at = record.end()
        self._stream.seek(at)

    def _effect_of(self, instructions: bytes) -> tuple[list[Any], list[Any]]:
        assert isinstance(self._memo, list)
        stream, known = self._stream, len(self._memo)
        self._stream = io.BytesIO(instructions + pickle.STOP)
        self._mark()
        self._run()
        self._stream = stream
        self._effects[instructions] = effect = self._pop_marked(), self._memo[known:]
        del self._memo[known:]
        return effect


def read_records(file: CheckpointPath) -> Any:
    """The value of a file that is one pickle, and holds no arrays."""
    return RecordReader(file, file.read(0, file.size)).read()
