"""Blocks that nest, affect one thread, and need a framework to be patched while any is open."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

Block = TypeVar("Block")

_ABSENT = object()


class _ThreadState(threading.local, Generic[Block]):
    innermost: Block | None = None


class Blocks(Generic[Block]):
    """Each thread's innermost block of one framework.

    ``patches`` is entered when the process's first block opens, and left when its last one ends.
    Every thread runs the patched code, which must do as the original does while `current` is
    ``None``.
    """

    def __init__(self, patches: Callable[[], AbstractContextManager[object]]) -> None:
        self._patches = patches
        self._installed = ExitStack()
        self._open = 0
        self._lock = threading.Lock()
        self._thread: _ThreadState[Block] = _ThreadState()

    @property
    def current(self) -> Block | None:
        return self._thread.innermost

    @contextmanager
    def enter(self, block: Block | None) -> Iterator[None]:
        """Make ``block`` this thread's current one. ``None`` suspends the blocks around it."""
        with self._lock:
            if not self._open:
                self._installed.enter_context(self._patches())
            self._open += 1
        outer, self._thread.innermost = self._thread.innermost, block
        try:
            yield
        finally:
            self._thread.innermost = outer
            with self._lock:
                self._open -= 1
                if not self._open:
                    self._installed.close()


@contextmanager
def patched(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class, module or object, and put back exactly what was there."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
