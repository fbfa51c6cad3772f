"""The blocks in which models are built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hyperinit.plugins import choice


@contextmanager
def init_on_device(
    device: object, include_buffers: bool | None = False, *, backend: str | None = None
) -> Iterator[None]:
    """Put the parameters of models that this thread builds on ``device``. Also a decorator.

    On ``"meta"`` they get no storage, and each remembers how it would have been filled.

    Args:
        device: ``"meta"``, ``"cpu"``, an accelerator in any framework's spelling, or a
            framework's device object.
        include_buffers: Treat buffers like parameters.
        backend: The framework. The default is the owner of a device object, then
            ``HYPERINIT_BACKEND``, then all that are imported, then the only one installed.
    """
    chosen, name = choice.for_block(device, backend)
    with ExitStack() as stack:
        for known in chosen:
            stack.enter_context(known.adapter().init_on_device(name, bool(include_buffers)))
        yield


@contextmanager
def init_empty_weights(
    include_buffers: bool | None = False, *, backend: str | None = None
) -> Iterator[None]:
    """Build models with no weight memory: ``init_on_device("meta", ...)``. Also a decorator."""
    with init_on_device("meta", include_buffers, backend=backend):
        yield
