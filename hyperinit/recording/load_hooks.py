"""Runs a layer's own code for loading, by the protocol of ``load_state_dict``.

PyTorch and MindSpore share it, down to the private names, which therefore stand here. One call of
theirs prepares a layer's state, copies it, and finishes. We fill in between, so it is made twice:
up to the copy when a load is planned, and with the copy made harmless once the layer is filled.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias

from hyperinit.core.recipes.base import Recipe
from hyperinit.recording.host import Host
from hyperinit.recording.members import Place, places

EXTRA_STATE = "_extra_state"

_LOADER = "_load_from_state_dict"
_PRE_HOOKS, _POST_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"

State: TypeAlias = MutableMapping[str, Any]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _ReachedCopy(BaseException):
    """It passes any ``except Exception`` of the layer's."""


class LoadHooks(ABC):
    """An adapter says which code is harmless, and how its tensors stand for recipes."""

    host: Host

    @abstractmethod
    def is_harmless(self, function: Any) -> bool:
        """Whether it is the framework's own, and does nothing that filling does not."""

    @abstractmethod
    def outside_blocks(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def tensor_of(self, recipe: Recipe, *, lazy: bool) -> Any:
        """A tensor with the recipe's values. A ``lazy`` one may wait with reading them."""

    def recipe_of(self, tensor: Any) -> Recipe | None:
        """Of a tensor that is lazy or deferred."""
        return None

    @abstractmethod
    def copy_of(self, tensor: Any) -> Any: ...

    def prepares(self, layer: Any) -> bool:
        """Whether the layer wants to see its state before it is copied."""
        return self.overrides(layer) or bool(self._hooks(layer, _PRE_HOOKS))

    def overrides(self, layer: Any) -> bool:
        return not self.is_harmless(getattr(layer, _LOADER))

    def takes_extra_state(self, layer: Any) -> bool:
        return not self.is_harmless(type(layer).set_extra_state)

    def has_any(self, layer: Any) -> bool:
        finishes = self.takes_extra_state(layer) or bool(self._hooks(layer, _POST_HOOKS))
        return finishes or self.prepares(layer)

    def _hooks(self, layer: Any, table: str) -> dict[Any, Any]:
        hooks = getattr(layer, table, {})
        return {key: hook for key, hook in hooks.items() if not self.is_harmless(hook)}

    def prepare(
        self, layer: Any, state: State, prefix: str, metadata: dict[str, Any], undo: ExitStack
    ) -> State | None:
        """The state as it would be copied. ``None`` if the layer's loader does all by itself.

        What is put on ``undo`` is run if the load is refused.
        """
        reached: list[State] = []

        def stop(*arguments: Any) -> None:
            reached.append(arguments[-7])
            raise _ReachedCopy

        try:
            self._call_loader(layer, state, prefix, metadata, self._hooks(layer, _PRE_HOOKS), stop)
        except _ReachedCopy:
            return reached[0]
        return None

    def finish(
        self, layer: Any, state: State, prefix: str, metadata: dict[str, Any], extra: State
    ) -> None:
        """Run what a filled layer's loader does after the copy. ``extra`` has any extra state."""
        own = {name: self.copy_of(tensor) for name, tensor, _ in self.host.registered(layer)}
        tables = [
            (table, dict(table))
            for place in places(self.host, Place(layer))
            for name in self.host.tables(place.layer)
            if (table := vars(place.layer).get(name)) is not None
        ]

        def keep_what_was_filled(*arguments: Any) -> None:
            # The part before the copy has just run again, and may have replaced tensors or layers.
            for table, before in tables:
                table.update(before)
            arguments[-7].update(
                {prefix + name: each for name, each in (own | dict(extra)).items()}
            )

        self._call_loader(layer, state, prefix, metadata, {}, keep_what_was_filled)

    def run_post_hooks(self, layer: Any, keys: IncompatibleKeys) -> None:
        with self.outside_blocks():
            for hook in self._hooks(layer, _POST_HOOKS).values():
                hook(layer, keys)

    def _call_loader(
        self,
        layer: Any,
        state: State,
        prefix: str,
        metadata: dict[str, Any],
        hooks: dict[Any, Any],
        last: Callable[..., None],
    ) -> None:
        errors: list[str] = []
        try:
            with (
                self.outside_blocks(),
                _holding(getattr(layer, _PRE_HOOKS), [*hooks.items(), (-1, last)]),
            ):
                getattr(layer, _LOADER)(state, prefix, metadata, True, [], [], errors)
        finally:
            if errors:
                raise ValueError(" ".join(errors))


@contextmanager
def _holding(table: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    before, items = dict(table), dict(items).items()
    table.clear()
    table.update(items)
    try:
        yield
    finally:
        removed = dict(items).keys() - table.keys()  # A hook may remove itself.
        table.clear()
        table.update({key: hook for key, hook in before.items() if key not in removed})
