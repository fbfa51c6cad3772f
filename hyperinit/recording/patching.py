"""Patches that stand while any thread is in a block, and each thread's innermost block."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

B = TypeVar("B")

_ABSENT = object()


class Innermost(threading.local, Generic[B]):
    """Each thread's innermost block of one framework."""

    current: B | None = None

    @contextmanager
    def enter(self, block: B | None) -> Iterator[None]:
        """Make ``block`` this thread's current one. ``None`` suspends the blocks around it."""
        outer = self.current
        try:
            self.current = block
            yield
        finally:
            self.current = outer


class SharedPatches:
    """Enters ``patches`` for the first thread that needs them, and leaves them after the last."""

    def __init__(self, patches: Callable[[], AbstractContextManager[object]]) -> None:
        self._patches = patches
        self._installed = ExitStack()
        self._users: set[object] = set()
        self._lock = threading.Lock()

    @contextmanager
    def installed(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                if not self._users:
                    self._installed.enter_context(self._patches())
                self._users.add(user)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._installed.close()


class Blocks(Generic[B]):
    """Each thread's innermost block of one framework.

    ``patches`` is entered when the process's first block opens, and left when its last one ends.
    Every thread runs the patched code, which must do as the original does while `current` is
    ``None``.
    """

    def __init__(self, patches: Callable[[], AbstractContextManager[object]]) -> None:
        self._patches = SharedPatches(patches)
        self._innermost: Innermost[B] = Innermost()

    @property
    def current(self) -> B | None:
        return self._innermost.current

    @contextmanager
    def enter(self, block: B | None) -> Iterator[None]:
        """Make ``block`` this thread's current one. ``None`` suspends the blocks around it."""
        with self._patches.installed(), self._innermost.enter(block):
            yield


@contextmanager
def patched(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class, module or object, and put back exactly what was there."""
    original = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if original is not _ABSENT:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
