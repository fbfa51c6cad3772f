"""Reads a pickle as inert data, in time and memory proportional to its size.

Nothing is imported or called: a call becomes an `Instance` that records it. Python's own
unpickler is of no use here, since it allocates what a file asks for and reads every payload.
"""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, cut_off

_LONG_TEXT = 4096


class _Opaque:
    """Containers can share their contents, so walking one to hash or print it may never end."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Items(_Opaque, list[Any]):  # type: ignore[misc]
    """A list or, as its subclasses, a tuple or a set."""

    __slots__ = ()

    def take(self) -> list[Any]:
        """Remove the items. A list that is referred to many times is then worked through once."""
        items = self[:]
        self.clear()
        return items


class TupleItems(Items):
    __slots__ = ()


class SetItems(Items):
    __slots__ = ()


class Table(_Opaque, dict[Any, Any]):  # type: ignore[misc]
    """A dict."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class, function or constant."""

    module: str
    name: str


class Instance(Table):
    """What ``maker(*args)`` would have made, with the state and the items that it was given."""

    __slots__ = ("appended", "args", "maker", "state")

    def __init__(self, maker: Any, args: Items) -> None:
        self.maker, self.args = maker, args
        self.state: Any = None
        self.appended: Items | None = None

    def attribute(self, name: str) -> Any:
        """The attribute, or ``None``. A class with slots has a pair of tables as its state."""
        tables = self.state[:2] if isinstance(self.state, Items) else [self.state]
        return next((t[name] for t in tables if isinstance(t, Table) and name in t), None)


@dataclass(frozen=True, slots=True, eq=False)
class Payload:
    """Bytes, a long text or a large integer, which was left in the file."""

    kind: Literal["bytes", "text", "integer", "digits"]
    file: CheckpointPath
    offset: int
    size: int

    def read(self) -> bytes | str | int:
        data = self.file.read(self.offset, self.size)
        if self.kind == "text":
            return data.decode("utf-8", "surrogatepass")
        if self.kind == "integer":
            return int.from_bytes(data, "little", signed=True)
        return int(data) if self.kind == "digits" else data


PERSISTENT = Global("", "persistent_load")


def persistent(identifier: Any) -> Instance:
    return Instance(PERSISTENT, Items([identifier]))


def maker_of(value: object, package: str) -> str | None:
    """The name of what made a value, if that is from the given top-level package."""
    maker = value.maker if isinstance(value, Instance) else None
    if isinstance(maker, Global) and maker.module.partition(".")[0] == package:
        return maker.name
    return None


def builtin_of(value: object) -> str | None:
    """The name of the built-in function or class that made a value."""
    return maker_of(value, "builtins") or maker_of(value, "__builtin__")


def starts_a_pickle(head: bytes) -> bool:
    return head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


