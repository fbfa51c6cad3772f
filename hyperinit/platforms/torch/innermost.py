"""The block that each thread is in."""

from __future__ import annotations

from hyperinit.recording.blocks import Block
from hyperinit.recording.patching import Innermost

BLOCKS: Innermost[Block] = Innermost()


def is_recording() -> bool:
    """Whether this thread is inside a meta block, however deep."""
    return BLOCKS.current is not None and BLOCKS.current.recording is not None
