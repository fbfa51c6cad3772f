"""``init_on_device``: what happens when a block opens, registers a tensor, and ends."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import cells, entries, internals
from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.functions import Functions
from hyperinit.platforms.torch.ledger import open_ledger, trace, was_renumbered
from hyperinit.platforms.torch.modules import Slot, slots
from hyperinit.platforms.torch.recorder import Recorder
from hyperinit.platforms.torch.tracker import Tracker
from hyperinit.plugins import Blocks, RecipeError, outermost, patched


@dataclass
class _Block:
    device: torch.device
    include_buffers: bool
    device_context: object  # the `with torch.device(...)` around it; one inside it wins
    recording: _Recording | None


class _Recording:
    """The modules that one thread builds, while its outermost meta block lasts."""

    def __init__(self) -> None:
        self.tracker = Tracker(self.defers)
        self.functions = Functions(self.tracker)
        self.modules: dict[int, tuple[weakref.ref[nn.Module], bool]] = {}
        self.roots: list[weakref.ref[nn.Module]] = []  # earlier blocks' models that it touches

    def defers(self) -> bool:
        block, context = _BLOCKS.current, self.functions.device_context()
        if block is None or block.device != META:
            return False
        return context is None or context is block.device_context or context.device == META

    def add(self, module: nn.Module, include_buffers: bool) -> None:
        if self.defers():
            self.modules[id(module)] = weakref.ref(module), include_buffers

    def register(self, module: nn.Module, slot: Slot, include_buffers: bool) -> None:
        """Defer a new parameter or buffer, or make a buffer real."""
        tracker, tensor = self.tracker, internals.local_tensor(slot.tensor)
        ledger, sharded = open_ledger(module), tensor is not slot.tensor
        if id(module) not in self.modules:
            self.roots += (entry.root for entry in ledger.entries.values() if entry.root)
        if cell := tracker.cell(tensor):
            from_parameter = sharded and tensor.is_meta and not cell.looks_real
            if sharded and not from_parameter and slot.kind == "parameter":
                raise RecipeError(
                    f"The DTensor {slot.name!r} was made in a block from a tensor that is no "
                    "parameter. Register the plain tensor first, and distribute that parameter."
                )
            cell.parameter |= slot.kind == "parameter"
            cell.kept |= from_parameter if sharded else include_buffers
            if not (cell.parameter or cell.kept):
                tracker.settle(cell, tensor)
            elif not tensor.is_meta:
                tracker.defer(tensor)
        ledger.hold(slot.name, slot.tensor)

    def close_books(self) -> None:
        """Bring tensors and ledgers into the state in which the block leaves them."""
        tracker, built = self.tracker, []
        for reference, include_buffers in self.modules.values():
            if (module := reference()) is not None:
                built.append(module)
                for slot in slots(module, loose=False):  # Copies were never registered.
                    self.register(module, slot, include_buffers)
        for cell in list(tracker.cells):
            held = entries.entries_of(cell)
            tracker.settle(cell, *(e.whole for e in held if cells.cell_of(e.whole) is cell))
            for entry in held:
                entry.version = internals.version_of(entry.whole)
                self.roots += [entry.root] if entry.root else []
        for tensor, entry in tracker.sharded:
            entries.link(tensor, entry.whole)
        earlier = {id(root): root for ref in self.roots if (root := ref()) is not None}
        changed = (root for root in earlier.values() if not was_renumbered(root))
        for root in outermost([*built, *changed], lambda m: internals.own_children(m).values()):
            trace(root)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.functions, Recorder(self.tracker).on_this_thread():
                yield
        finally:
            try:
                with internals.unrecorded():
                    self.close_books()
            finally:
                self.tracker.session.open = False


def _register(block: _Block, module: nn.Module, slot: Slot) -> None:
    if block.device == META and block.recording:
        block.recording.register(module, slot, block.include_buffers)
    elif slot.kind == "parameter" or block.include_buffers:
        tensor = slot.tensor
        if not tensor.is_meta and cells.has_storage(tensor):
            tensor.data = tensor.data.to(block.device)


def _registering(original: Callable[..., None], kind: Any) -> Callable[..., None]:
    held = internals.own_parameters if kind == "parameter" else internals.own_buffers

    @functools.wraps(original)
    def register(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        original(module, name, *args, **kwargs)
        block, tensor = _BLOCKS.current, held(module).get(name)
        if block and tensor is not None and not nn.parameter.is_lazy(tensor):
            with internals.unrecorded():
                _register(block, module, Slot(name, tensor, kind))

    return register


def _constructing(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if (block := _BLOCKS.current) and block.recording:
            block.recording.add(module, block.include_buffers)

    return construct


def _deferring(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A parameter is new even if its memory is older than the block, which only this can tell."""

    def new(*args: Any, **kwargs: Any) -> torch.Tensor:
        parameter = original(*args, **kwargs)
        if (block := _BLOCKS.current) and block.recording and block.recording.defers():
            with internals.unrecorded():
                if internals.is_dtensor(parameter):
                    entries.watch(parameter)
                elif cells.has_storage(parameter) and parameter.numel():
                    block.recording.tracker.defer(parameter).parameter = True
        return parameter

    return new


@contextmanager
def _patches() -> Iterator[None]:
    module = nn.Module
    with (
        patched(nn.Parameter, "__new__", staticmethod(_deferring(nn.Parameter.__new__))),
        patched(module, "__init__", _constructing(module.__init__)),
        patched(module, "__setstate__", _constructing(module.__setstate__)),
        patched(module, "register_parameter", _registering(module.register_parameter, "parameter")),
        patched(module, "register_buffer", _registering(module.register_buffer, "buffer")),
    ):
        yield


_BLOCKS: Blocks[_Block] = Blocks(_patches)


@contextmanager
def init_on_device(device: torch.device, include_buffers: bool) -> Iterator[None]:
    outer, context = _BLOCKS.current, internals.device_context()
    recording = outer.recording if outer else None
    with ExitStack() as stack:
        if device == META and recording is None:
            recording = _Recording()
            stack.enter_context(recording.running())
        elif device != META and context is not None and context.device == META:
            stack.enter_context(CPU)
        stack.enter_context(_BLOCKS.enter(_Block(device, include_buffers, context, recording)))
        yield


def close_books() -> None:
    """For a model that is filled or looked at while its block is still open."""
    if (block := _BLOCKS.current) and block.recording:
        block.recording.close_books()
