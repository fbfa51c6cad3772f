"""Turns what a pickle holds beside its tensors into Python's own numbers, texts and containers."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperinit.checkpoint.formats.pickled_arrays import scalar_in
from hyperinit.checkpoint.formats.pickles import (
    Global,
    Instance,
    Items,
    Payload,
    SetItems,
    Table,
    TupleItems,
    builtin_of,
    maker_of,
)
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import MAX_DEPTH, MAX_REPEATS, Keys, flatten
from hyperinit.core.errors import CheckpointError

_MAPPINGS = ("OrderedDict", "Counter", "defaultdict")

# No flattened name starts with a dot.
MODULE_VERSIONS = "._metadata"


def values_in(
    tree: Any, file: CheckpointPath, tensor_of: Callable[[Any], object]
) -> dict[Keys, Callable[[], object]]:
    """What `CheckpointFormat._plain_values` returns. ``tensor_of`` is ``None`` for other values."""
    entered: dict[int, bool] = {}

    def is_entered(value: Any) -> bool:
        if isinstance(value, Table):
            return bool(value) or tensor_of(value) is not None
        if isinstance(value, Items) and id(value) not in entered:
            entered[id(value)] = False  # It may contain itself.
            entered[id(value)] = any(map(is_entered, value))
        return entered.get(id(value), False)

    def leaf(value: Any) -> Callable[[], object] | None:
        if isinstance(value, partial):
            return value
        if not is_entered(value):
            return partial(inert, value, file)
        if isinstance(value, Instance) and (versions := value.attribute("_metadata")):
            value[MODULE_VERSIONS] = partial(inert, versions, file)
        return None

    return flatten(tree, file, leaf)


def inert(root: Any, file: CheckpointPath) -> object:
    """A value made of None, numbers, texts, bytes, lists, tuples, sets and dicts."""
    seen: set[int] = set()
    allowance = 1024

    def convert(value: Any, depth: int) -> Any:
        nonlocal allowance
        if not isinstance(value, Items | Table | Payload | Global):
            return value
        if isinstance(value, Global):
            raise _not_plain(file, value)
        size = value.size if isinstance(value, Payload) else 1 + len(value)
        allowance += -size if id(value) in seen else MAX_REPEATS * size
        seen.add(id(value))
        if allowance < 0 or depth > MAX_DEPTH:
            raise CheckpointError(f"{file} has a value that nests or repeats beyond the limit.")
        inner = partial(convert, depth=depth + 1)
        if isinstance(value, Payload):
            return value.read()
        if isinstance(value, Items):
            kind = {TupleItems: tuple, SetItems: set}.get(type(value), list)
            return kind(map(inner, value))
        if not isinstance(value, Instance) or maker_of(value, "collections") in _MAPPINGS:
            return {inner(key): inner(item) for key, item in value.items()}
        return _called(value, file, inner)

    with parsing(file, "a plain value"):
        return convert(root, 0)


def _called(call: Instance, file: CheckpointPath, convert: Callable[[Any], Any]) -> object:
    """The few calls by which a pickle spells plain data."""
    builtin = builtin_of(call)
    if builtin in ("set", "frozenset"):
        return set(*convert(call.args))
    if builtin == "bytes" and not call.args:
        return b""
    if maker_of(call, "_codecs") == "encode":
        return convert(call.args[0]).encode("latin-1")
    if maker_of(call, "_io") == "BytesIO":  # Transformer Engine's extra state
        return io.BytesIO(convert(call.state[0]))
    if maker_of(call, "torch") == "Size":
        return tuple(convert(call.args[0]))
    if (number := scalar_in(call, file)) is not None:
        return number
    raise _not_plain(file, call.maker)


def _not_plain(file: CheckpointPath, maker: object) -> CheckpointError:
    kind = f"{maker.module}.{maker.name}"[:200] if isinstance(maker, Global) else "an object"
    return CheckpointError(
        f"{file} holds {kind!r} there, which only running its code could rebuild. Only numbers, "
        "texts, bytes and containers of those are read."
    )
