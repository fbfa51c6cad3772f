"""The blocks in which models are built."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack
from typing import Any, TypeVar

from hyperinit.core.errors import UsageTypeError, warn
from hyperinit.core.filling.garbage import rare_full_collections
from hyperinit.plugins import choice
from hyperinit.plugins.library_patches import library_patches
from hyperinit.plugins.registry import KnownBackend
from hyperinit.recording import nesting

_log = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])


class _Block(AbstractContextManager[None], ContextDecorator):
    def __init__(self, device: object, include_buffers: bool, backend: str | None) -> None:
        self._device, self._include_buffers, self._backend = device, include_buffers, backend

    def __enter__(self) -> None:
        chosen, name = choice.for_block(self._device, self._backend)
        adapters = [known.adapter() for known in chosen]

        def open_contexts(stack: ExitStack) -> None:
            stack.callback(_log_time, name, time.perf_counter())
            if name == "meta" and choice.is_implicit(self._device, self._backend):
                stack.callback(_warn_if_imported, choice.not_imported())
            if name == "meta":
                stack.enter_context(rare_full_collections())
                stack.enter_context(library_patches())
            for adapter in adapters:
                stack.enter_context(adapter.init_on_device(name, self._include_buffers))

        nesting.enter(self, open_contexts)

    def __exit__(self, *error: Any) -> None:
        nesting.leave(self, error)

    def __call__(self, function: Function) -> Function:
        tests = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        if any(test(function) for test in tests):
            raise UsageTypeError(
                f"{function!r} runs only after its call has returned, so a block around that call "
                "would defer nothing. Use `with` inside it, around the code that builds the model."
            )
        return super().__call__(function)


def _log_time(device: str, started: float) -> None:
    _log.debug("A block on %s took %.3f s.", device, time.perf_counter() - started)


def _warn_if_imported(backends: list[KnownBackend]) -> None:
    for known in backends:
        if known.imported:
            warn(
                f"{known.registration.modules[0]} was first imported inside the block, so its "
                "models were built in full. Import it before the block, or pass backend=."
            )


def init_on_device(
    device: object, include_buffers: bool | None = False, *, backend: str | None = None
) -> _Block:
    """Put the parameters of models that this thread builds on ``device``. Also a decorator.

    On ``"meta"`` they get no storage, and each remembers how it would have been filled.

    Args:
        device: ``"meta"``, ``"cpu"``, an accelerator in any framework's spelling, or a
            framework's device object.
        include_buffers: Treat buffers like parameters.
        backend: The framework. The default is the owner of a device object, then
            ``HYPERINIT_BACKEND``, then all that are imported, then the only one installed.
    """
    return _Block(device, bool(include_buffers), backend)


def init_empty_weights(
    include_buffers: bool | None = False, *, backend: str | None = None
) -> _Block:
    """Build models with no weight memory: ``init_on_device("meta", ...)``. Also a decorator."""
    return init_on_device("meta", include_buffers, backend=backend)
