"""Sorts what nested containers hold into models, tensors, stateful objects and plain values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hyperinit.checkpoint.stored.nesting import MAX_DEPTH
from hyperinit.core.errors import UsageError
from hyperinit.plugins import choice

Setter: TypeAlias = Callable[[Any], None]

_SETTERS = ("load_state_dict", "set_state_dict")


class Plain(NamedTuple):
    """A value such as a step or a list of rates. ``put`` replaces it, if its container allows."""

    value: Any
    put: Setter | None


@dataclass
class Tree:
    """The leaves by dotted name, as ``torch.distributed.checkpoint`` would name them."""

    models: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    stateful: dict[str, Any] = field(default_factory=dict)
    plain: dict[str, Plain] = field(default_factory=dict)

    def add(self, name: str, value: Any, put: Setter | None = None, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise UsageError(f"{name!r} is nested too deeply. Does a container hold itself?")
        if _is_tensor(value):
            self._note(self.tensors, name, value)
        elif _is_model(value):
            self._note(self.models, name, value)
        elif is_stateful(value):
            self._note(self.stateful, name, value)
        elif isinstance(value, Mapping) and value:
            for key, child in value.items():
                setter: Setter | None = None
                if isinstance(value, MutableMapping):
                    setter = partial(value.__setitem__, key)
                self.add(joined(name, key), child, setter, depth + 1)
        elif isinstance(value, list | tuple) and (not name or _holds_more(value, depth)):
            for index, setter in enumerate(_setters(value, put)):
                self.add(joined(name, index), value[index], setter, depth + 1)
        else:
            self._note(self.plain, name, Plain(value, put))

    def _note(self, leaves: dict[str, Any], name: str, value: Any) -> None:
        if name in self.tensors or name in self.models or name in self.plain:
            raise UsageError(f"Two entries are both named {name!r}. Rename one.")
        leaves[name] = value


def joined(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and any(hasattr(value, name) for name in _SETTERS)


def hand_over(stateful: object, state: object) -> None:
    next(getattr(stateful, name) for name in _SETTERS if hasattr(stateful, name))(state)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _is_model(value: object) -> bool:
    is_scalar = value is None or isinstance(value, int | float | str | bytes)
    return not is_scalar and choice.find_owner(value) is not None


def _holds_more(items: list[Any] | tuple[Any, ...], depth: int) -> bool:
    """A list of plain values is one value."""
    return depth > MAX_DEPTH or any(
        _holds_more(each, depth + 1)
        if isinstance(each, list | tuple)
        else isinstance(each, Mapping) or _is_tensor(each) or _is_model(each) or is_stateful(each)
        for each in items
    )


def _setters(items: list[Any] | tuple[Any, ...], put: Setter | None) -> list[Setter | None]:
    """A tuple is replaced as a whole."""
    if isinstance(items, list):
        return [partial(items.__setitem__, index) for index in range(len(items))]
    if put is None:
        return [None] * len(items)
    copy, make = list(items), getattr(items, "_make", tuple)

    def replace(index: int, value: Any) -> None:
        copy[index] = value
        put(make(copy))

    return [partial(replace, index) for index in range(len(items))]
