"""Keeps a module's recipes through what happens after its block: casts, copies and sharding.

A storage's cell holds the recipe, but all three make new storages. So each module that was built
in a block carries a ledger until it is filled. The ledger sits in the place of the method that
converts the module's tensors, which lets it see casts and ``to_empty``.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from hyperinit.core.strided import Geometry
from hyperinit.platforms.torch import allocated, cells, internals
from hyperinit.platforms.torch.arrays import META
from hyperinit.platforms.torch.cells import Cell
from hyperinit.platforms.torch.modules import slots
from hyperinit.plugins import Origin, Recipe, RecipeError, Unknown, cast

NO_RECIPE = (
    "has no recipe: it was built on PyTorch's own meta device, or replaced after its block. Build "
    "it inside hyperinit.init_empty_weights(), or load it from a checkpoint."
)
_WRITTEN_OUTSIDE = (
    "was written outside a block, where that cannot be recorded. Make the write inside "
    "`with hyperinit.init_empty_weights():`, or after materialize."
)
_WRITTEN_LOCALLY = (
    "was written through its local shard, which depends on the layout. Write to the DTensor "
    "itself, or after materialize."
)
_WHOLE = "_hyperinit_whole"

_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
_ledgers_lock = threading.Lock()


class Session:
    """Stands for one recording, also after it has ended."""

    open = True


class MoveError(RecipeError, NotImplementedError):
    """PyTorch raises the latter for this mistake."""


@dataclass
class Entry:
    """What one of a module's names held when we last looked."""

    whole: torch.Tensor  # the plain meta tensor, which is kept when an engine replaces it
    version: int
    origin: Origin | None = None
    sharded_version: int = 0
    memory: tuple[torch.UntypedStorage, Geometry] | None = None  # once filled: where it had been


