"""Opens and ends a thread's blocks in order, whatever order its code leaves them in.

Two asyncio tasks, or a generator, can leave an outer block before an inner one. Frameworks keep
stacks, so such a block stays open underneath until the inner ones have ended.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from hyperinit.core.errors import UsageError


@dataclass
class _Open:
    owner: object
    contexts: ExitStack
    was_left: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Open] = []


_thread = _Thread()


def enter(owner: object, open_contexts: Callable[[ExitStack], None]) -> None:
    """Open a block for ``owner``. If that fails or is interrupted, nothing stays open."""
    block = _Open(owner, ExitStack())
    try:
        with _interrupts_held():
            _thread.blocks.append(block)
            open_contexts(block.contexts)
    except BaseException:
        _end(block, sys.exc_info())
        raise


def leave(owner: object, error: tuple[Any, ...]) -> None:
    """End the last block that this thread opened for ``owner``, with the arguments of its exit."""
    mine = [block for block in _thread.blocks if block.owner is owner and not block.was_left]
    if not mine:
        raise UsageError(
            "A block was entered on one thread and left on another, where it had no effect. "
            "Enter and leave it without waiting or yielding in between."
        )
    _end(mine[-1], error)


def _end(block: _Open, error: tuple[Any, ...]) -> None:
    with _interrupts_held():
        ending = ExitStack()
        block.was_left, blocks = True, _thread.blocks
        staying = max((number + 1 for number, b in enumerate(blocks) if not b.was_left), default=0)
        for each in blocks[staying:]:
            ending.push(each.contexts)
        del blocks[staying:]
        ending.__exit__(*error)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C waits until the patches are all in, or all out."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in held[:1]:
            handler(*arguments)
