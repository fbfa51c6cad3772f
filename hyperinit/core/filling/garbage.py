"""Keeps Python's cycle collector out of work that makes many objects and no garbage."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_RARELY = 1000  # younger collections between two full ones. Python's own threshold is 10.


def pausing_collection(function: Callable[P, T]) -> Callable[P, T]:
    """As objects pile up, it would walk all of them, and a framework's too, again and again."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return function(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return call


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """For work that runs the model's code, whose young garbage is still collected."""
    young, middle, full = gc.get_threshold()
    if full >= _RARELY:  # An outer call, or another thread's, will put it back.
        yield
        return
    try:
        gc.set_threshold(young, middle, _RARELY)
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], full)
