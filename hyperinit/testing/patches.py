"""Finds what an adapter has replaced in its framework."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any


def attributes_of(packages: Sequence[str]) -> dict[str, Any]:
    """Every attribute of the packages' loaded modules, and of the classes in them."""
    found = {}
    classes: set[int] = set()
    for module_name, module in sorted(sys.modules.copy().items()):
        if not (_is_inside(module_name, packages) and issubclass(type(module), ModuleType)):
            continue
        for name, value in list(vars(module).items()):
            found[f"{module_name}.{name}"] = value
            # Not isinstance, which would wake lazy objects and deprecated aliases.
            if issubclass(type(value), type) and id(value) not in classes:
                classes.add(id(value))
                for member, each in list(vars(value).items()):
                    found[f"{module_name}.{name}.{member}"] = each
    return found


def replaced_code(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The functions and properties that are gone or different. Counters and caches may change."""
    return [
        name
        for name, value in before.items()
        if (callable(value) or hasattr(type(value), "__get__")) and after.get(name) is not value
    ]


def defined_in(packages: Sequence[str], attributes: dict[str, Any]) -> list[str]:
    """The attributes whose code comes from these packages."""
    return [
        name
        for name, value in attributes.items()
        if any(_is_inside(module, packages) for module in _authors(value))
    ]


def _authors(value: Any) -> Iterator[str]:
    kind = type(value)
    if kind is FunctionType:  # functools.wraps copies __module__, but not this.
        yield value.__globals__.get("__name__", "")
    elif kind in (MethodType, classmethod, staticmethod):
        yield from _authors(value.__func__)
    elif kind in (functools.partial, functools.partialmethod):
        yield from _authors(value.func)
    elif kind is property:
        yield from (*_authors(value.fget), *_authors(value.fset))
    else:
        yield str(kind.__module__)


def _is_inside(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
