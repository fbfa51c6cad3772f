"""The built-in plugins for model libraries. The submodules are private."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from hyperinit.plugins.hooks import LibraryRegistration, hookimpl

__all__: list[str] = []

# The library, the module that defines its models, and our class for it.
_LIBRARIES: list[tuple[str, str, str]] = []


def _load(name: str, kind: str) -> Any:
    return getattr(importlib.import_module(f"{__name__}.{name}"), kind)()


@hookimpl
def hyperinit_libraries() -> list[LibraryRegistration]:
    return [
        LibraryRegistration(name=name, module=module, interface=1, load=partial(_load, name, kind))
        for name, module, kind in _LIBRARIES
    ]
