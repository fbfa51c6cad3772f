"""Keeps a module's recipes through what happens after its block: casts, copies and sharding.

A storage holds the recipe, but all three make new storages. So each module that was built in a
block carries its tensors' records, by name, until it is filled. They hang on a stand-in for the
method that converts its tensors.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import guards, internals, records, storages
from hyperinit.platforms.torch.allocated import Mark, can_be_marked
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.hyper_parallel import block_count
from hyperinit.platforms.torch.innermost import is_recording
from hyperinit.platforms.torch.modules import registered
from hyperinit.platforms.torch.records import NO_RECIPE, TorchRecord, recipe_of, record_of
from hyperinit.plugins import Recipe, RecipeError, Unknown, cast

_everyones: weakref.WeakSet[LayerRecords] = weakref.WeakSet()
_everyones_lock = threading.Lock()

_UNTIED = (
    "was tied to a weight that load_state_dict(assign=True) has replaced, and would now get "
    "random values of its own. Tie the two again, or use hyperinit.load, which keeps ties."
)


class MoveError(RecipeError, NotImplementedError):
    """PyTorch raises the latter for this mistake."""


class LayerRecords:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.records: dict[str, TorchRecord] = {}
        with _everyones_lock:
            _everyones.add(self)

    def hold(self, name: str, tensor: torch.Tensor) -> TorchRecord | None:
        """The record of what a name holds now. A DTensor keeps that of the tensor it replaced."""
        if (record := self.records.get(name)) and record.whole is tensor:
            return record
        tensor = internals.unwrapped(tensor)
        if record and (record.whole is tensor or (record.mark and not tensor.is_meta)):
            return record
        if tensor.is_meta and (internals.is_dtensor(tensor) or block_count(tensor) > 1):
            if (whole := records.whole_of(tensor)) is not None:  # Another layer may hold it too.
                record = record_of(whole)
            if record is None or not record.whole.is_meta:
                unknown = Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
                record = records.new_record(unknown, tensor.dtype, None)
            elif record.whole.dtype != tensor.dtype:
                recipe = cast(recipe_of(record.whole), tensor.dtype)
                record = records.new_record(recipe, tensor.dtype, record)
            records.link(tensor, record.whole)
        elif storages.has_storage(tensor) and (tensor.is_meta or not _is_parameter(tensor)):
            if record:
                records.notice_missed_writes(record.whole)
            record = record_of(tensor, like=None if _is_parameter(tensor) else record)
        else:
            return None
        self.records[name] = record
        return record

    def is_untouched(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether the name holds memory that ``to_empty`` allocated and nothing has written."""
        record = self.records.get(name)
        if record and record.mark and not tensor.is_meta and not record.mark.is_intact(tensor):
            record.mark = Mark()
        return bool(record and record.mark and record.mark.is_intact(tensor))

    def placed(self, name: str, tensor: torch.Tensor, replaced: torch.Tensor | None) -> None:
        """Follow a tensor that takes the place of another, however it gets there."""
        if tensor.is_meta:
            if self.hold(name, tensor) and not is_recording():
                guards.guard(tensor)
        elif replaced is not None and (record := self.records.get(name)):
            if record.mark and internals.is_dtensor(tensor) and record.mark.is_intact(replaced):
                record.mark = Mark.put_on(tensor)  # It is a shard of the untouched memory.
            elif replaced.is_meta and internals.caller(internals.STATE_LOADER, "torch.", depth=12):
                records.spoil(record.whole, _UNTIED)  # This matters only if it has other names.

    def convert(self, original: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Convert the module's tensors as its class does, and carry the recipes over."""
        module = self.module()
        before = {name: tensor for name, tensor, _ in registered(module)}
        if is_recording() and not any(map(internals.is_dtensor, before.values())):
            return original(fn, *args, **kwargs)
        with internals.unrecorded():
            for tensor in before.values():
                guards.fix_for_accelerate(tensor)
            held = {n: r for n, t in before.items() if t.is_meta and (r := self.hold(n, t))}
            recipes = {name: recipe_of(record.whole) for name, record in held.items()}
            untouched = {n for n, tensor in before.items() if self.is_untouched(n, tensor)}
        with internals.without_dispatch_modes():
            allocates = _allocates(fn, module, deferred=any(t.is_meta for t in before.values()))
            # Real values survive `to_empty`. It swaps a DTensor's contents, so they need an alias.
            real = {n: t.detach() for n, t in before.items() if allocates and not t.is_meta}
            for tensor in before.values():
                internals.restore_class(tensor)
            result = original(fn, *args, **kwargs)
        with internals.unrecorded(), torch.no_grad():
            for name, tensor, _ in registered(module):
                if name in untouched and can_be_marked(tensor):
                    self.records[name].mark = Mark.put_on(tensor)
                elif allocates and name in held and can_be_marked(tensor):
                    self._note_allocated(name, tensor, held[name])
                elif name in real and can_be_marked(tensor):
                    internals.local_tensor(tensor).copy_(internals.local_tensor(real[name]))
                elif tensor.is_meta:
                    self._carry(name, tensor, recipes.get(name))
        return result

    def _note_allocated(self, name: str, tensor: torch.Tensor, record: TorchRecord) -> None:
        """``to_empty`` gives each name memory of its own, so ties are made again."""
        self.records[name], tied = record, record.mark and record.mark.tensor
        if tied is None or internals.is_dtensor(tensor):
            record.mark = Mark.put_on(tensor)
        else:
            setattr(self.module(), name, tied)

    def _carry(self, name: str, tensor: torch.Tensor, recipe: Recipe | None) -> None:
        if storages.has_storage(tensor) and not storages.storage_of(tensor):
            recipe = recipe or Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
            storage = records.give(tensor, cast(recipe, tensor.dtype))
            if (record := self.records.get(name)) and record.whole is tensor:
                storage.records.append(weakref.ref(record))
        if self.hold(name, tensor):
            guards.guard(tensor)

    def __deepcopy__(self, memo: dict[int, Any]) -> LayerRecords:
        module = self.module()
        twin = LayerRecords(memo.get(id(module), module))
        own = registered(module) if module is not None else []
        with internals.unrecorded():
            untouched = {name for name, tensor, _ in own if self.is_untouched(name, tensor)}
            for name, tensor, _ in own:
                self.hold(name, tensor)
        for name, record in self.records.items():
            if record.whole.is_leaf:
                twin.records[name] = _copied(record, memo)
        for name, tensor, _ in own:
            if name in untouched:
                twin.records[name].mark = Mark.put_on(copy.deepcopy(tensor, memo))
            elif tensor.is_meta and tensor.is_leaf and not is_recording():
                guards.guard(copy.deepcopy(tensor, memo))
        return twin


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _copied(record: TorchRecord, memo: dict[int, Any]) -> TorchRecord:
    whole = copy.deepcopy(record.whole, memo)
    with internals.unrecorded():
        if whole.is_meta and storages.storage_of(whole) is None:
            records.give(whole, recipe_of(record.whole))
        twin = record_of(whole, like=record)
    root = memo.get(id(record.root())) if record.root else None
    twin.mark = twin.mark or (record.mark and Mark())
    twin.root = None if root is None else weakref.ref(root)
    return twin


class _Converter:
    """Stands in a module's dictionary for the method through which all conversions go."""

    def __init__(self, owner: LayerRecords) -> None:
        self.owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, arguments = self.__reduce__()
        return self.owner.convert(function(*arguments), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Converter:
        return _Converter(copy.deepcopy(self.owner, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """The class's own method: recipes do not pickle, so the result is a plain meta model."""
        if (module := self.owner.module()) is None:
            raise RecipeError("A deferred module was copied shallowly. Use copy.deepcopy.")
        return functools.partial, (getattr(type(module), internals.CONVERTER), module)


def records_of(module: nn.Module) -> LayerRecords | None:
    converter = module.__dict__.get(internals.CONVERTER)
    return converter.owner if type(converter) is _Converter else None


def open_records(module: nn.Module) -> LayerRecords:
    found = records_of(module)
    if found is None or found.module() is not module:
        found = LayerRecords(module)
        vars(module)[internals.CONVERTER] = _Converter(found)
    return found


def close_records(module: nn.Module) -> None:
    if records_of(module):
        del vars(module)[internals.CONVERTER]


def sharded_tensors() -> Iterator[tuple[torch.Tensor, TorchRecord]]:
    """Link every deferred DTensor. A block sees tensors, and cannot tell which module has one."""
    with _everyones_lock:
        everyones = list(_everyones)
    for each in everyones:
        module = each.module()
        for name, tensor, _ in registered(module) if module is not None else ():
            is_shard = internals.is_dtensor(tensor) and tensor.is_meta
            if is_shard and (record := each.hold(name, tensor)):
                yield tensor, record


def _allocates(convert: Callable[..., torch.Tensor], module: nn.Module, deferred: bool) -> bool:
    """Whether a conversion is ``to_empty``, the only one that makes a meta tensor real."""
    try:
        return not convert(torch.empty(1, device=META)).is_meta
    except NotImplementedError:
        if deferred:
            raise MoveError(
                f"This {type(module).__name__} is deferred, so it has no values to move. Use "
                "hyperinit.materialize(model, device=...), or give hyperinit.load the device."
            ) from None
    except RuntimeError:  # The conversion suits only the module's own tensors.
        pass
    return False
