"""The block that a thread is in."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary, ref

from hyperinit.plugins import Blocks
from hyperinit.recording.generators import OtherGenerators


@dataclass
class Notes:
    """What nested deferring blocks collect, for when the outermost of them ends."""

    # All by id, since tensors compare by value.
    cells: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    tensors: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # Models of earlier blocks that this one has added to or written.
    changed: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # A real buffer and its deferred stand-in, so that registering it twice makes a tie.
    buffers: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    lenders: list[Any] = field(default_factory=list)
    other_generators: OtherGenerators = field(default_factory=OtherGenerators)

    def note_change(self, root: ref[Any] | None) -> None:
        if root and (model := root()) is not None:
            self.changed[id(model)] = model


@dataclass
class Block:
    device: str
    include_buffers: bool
    notes: Notes


def _patches() -> AbstractContextManager[object]:
    from hyperinit.platforms.mindspore.blocks import patches

    return patches()


BLOCKS: Blocks[Block] = Blocks(_patches)


def recording() -> Block | None:
    """This thread's block, if it defers."""
    block = BLOCKS.current
    return block if block and block.device == "meta" else None


def outside_blocks() -> AbstractContextManager[object]:
    """Lets MindSpore do real work, whatever block is open."""
    return BLOCKS.enter(None) if BLOCKS.current else nullcontext()
