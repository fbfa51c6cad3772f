"""``init_on_device``: the patches that show a block new modules, parameters and buffers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import internals, layer_records, modules, records, seeding, storages
from hyperinit.platforms.torch.arrays import CPU, META
from hyperinit.platforms.torch.functions import Functions
from hyperinit.platforms.torch.host import HOST
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.platforms.torch.recorder import Recorder
from hyperinit.platforms.torch.recording import TorchRecording
from hyperinit.recording.blocks import Block, recording_for
from hyperinit.recording.host import Kind
from hyperinit.recording.patching import SharedPatches, patched


@dataclass
class _TorchBlock(Block):
    device_context: object  # the `with torch.device(...)` around it; one inside it wins


@contextmanager
def init_on_device(device: torch.device, include_buffers: bool) -> Iterator[None]:
    outer, context = BLOCKS.current, internals.device_context()
    with ExitStack() as stack:
        stack.enter_context(_PATCHES.installed())
        recording = stack.enter_context(recording_for(HOST, str(device), TorchRecording))
        if recording and not (outer and outer.recording):
            stack.enter_context(Functions(recording))
            stack.enter_context(Recorder(recording).on_this_thread())
        elif device != META and context is not None and context.device == META:
            stack.enter_context(CPU)
        block = _TorchBlock(str(device), include_buffers, recording, context)
        stack.enter_context(BLOCKS.enter(block))
        yield


def defers() -> bool:
    """Whether this thread's new parameters are deferred."""
    return bool((block := BLOCKS.current) and block.recording and block.recording.defers())


def suspended() -> AbstractContextManager[None]:
    """Lets this thread run as if no block were open."""
    return BLOCKS.enter(None)


def _registering(original: Callable[..., None], kind: Kind) -> Callable[..., None]:
    table = internals.own_parameters if kind == "parameter" else internals.own_buffers

    @functools.wraps(original)
    def register(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        if (block := BLOCKS.current) and internals.is_dtensor(table(module).get(name)):
            with internals.unrecorded():  # This may tie shards that FSDP2 has installed unseen.
                list(layer_records.sharded_tensors())
        original(module, name, *args, **kwargs)
        tensor = table(module).get(name)
        if block is None or tensor is None or isinstance(tensor, modules.LAZY):
            return
        with internals.unrecorded():
            if block.defers:
                block.recording.register(module, name, kind, block.include_buffers)
            elif (kind == "parameter" or block.include_buffers) and _is_real(tensor):
                tensor.data = tensor.data.to(block.device)

    return register


def _is_real(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and storages.has_storage(tensor)


def _constructing(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if (block := BLOCKS.current) and defers():
            internals.refuse_zero_init()
            block.recording.note_layer(module)
            if block.include_buffers:
                block.recording.with_buffers[id(module)] = module

    return construct


def _deferring(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A parameter is new even if its memory is older than the block, which only this can tell."""

    def new(*args: Any, **kwargs: Any) -> torch.Tensor:
        parameter = original(*args, **kwargs)
        if (block := BLOCKS.current) and block.recording and block.recording.defers():
            with internals.unrecorded():
                internals.restore_class(parameter)
                if internals.is_dtensor(parameter):
                    records.watch(parameter)
                elif storages.has_storage(parameter) and parameter.numel():
                    block.recording.add_parameter(parameter)
        return parameter

    return new


@contextmanager
def _patches() -> Iterator[None]:
    module, imported = nn.Module, len(sys.modules)
    replacements = {
        "__init__": _constructing(module.__init__),
        "__setstate__": _constructing(module.__setstate__),
        "register_parameter": _registering(module.register_parameter, "parameter"),
        "register_buffer": _registering(module.register_buffer, "buffer"),
    }
    fork, seed = seeding.forking(torch.random.fork_rng), seeding.seeding(torch.cuda.manual_seed_all)
    with ExitStack() as stack:
        stack.callback(_take_back, [*replacements.values(), fork, seed], imported)
        stack.enter_context(patched(torch.random, "fork_rng", fork))
        stack.enter_context(patched(torch.cuda, "manual_seed_all", seed))
        new = staticmethod(_deferring(nn.Parameter.__new__))
        stack.enter_context(patched(nn.Parameter, "__new__", new))
        for name, replacement in replacements.items():
            stack.enter_context(patched(module, name, replacement))
        yield


def _take_back(replacements: Iterable[Any], imported: int) -> None:
    """Code that was imported meanwhile may have kept a patch, as PyTorch's compiler does."""
    originals = {id(each): each.__wrapped__ for each in replacements}
    for module in list(sys.modules.values())[imported:]:
        namespace = vars(module) if type(module) is ModuleType else {}
        namespace.update({n: originals[id(v)] for n, v in namespace.items() if id(v) in originals})


_PATCHES = SharedPatches(_patches)
