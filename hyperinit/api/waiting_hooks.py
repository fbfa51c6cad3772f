"""The part of a load that waits on a layer until that is filled: hooks, and extra state."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol

from hyperinit.core.filling.backend import Backend

_WAITING = "_hyperinit_waiting"


class Waiting(Protocol):
    def finish(self, layer: Any) -> None: ...

    def run_post_hooks(self, layer: Any) -> None: ...


class _Queue(list[Waiting]):
    def __deepcopy__(self, memo: dict[int, Any]) -> _Queue:
        return _Queue(self)  # A copy of the layer is filled from the same files.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Queue, ()  # Recipes are not pickled either.


def wait(layer: Any, work: Waiting) -> None:
    vars(layer).setdefault(_WAITING, _Queue()).append(work)


def run_waiting(backend: Backend, model: object, deferred: Collection[str] = ()) -> None:
    """For the layers that hold none of the ``deferred`` names. Inner post-hooks run first."""
    due: list[tuple[int, Any, Waiting]] = []
    for prefix, layer in backend._layers(model):
        attributes = getattr(layer, "__dict__", {})
        if _WAITING in attributes and not any(name.startswith(prefix) for name in deferred):
            due += ((prefix.count("."), layer, work) for work in attributes.pop(_WAITING))
    for _, layer, work in due:
        work.finish(layer)
    for _, layer, work in sorted(due, key=lambda each: -each[0]):
        work.run_post_hooks(layer)
