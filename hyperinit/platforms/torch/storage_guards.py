"""Writes to a deferred storage outside a block, which change no tensor's version."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from hyperinit.platforms.torch import internals, records, storages
from hyperinit.platforms.torch.innermost import is_recording


def guard_storage(result: Any, tensor: torch.Tensor) -> None:
    """Guard what a method of the tensor has returned, if that is its storage."""
    if not (torch.is_storage(result) and tensor.is_meta):
        return
    memory = tensor.untyped_storage()
    memory.__class__ = _GuardedStorage
    if result is not memory:  # A typed storage writes through a new tensor.
        write = getattr(result, internals.TYPED_WRITER)
        setattr(result, internals.TYPED_WRITER, functools.partial(_write, memory, write))


def _write(memory: Any, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_recording():
        storages.forget(memory, records.WRITTEN_OUTSIDE)
    return write(*args, **kwargs)


class _GuardedStorage(torch.UntypedStorage):
    __slots__ = ()

    def __setitem__(self, *args: Any, **kwargs: Any) -> Any:
        return _write(self, super().__setitem__, *args, **kwargs)

    def copy_(self, *args: Any, **kwargs: Any) -> Any:
        return _write(self, super().copy_, *args, **kwargs)

    def fill_(self, *args: Any, **kwargs: Any) -> Any:
        return _write(self, super().fill_, *args, **kwargs)
