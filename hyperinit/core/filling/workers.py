"""Threads that stop promptly on Ctrl-C or an error, even while they wait for a server."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_worker = threading.local()


class Workers(ThreadPoolExecutor):
    """Shutting it down, as leaving ``with`` does, drops queued tasks and `abandonable` calls."""

    def __init__(self, threads: int) -> None:
        self._stopping = threading.Event()
        super().__init__(threads, "hyperinit", setattr, (_worker, "stopping", self._stopping))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._stopping.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def result_of(future: Future[T]) -> T:
    """Wakes now and then: Ctrl-C that comes just before a wait is not seen until that ends."""
    while not future.done():
        wait([future], timeout=0.5)
    return future.result()


def abandonable(call: Callable[[], T]) -> T:
    """The result of a call that may block for long. It must not write to the caller's memory.

    Ctrl-C reaches only the main thread, and no other can be interrupted. So a worker hands the
    call to a thread that nobody has to wait for.
    """
    stopping = getattr(_worker, "stopping", None)
    if stopping is None:
        return call()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], timeout=0.1).done:
        if stopping.is_set():
            raise CancelledError
    return outcome.result()
