"""Lets threads that fill one model take turns. Those of different models do not wait."""

from __future__ import annotations

import threading
import weakref

_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_guard = threading.Lock()


def turn(model: object) -> threading.RLock:
    """The model's lock, which lives as long as a thread holds it or waits for it."""
    with _guard:
        return _locks.setdefault(id(model), threading.RLock())