class PickleReader:
    """Reads the pickles of protocols 1 to 5 that follow each other in a stream.

    ``origin`` is the place in the file of the stream's first byte. ``referred_to`` gives the value
    of a persistent id, and by default that is an `Instance` of `PERSISTENT`.
    """

    def __init__(
        self,
        file: CheckpointPath,
        stream: BinaryIO,
        origin: int = 0,
        referred_to: Callable[[Any], Any] | None = None,
    ) -> None:
        self.persistent_ids: list[Any] = []
        self._file, self._stream, self._origin = file, stream, origin
        self._referred_to = referred_to or persistent
        start = stream.tell()
        self._end = stream.seek(0, os.SEEK_END)
        stream.seek(start)
        self._stack = Items()
        self._marked: list[Items] = []
        # Since protocol 4 values are numbered in order. Before, a file chooses any numbers.
        self._memo: list[Any] | dict[int, Any] = []

    def read(self) -> Any:
        """The next pickle's value."""
        self._stack, self._marked, self._memo = Items(), [], []
        self._run()
        return self._stack.pop()

    def _run(self) -> None:
        read = self._stream.read
        while (opcode := read(1)) != pickle.STOP:
            if make := _VALUES.get(opcode):
                value = make(self)  # This may change which list is the stack.
                self._stack.append(value)
            elif act := _ACTIONS.get(opcode):
                act(self)
            elif opcode:
                raise damaged(self._file, f"its pickle has the unknown instruction {opcode!r}")
            else:
                raise self._ends_early(1)

    def _ends_early(self, missing: int) -> Exception:
        if self._origin + self._end == self._file.size:
            return cut_off(self._file, self._file.size + missing)
        return damaged(self._file, "its pickle ends too early")

    def _bytes(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise self._ends_early(size - len(data))
        return data

    def _number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self._bytes(size), "little", signed=signed)

    def _long(self, size: int) -> int | Payload:
        # Large integers are cheap to choose so that they collide as keys.
        return self._number(size, signed=True) if size <= 8 else self._payload(size, "integer")

    def _digits(self) -> int | Payload:
        offset, digits = self._origin + self._stream.tell(), self._line().removesuffix("L")
        if len(digits) > 20:
            return Payload("digits", self._file, offset, len(digits))
        return digits == "01" if digits in ("00", "01") else int(digits)

    def _payload(self, size: int, kind: Literal["bytes", "text", "integer"] = "bytes") -> Payload:
        offset = self._stream.tell()
        if offset + size > self._end:
            raise self._ends_early(offset + size - self._end)
        self._stream.seek(offset + size)
        return Payload(kind, self._file, self._origin + offset, size)

    def _text(self, size: int) -> str | Payload:
        if size > _LONG_TEXT:
            return self._payload(size, "text")
        return self._bytes(size).decode("utf-8", "surrogateescape")

    def _line(self) -> str:
        line = self._stream.readline(_LONG_TEXT)
        if not line.endswith(b"\n"):
            raise self._ends_early(1)
        return line[:-1].decode()

    def _pop(self, count: int) -> Items:
        if len(self._stack) < count:
            raise IndexError("the pickle's stack is empty")
        top = Items(self._stack[-count:])
        del self._stack[-count:]
        return top

    def _mark(self) -> None:
        self._marked.append(self._stack)
        self._stack = Items()

    def _pop_marked(self) -> Items:
        top, self._stack = self._stack, self._marked.pop()
        return top

    def _remember_next(self) -> None:
        if isinstance(self._memo, list):
            self._memo.append(self._stack[-1])
        else:
            self._remember(len(self._memo))

    def _remember(self, index: int) -> None:
        if isinstance(self._memo, list):
            self._memo = dict(enumerate(self._memo))
        self._memo[index] = self._stack[-1]

    def _extend(self, items: Items) -> None:
        target = self._stack[-1]
        if isinstance(target, Instance):
            target.appended = target.appended or Items()
            target = target.appended
        target.extend(items)

    def _update(self, items: Items) -> None:
        Table.update(self._stack[-1], zip(items[::2], items[1::2], strict=True))

    def _build(self) -> None:
        state = self._stack.pop()
        if isinstance(self._stack[-1], Instance):
            self._stack[-1].state = state

    def _global(self) -> Global:
        module, name = self._pop(2)
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is not text")
        return Global(module, name)

    def _call(self) -> Instance:
        instance = Instance(*self._pop(2))
        if instance.maker in _RECONSTRUCTORS:  # how protocol 1 makes an instance of any class
            maker, _base, content = instance.args
            instance = Instance(maker, content if isinstance(content, Items) else Items())
            _move_items(content if isinstance(content, Table) else Table(), instance)
        elif maker_of(instance, "collections") in ("OrderedDict", "Counter") and instance.args:
            _move_items(instance.args[0], instance)
        return instance

    def _persistent(self) -> Any:
        self.persistent_ids.append(self._stack.pop())
        return self._referred_to(self.persistent_ids[-1])


_RECONSTRUCTORS = (Global("copy_reg", "_reconstructor"), Global("copyreg", "_reconstructor"))


def _move_items(argument: Items | Table, mapping: Instance) -> None:
    """A copy would let one argument, referred to many times, fill the memory."""
    mapping.update(argument)
    argument.clear()


