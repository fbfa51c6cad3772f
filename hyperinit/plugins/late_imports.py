"""Notices when a module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that lets the others find the module, and calls back once it has run."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self._name else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self) -> None:
        if self in sys.meta_path:
            self._callback()


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # The module keeps no trace.
        self._loader.exec_module(module)
        self._callback()


@contextmanager
def after_import(name: str, callback: Callable[[], object]) -> Iterator[None]:
    """Call back at once if the module is imported, or else when any thread imports it meanwhile."""
    if sys.modules.get(name) is not None:
        callback()
        yield
        return
    watcher = _Watcher(name, callback)
    try:
        sys.meta_path.insert(0, watcher)
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]
