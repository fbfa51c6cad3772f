"""The three hooks, and the registrations that plugins return from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from hyperinit.checkpoint.formats.interface import CheckpointFormat
    from hyperinit.checkpoint.loading.conventions import Convention
    from hyperinit.checkpoint.loading.library import Library
    from hyperinit.core.filling.backend import Backend

INTERFACE_VERSION = 1

hookspec = pluggy.HookspecMarker("hyperinit")
hookimpl = pluggy.HookimplMarker("hyperinit")


@dataclass(frozen=True, kw_only=True)
class BackendRegistration:
    """All that is known of a backend before its framework is imported.

    Attributes:
        name: What users pass as ``backend=``.
        modules: The framework's top-level modules.
        interface: The `INTERFACE_VERSION` that the plugin was written for, as a literal.
        load: Imports the adapter, and returns an instance of it.
        conventions: By role, how the framework names and stores a tensor where it is not as in
            PyTorch.
    """

    name: str
    modules: Sequence[str]
    interface: int
    load: Callable[[], Backend]
    conventions: Mapping[str, Convention] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LibraryRegistration:
    """All that is known of a model library before it is imported.

    Attributes:
        name: The library's, for messages.
        module: The one that defines its models. The plugin is not loaded until this is imported.
        interface: The `INTERFACE_VERSION` that the plugin was written for, as a literal.
        load: Imports the plugin's `Library`, and returns an instance of it.
    """

    name: str
    module: str
    interface: int
    load: Callable[[], Library]
    # Private: what is in force, for all threads, while any meta block is open.
    _patches: Callable[[], AbstractContextManager[object]] | None = field(default=None, repr=False)


@hookspec
def hyperinit_backends() -> Iterable[BackendRegistration] | None:
    """Return the plugin's backends. Do not import their frameworks here."""


@hookspec
def hyperinit_checkpoint_formats() -> Iterable[CheckpointFormat] | None:
    """Return the plugin's checkpoint formats."""


@hookspec
def hyperinit_libraries() -> Iterable[LibraryRegistration] | None:
    """Return the plugin's model libraries. Do not import them here."""
