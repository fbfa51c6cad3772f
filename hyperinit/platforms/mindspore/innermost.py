"""The innermost block that a thread is in."""

from __future__ import annotations

from contextlib import AbstractContextManager

from hyperinit.recording.blocks import Block, Recording
from hyperinit.recording.patching import Innermost

BLOCKS: Innermost[Block] = Innermost()


def recording() -> Recording | None:
    """This thread's recording, if its block defers."""
    block = BLOCKS.current
    return block.recording if block and block.defers else None


def outside_blocks() -> AbstractContextManager[object]:
    """Lets MindSpore do real work, whatever block is open."""
    return BLOCKS.enter(None)