def _old_style_instance(reader: PickleReader) -> Instance:
    maker, *args = reader._pop_marked()
    return Instance(maker, Items(args))


# Instructions that put a value on the stack, and those that do not.
_VALUES: dict[bytes, Callable[[PickleReader], Any]] = {
    pickle.NONE: lambda r: None,
    pickle.NEWTRUE: lambda r: True,
    pickle.NEWFALSE: lambda r: False,
    pickle.INT: PickleReader._digits,
    pickle.LONG: PickleReader._digits,
    pickle.BININT: lambda r: r._number(4, signed=True),
    pickle.BININT1: lambda r: r._number(1),
    pickle.BININT2: lambda r: r._number(2),
    pickle.LONG1: lambda r: r._long(r._number(1)),
    pickle.LONG4: lambda r: r._long(r._number(4)),
    pickle.BINFLOAT: lambda r: struct.unpack(">d", r._bytes(8))[0],
    pickle.SHORT_BINUNICODE: lambda r: r._text(r._number(1)),
    pickle.BINUNICODE: lambda r: r._text(r._number(4)),
    pickle.BINUNICODE8: lambda r: r._text(r._number(8)),
    pickle.SHORT_BINSTRING: lambda r: r._text(r._number(1)),
    pickle.BINSTRING: lambda r: r._payload(r._number(4)),
    pickle.SHORT_BINBYTES: lambda r: r._payload(r._number(1)),
    pickle.BINBYTES: lambda r: r._payload(r._number(4)),
    pickle.BINBYTES8: lambda r: r._payload(r._number(8)),
    pickle.BYTEARRAY8: lambda r: r._payload(r._number(8)),
    pickle.EMPTY_TUPLE: lambda r: TupleItems(),
    pickle.EMPTY_LIST: lambda r: Items(),
    pickle.EMPTY_SET: lambda r: SetItems(),
    pickle.EMPTY_DICT: lambda r: Table(),
    pickle.TUPLE1: lambda r: TupleItems(r._pop(1)),
    pickle.TUPLE2: lambda r: TupleItems(r._pop(2)),
    pickle.TUPLE3: lambda r: TupleItems(r._pop(3)),
    pickle.TUPLE: lambda r: TupleItems(r._pop_marked()),
    pickle.FROZENSET: lambda r: SetItems(r._pop_marked()),
    pickle.BINGET: lambda r: r._memo[r._number(1)],
    pickle.LONG_BINGET: lambda r: r._memo[r._number(4)],
    pickle.DUP: lambda r: r._stack[-1],
    pickle.GLOBAL: lambda r: Global(r._line(), r._line()),
    pickle.STACK_GLOBAL: PickleReader._global,
    pickle.REDUCE: PickleReader._call,
    pickle.NEWOBJ: PickleReader._call,
    pickle.NEWOBJ_EX: lambda r: Instance(*r._pop(3)[:2]),
    pickle.OBJ: _old_style_instance,
    pickle.BINPERSID: PickleReader._persistent,
}
_ACTIONS: dict[bytes, Callable[[PickleReader], object]] = {
    pickle.PROTO: lambda r: r._bytes(1),
    pickle.FRAME: lambda r: r._bytes(8),
    pickle.MARK: PickleReader._mark,
    pickle.POP: lambda r: r._stack.pop(),
    pickle.POP_MARK: PickleReader._pop_marked,
    pickle.MEMOIZE: PickleReader._remember_next,
    pickle.BINPUT: lambda r: r._remember(r._number(1)),
    pickle.LONG_BINPUT: lambda r: r._remember(r._number(4)),
    pickle.APPEND: lambda r: r._extend(r._pop(1)),
    pickle.APPENDS: lambda r: r._extend(r._pop_marked()),
    pickle.ADDITEMS: lambda r: r._extend(r._pop_marked()),
    pickle.SETITEM: lambda r: r._update(r._pop(2)),
    pickle.SETITEMS: lambda r: r._update(r._pop_marked()),
    pickle.BUILD: lambda r: r._build(),
}
