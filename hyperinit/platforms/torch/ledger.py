"""Keeps a module's recipes through what happens after its block: casts, copies and sharding.

A storage's cell holds the recipe, but all three make new storages. So each module that was built
in a block carries a ledger until it is filled. The ledger shadows three of the module's methods,
which lets it see conversions, new parameters and late initialisation.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from hyperinit.core.origins import renumbered
from hyperinit.platforms.torch import allocated, cells, entries, internals
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.entries import NO_RECIPE, Entry, entry_of, recipe_of
from hyperinit.platforms.torch.exposing import ExposedWrites
from hyperinit.platforms.torch.modules import places, slots
from hyperinit.plugins import Recipe, RecipeError, Unknown, cast, trace_origins

_SHADOWED = {internals.CONVERTER: "convert", "register_parameter": "register", "apply": "apply"}

_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
_ledgers_lock = threading.Lock()


class MoveError(RecipeError, NotImplementedError):
    """PyTorch raises the latter for this mistake."""


class Ledger:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.entries: dict[str, Entry] = {}
        with _ledgers_lock:
            _ledgers.add(self)

    def hold(self, name: str, tensor: torch.Tensor) -> Entry | None:
        """The entry of what a name holds now. A DTensor keeps that of the tensor it replaced."""
        entry = self.entries.get(name)
        if entry and entry.whole is tensor:
            return entry
        if internals.is_dtensor(tensor) and tensor.is_meta:
            if entry is None or not entry.whole.is_meta:
                unknown = Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
                entry = entries.new_entry(unknown, tensor.dtype, None)
            elif entry.whole.dtype != tensor.dtype:
                recipe = cast(recipe_of(entry.whole), tensor.dtype)
                entry = entries.new_entry(recipe, tensor.dtype, entry)
            entries.link(tensor, entry.whole)
        elif cells.has_storage(tensor) and (tensor.is_meta or not isinstance(tensor, nn.Parameter)):
            entries.notice_missed_writes(cells.cell_of(entry.whole) if entry else None)
            entry = entry_of(tensor, like=None if isinstance(tensor, nn.Parameter) else entry)
        else:
            return None
        self.entries[name] = entry
        return entry

    def recipe(self, name: str, tensor: torch.Tensor) -> Recipe:
        """The recipe of the meta tensor that a name holds."""
        entry = self.hold(name, tensor)
        return recipe_of(entry.whole if entry else tensor)

    def register(self, original: Callable[..., None], name: str, param: Any) -> None:
        """Follow a new parameter, which may be a shard of the old one or another layer's."""
        if param is None or nn.parameter.is_lazy(param):
            original(name, param)
            return
        with internals.unrecorded():
            replaced, tied = self.entries.get(name), self._holder_of_shard(name, param)
        original(name, param)
        with internals.unrecorded():
            if tied:
                self.entries[name] = tied
            entry = self.hold(name, param)
            if entry and entry.origin and entry.root and not internals.is_recording():
                beside = [replaced] if replaced else self.entries.values()
                is_tie = any(e.root == entry.root and e.origin is not entry.origin for e in beside)
                if is_tie and (root := entry.root()) is not None and not was_renumbered(root):
                    trace(root)

    def _holder_of_shard(self, name: str, param: Any) -> Entry | None:
        """The entry of a deferred DTensor that a layer holds already."""
        if not (internals.is_dtensor(param) and param.is_meta):
            return None
        if internals.is_dtensor(internals.own_parameters(self.module()).get(name)):
            list(sharded_tensors())  # FSDP2 installs its shards unseen.
        link = entries.link_of(param)
        return entry_of(link.whole) if link and link.whole is not None else None

    def apply(self, original: Callable[..., Any], fn: Any) -> Any:
        with nullcontext() if internals.is_recording() else ExposedWrites():
            return original(fn)

    def convert(self, original: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Convert the module's tensors as its class does, and carry the recipes over."""
        module = self.module()
        with internals.unrecorded():
            before = {name: tensor for name, tensor, _ in slots(module, loose=False)}
            recipes = {name: self.recipe(name, t) for name, t in before.items() if t.is_meta}
            garbage = {name for name, t in before.items() if allocated.is_untouched(t)}
        if internals.is_recording() and not any(map(internals.is_dtensor, before.values())):
            return original(fn, *args, **kwargs)
        with internals.without_dispatch_modes():
            allocates = _allocates(fn, module, deferred=bool(recipes))
            result = original(fn, *args, **kwargs)
        with internals.unrecorded():
            for name, tensor, _ in slots(module, loose=False):
                if allocates or name in garbage:
                    allocated.mark(tensor)
                    continue
                if tensor.is_meta and cells.has_storage(tensor) and not cells.cell_of(tensor):
                    unknown = Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
                    cell = entries.give(tensor, cast(recipes.get(name, unknown), tensor.dtype))
                    if (entry := self.entries.get(name)) and entry.whole is tensor:
                        cell.entries.append(weakref.ref(entry))
                self.hold(name, tensor)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Ledger:
        module = self.module()
        twin = Ledger(memo.get(id(module), module))
        for name, tensor, _ in slots(module) if module is not None else ():
            with internals.unrecorded():
                garbage = allocated.is_untouched(tensor)
                entry = self.hold(name, tensor)
            if garbage:
                allocated.mark(copy.deepcopy(tensor, memo))
            elif entry and entry.whole.is_leaf:
                twin.entries[name] = _copied(entry, memo)
        return twin


def _copied(entry: Entry, memo: dict[int, Any]) -> Entry:
    whole = copy.deepcopy(entry.whole, memo)
    with internals.unrecorded():
        if whole.is_meta and cells.cell_of(whole) is None:
            entries.give(whole, recipe_of(entry.whole))
        twin = entry_of(whole, like=entry)
    root = memo.get(id(entry.root())) if entry.root else None
    twin.root = None if root is None else weakref.ref(root)
    return twin


class _Shadow:
    """Stands in a module's dictionary for one of its methods."""

    def __init__(self, ledger: Ledger, method: str) -> None:
        self.ledger, self.method = ledger, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, arguments = self.__reduce__()
        return getattr(self.ledger, _SHADOWED[self.method])(function(*arguments), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Shadow:
        return _Shadow(copy.deepcopy(self.ledger, memo), self.method)

    def __reduce__(self) -> tuple[Any, ...]:
        """The class's own method: recipes do not pickle, so the result is a plain meta model."""
        if (module := self.ledger.module()) is None:
            raise RecipeError("A deferred module was copied shallowly. Use copy.deepcopy.")
        return functools.partial, (getattr(type(module), self.method), module)


def ledger_of(module: nn.Module) -> Ledger | None:
    shadow = vars(module).get(internals.CONVERTER)
    return shadow.ledger if isinstance(shadow, _Shadow) else None


def open_ledger(module: nn.Module) -> Ledger:
    ledger = ledger_of(module)
    if ledger is None or ledger.module() is not module:
        ledger = Ledger(module)
        shadows = {method: _Shadow(ledger, method) for method in _SHADOWED}
        if _has_own_apply(module):
            del shadows["apply"]
        vars(module).update(shadows)
    return ledger


def close_ledger(module: nn.Module) -> None:
    for method in _SHADOWED:
        if isinstance(vars(module).get(method), _Shadow):
            del vars(module)[method]


def _has_own_apply(module: nn.Module) -> bool:
    """Models use that name for other things too, such as an autograd function's."""
    own = "apply" in vars(module) and not isinstance(vars(module)["apply"], _Shadow)
    return own or type(module).apply is not nn.Module.apply


def trace(root: nn.Module) -> None:
    """Tell each tensor of a model what it is called now."""
    found = _entries_in(root)
    deferred = {name: entry for name, entry in found.items() if entry.whole.is_meta}
    origins = trace_origins(
        ((name, entry, recipe_of(entry.whole)) for name, entry in deferred.items()),
        {name: entry.origin for name, entry in deferred.items()},
    )
    for name, entry in found.items():
        entry.origin, entry.root = origins.get(name), weakref.ref(root)


def was_renumbered(root: nn.Module) -> bool:
    return bool(renumbered((name, entry.origin) for name, entry in _entries_in(root).items()))


def _entries_in(root: nn.Module) -> dict[str, Entry]:
    return {
        prefix + name: entry
        for module, prefix, _ in places(root)
        for name, tensor, _ in slots(module)
        if tensor.is_meta or ledger_of(module)
        if (entry := open_ledger(module).hold(name, tensor))
    }


def sharded_tensors() -> Iterator[tuple[torch.Tensor, Entry]]:
    """Link every deferred DTensor. A block sees tensors, and cannot tell which module has one."""
    with _ledgers_lock:
        ledgers = list(_ledgers)
    for ledger in ledgers:
        module = ledger.module()
        for name, tensor, _ in slots(module, loose=False) if module is not None else ():
            if internals.is_dtensor(tensor) and (entry := ledger.hold(name, tensor)):
                yield tensor, entry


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