class Ledger:
    def __init__(self, module: nn.Module, session: Session | None) -> None:
        self.module = weakref.ref(module)
        self.session = session
        self.entries: dict[str, Entry] = {}
        with _ledgers_lock:
            _ledgers.add(self)

    @property
    def recording(self) -> bool:
        return self.session is not None and self.session.open

    def note(self, name: str, tensor: torch.Tensor) -> None:
        """Take the tensor as it is now for what the name holds."""
        entry = self.entries.get(name)
        if entry and entry.whole is tensor:
            entry.version = internals.version_of(tensor)
        elif entry and internals.is_dtensor(tensor):
            entry.version = internals.version_of(entry.whole)
            entry.sharded_version = internals.version_of(tensor)
        elif tensor.is_meta and cells.has_storage(tensor):
            origin = entry.origin if entry else None
            self.entries[name] = Entry(tensor, internals.version_of(tensor), origin)

    def recipe(self, name: str, tensor: torch.Tensor) -> Recipe:
        """The recipe of the meta tensor that a name holds."""
        entry = self.entries.get(name)
        sharded = internals.is_dtensor(tensor)
        if entry is None or not (sharded or tensor is entry.whole):
            return recipe_of(tensor)
        if not self.recording and (
            internals.version_of(entry.whole) > entry.version
            or (sharded and internals.version_of(tensor) > entry.sharded_version)
        ):
            return Unknown(tensor.shape, tensor.dtype, _WRITTEN_OUTSIDE)
        return cast(recipe_of(entry.whole), tensor.dtype) if sharded else recipe_of(tensor)

    def update(self) -> None:
        """Catch up with the module. A write that we missed takes the place of the recipe."""
        if (module := self.module()) is None:
            return
        for name, tensor, _ in slots(module):
            if not tensor.is_meta:
                continue
            recipe, entry = self.recipe(name, tensor), self.entries.get(name)
            if entry and isinstance(recipe, Unknown) and recipe.reason is _WRITTEN_OUTSIDE:
                _spoil(entry.whole, _WRITTEN_OUTSIDE)
            self.note(name, tensor)
            if entry and internals.is_dtensor(tensor):
                setattr(internals.local_tensor(tensor).untyped_storage(), _WHOLE, entry.whole)

    def __call__(self, convert: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """Convert the module's tensors as its class does, and carry the recipes over."""
        if (module := self.module()) is None:
            raise RecipeError("A deferred module was copied shallowly. Use copy.deepcopy.")
        original = functools.partial(getattr(type(module), internals.CONVERTER), module, convert)
        with internals.unrecorded():
            self.update()
            before = {name: tensor for name, tensor, kind in slots(module) if kind != "attribute"}
            recipes = {name: recipe_of(t) for name, t in before.items() if cells.cell_of(t)}
        if internals.is_recording() and not any(map(internals.is_dtensor, before.values())):
            return original(*args, **kwargs)
        with internals.without_dispatch_modes():
            allocates = _allocates(convert, module, any(t.is_meta for t in before.values()))
            result = original(*args, **kwargs)
        with internals.unrecorded():
            for name, tensor, kind in slots(module):
                if allocates and kind != "attribute":
                    allocated.mark(tensor)
                elif tensor.is_meta and name in recipes and cells.cell_of(tensor) is None:
                    _give(tensor, cast(recipes[name], tensor.dtype))
                self.note(name, tensor)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Ledger:
        module = self.module()
        twin = Ledger(memo.get(id(module), module), self.session)
        with internals.unrecorded():
            self.update()
        for name, entry in self.entries.items():
            if not (entry.whole.is_meta and entry.whole.is_leaf):
                continue
            whole = copy.deepcopy(entry.whole, memo)
            with internals.unrecorded():
                if cells.cell_of(whole) is None:
                    _give(whole, recipe_of(entry.whole))
                twin.entries[name] = replace(
                    entry, whole=whole, version=internals.version_of(whole)
                )
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Recipes do not pickle: an unpickled model is an ordinary one on the meta device."""
        module = self.module()
        return functools.partial, (getattr(type(module), internals.CONVERTER), module)


def ledger_of(module: nn.Module) -> Ledger | None:
    found = vars(module).get(internals.CONVERTER)
    return found if isinstance(found, Ledger) else None


def open_ledger(module: nn.Module, session: Session) -> Ledger:
    ledger = ledger_of(module)
    if ledger is None or ledger.module() is not module:
        ledger = vars(module)[internals.CONVERTER] = Ledger(module, session)
    elif not ledger.recording:
        ledger.update()
        ledger.session = session
    return ledger


def close_ledger(module: nn.Module) -> Ledger:
    ledger: Ledger = vars(module).pop(internals.CONVERTER)
    return ledger


def reopen_all(session: Session) -> list[Ledger]:
    """A block sees tensors, not their modules, so it has to reopen every model's ledgers."""
    with _ledgers_lock:
        ledgers = [each for each in _ledgers if each.session is session or not each.recording]
    for ledger in ledgers:
        ledger.update()
        ledger.session = session
    return ledgers


def recipe_of(tensor: torch.Tensor) -> Recipe:
    cell = cells.cell_of(tensor)
    if cell is None or cell.recipe is None:
        return Unknown(tensor.shape, tensor.dtype, NO_RECIPE)
    return cells.read(tensor, cell)


def whole_of(local: torch.Tensor) -> torch.Tensor | None:
    return getattr(local.untyped_storage(), _WHOLE, None)


def note_local_write(tensor: torch.Tensor) -> None:
    if (whole := whole_of(tensor)) is not None:
        _spoil(whole, _WRITTEN_LOCALLY)


def _give(tensor: torch.Tensor, recipe: Recipe) -> None:
    cells.start(tensor, Cell(recipe, parameter=isinstance(tensor, nn.Parameter), kept=True))


def _spoil(tensor: torch.Tensor, reason: str) -> None:
    if cell := cells.cell_of(tensor):
        cells.write(tensor, cell, Unknown(tensor.shape, tensor.dtype, reason))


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
