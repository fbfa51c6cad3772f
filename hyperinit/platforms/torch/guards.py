"""How deferred tensors behave outside a block, where PyTorch is not patched.

A tensor's version tells of most writes. It misses those through ``.data``, and the initialisers
that skip meta tensors. So until it is filled, a deferred tensor belongs to a subclass of its own
class that notices these, guards its views too, and keeps the recipe through a cast.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from hyperinit.platforms.torch import hyper_parallel, internals, records, storages
from hyperinit.platforms.torch.calls import swapped, tensors_in
from hyperinit.platforms.torch.initializers import INIT, WHOLE
from hyperinit.platforms.torch.innermost import is_recording
from hyperinit.platforms.torch.storage_guards import guard_storage
from hyperinit.plugins import RecipeError, cast
from hyperinit.recording.replay import fix_draws

_CASTS = ("bfloat16", "double", "float", "half", "to", "type")
_GIVEN_TO_DCP = (
    "was given to torch.distributed.checkpoint.load while it was deferred, which fills a copy and "
    "leaves the model empty. Use hyperinit.load(model, checkpoint) instead."
)

# Those that were made for deferred parameters. The fill checks whether they have made state.
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def guard(tensor: Tensor, *, stray: bool = False) -> Tensor:
    """Guard a meta tensor. A ``stray`` one belongs to no layer, and so is never filled."""
    if not tensor.is_meta:
        return tensor
    plain = internals.plain_class(tensor)
    if internals.is_hyper_dtensor(tensor):
        tensor.__class__ = hyper_parallel.guarded_class(plain)
    elif internals.may_be_subclassed(plain):
        tensor.__class__ = _guarded_class(plain, _Stray if stray else _Guard)
    return tensor


@contextmanager
def _unguarded(tensor: Tensor) -> Iterator[None]:
    guarded, tensor.__class__ = type(tensor), internals.plain_class(tensor)
    try:
        yield
    finally:
        tensor.__class__ = guarded


def fix_for_accelerate(tensor: Tensor) -> None:
    """accelerate's own block leaves random buffers real, and its dispatch counts on that."""
    storage = storages.storage_of(tensor)
    if storage is None or storage.recipe is None or storage.parameter or storage.kept:
        return
    if internals.caller("dispatch_model", "accelerate", depth=64):
        fix_draws(storage.recipe, storages.take_seed)
        storages.make_real(storage, tensor)


def _guard_an_alias(tensor: Tensor) -> Tensor:
    """A write through it would reach a deferred tensor."""
    is_alias = internals.is_view(tensor) or storages.storage_of(tensor)
    return guard(tensor) if is_alias and not isinstance(tensor, _Guard) else tensor


def _refuse_real(operands: Iterable[Tensor]) -> None:
    """Some operators take a meta tensor beside a real one, and return garbage."""
    if any(each.ndim and not each.is_meta for each in operands):
        raise RecipeError(
            "This tensor was deferred in a block, and no layer holds it, so materialize does not "
            "fill it. Make it a buffer of a layer, or make it outside the block."
        )


def _plain(tensor: Tensor) -> Any:
    guarded: Any = tensor
    return super(_Guard, guarded)


class _Guard:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with internals.without_subclass_functions():
            if any(issubclass(kind, _Stray) for kind in types) and not is_recording():
                _refuse_real(tensors_in([*args, *kwargs.values()]))
            if all(kind is Tensor or issubclass(kind, _Guard) for kind in types):
                result = func(*args, **kwargs)
                if args:
                    guard_storage(result, args[0])
                return result if is_recording() else swapped(result, _guard_an_alias)
        with ExitStack() as stack:  # Another subclass must see the call as if we were not there.
            for tensor in tensors_in([*args, *kwargs.values()]):
                stack.enter_context(_unguarded(tensor))
            return func(*args, **kwargs)

    @property
    def data(self: Any) -> Any:
        # Unlike `data`, a detached tensor shares the version.
        return _plain(self).data if is_recording() else guard(_plain(self).detach())

    @data.setter
    def data(self: Any, value: Any) -> None:
        with hyper_parallel.keeping_the_whole(self, value):
            if not is_recording() and isinstance(value, Tensor):
                _hand_over(self, value)
            with _unguarded(self):
                self.data = value

    @property
    def is_meta(self: Any) -> Any:
        asker = sys._getframe(1)
        if asker.f_globals is INIT and asker.f_code.co_name in WHOLE and not is_recording():
            torch.autograd.graph.increment_version(self)  # The initialiser will do nothing.
        return Tensor.is_meta.__get__(self)

    @property
    def is_leaf(self: Any) -> Any:
        if frame := internals.caller("add_param_group", "torch.optim"):
            optimizers.add(frame.f_locals["self"])
        return _plain(self).is_leaf

    @property
    def device(self: Any) -> Any:
        plain = _plain(self)
        if internals.caller(internals.DCP_ALLOCATORS, "torch.distributed.checkpoint"):
            whole = records.whole_of(self)
            records.spoil(self if whole is None else whole, _GIVEN_TO_DCP)
        elif internals.caller("set_module_tensor_to_device", "accelerate"):
            fix_for_accelerate(self)
        return plain.device

    def detach(self: Any) -> Any:
        alias = _plain(self).detach()
        if frame := internals.caller("__new__", "torch.nn.parameter"):
            # It wants our very class back, and then takes the result for the parameter.
            alias.__class__ = type(self)
            if not internals.is_dtensor(self):
                vars(alias)[internals.MEANT_CLASS] = frame.f_locals["cls"]
            return alias
        return alias if is_recording() else guard(alias)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with _unguarded(self):
            return copy.deepcopy(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with _unguarded(self):
            return self.__reduce_ex__(protocol)

    def __repr__(self: Any) -> str:
        with _unguarded(self):
            return repr(self)


def _hand_over(tensor: Tensor, data: Tensor) -> None:
    """Before ``tensor.data = data``: its record moves to the new storage."""
    if internals.is_dtensor(tensor):
        if not isinstance(data, _Guard):  # It is no cast of a deferred tensor.
            torch.autograd.graph.increment_version(tensor)
        return
    old, new = storages.storage_of(tensor), storages.storage_of(data)
    if old and new and old is not new:
        records.notice_missed_writes(tensor)
        records.notice_missed_writes(data)
        new.parameter |= old.parameter
        new.records += (weakref.ref(each) for each in old.live_records() if each.whole is tensor)


def _casting(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(_plain(self), name)(*args, **kwargs)
        if result is self or is_recording() or not isinstance(result, Tensor):
            return result
        if result.is_meta and storages.has_storage(result) and not storages.storage_of(result):
            records.give(result, cast(records.recipe_of(self), result.dtype)).version = 0
        return guard(result)

    return method


for _name in _CASTS:
    setattr(_Guard, _name, _casting(_name))


class _Stray(_Guard):
    """Of a tensor that belongs to no layer."""

    __slots__ = ()


@functools.cache
def _guarded_class(plain: type, mixin: type) -> type:
    class LikePlain(type(plain)):  # type: ignore[misc]
        """For code that compares a tensor's class with others, or makes another of it."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is plain

        def __hash__(cls) -> int:
            return hash(plain)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs)

    namespace = {"__slots__": (), "__module__": plain.__module__, internals.PLAIN_CLASS: plain}
    guarded: type = LikePlain(plain.__name__, (mixin, plain), namespace)
    return guarded
