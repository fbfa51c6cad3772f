"""Lets a model library's own loader work in a block, whenever the library is imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from hyperinit.plugins import Blocks
from hyperinit.plugins.late_imports import after_import
from hyperinit.plugins.registry import registry


@contextmanager
def _patches() -> Iterator[None]:
    with ExitStack() as stack:

        def install(patches: Callable[[], AbstractContextManager[object]]) -> None:
            stack.enter_context(patches())

        for known in registry().libraries.values():
            module, patches = known.registration.module, known.registration._patches
            if patches:
                stack.enter_context(after_import(module, partial(install, patches)))
        yield


_BLOCKS: Blocks[None] = Blocks(_patches)


def library_patches() -> AbstractContextManager[None]:
    """For the time of a meta block."""
    return _BLOCKS.enter(None)
