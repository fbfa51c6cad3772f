"""Finds plugins through entry points. One that is broken is reported, and harms no other."""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Container, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from hyperinit.core.errors import BackendError
from hyperinit.core.filling.backend import Backend
from hyperinit.plugins import hooks
from hyperinit.plugins.hooks import INTERFACE_VERSION, BackendRegistration, LibraryRegistration

if TYPE_CHECKING:
    from hyperinit.checkpoint.formats.interface import CheckpointFormat
    from hyperinit.checkpoint.loading.library import Library

GROUP = "hyperinit"


class KnownBackend:
    """A registered backend, whose adapter is imported when first needed."""

    def __init__(self, registration: BackendRegistration) -> None:
        self.registration = registration
        self.name = registration.name
        self._adapter: Backend | None = None
        self._lock = threading.RLock()

    @property
    def imported(self) -> bool:
        return all(map(_is_imported, self.registration.modules))

    @property
    def installed(self) -> bool:
        return all(
            _is_imported(name) or (name not in sys.modules and importlib.util.find_spec(name))
            for name in self.registration.modules
        )

    def adapter(self) -> Backend:
        with self._lock:
            if self._adapter is None:
                self._adapter = self._load()
            return self._adapter

    def _load(self) -> Backend:
        cannot = f"The backend {self.name!r} cannot be used"
        if not self.installed:
            raise BackendError(
                f"{cannot}: {', '.join(self.registration.modules)} is not installed."
            )
        try:
            adapter = self.registration.load()
        except Exception as error:
            raise BackendError(f"{cannot}: {_in_words(error)}") from error
        if not isinstance(adapter, Backend) or not hasattr(adapter, "types"):
            raise BackendError(f"{cannot}: it gave {adapter!r} instead of a Backend with types.")
        return adapter


class KnownLibrary:
    """A registered model library, whose rules are imported when first needed."""

    def __init__(self, registration: LibraryRegistration) -> None:
        self.registration = registration
        self._rules: Library | None = None

    @property
    def imported(self) -> bool:
        return _is_imported(self.registration.module)

    def rules(self) -> Library:
        """Loading without the rules could give wrong weights, so a broken plugin is an error."""
        if self._rules is None:
            try:
                self._rules = self.registration.load()
            except Exception as error:
                raise BackendError(
                    f"The plugin for {self.registration.name} cannot be used: {_in_words(error)}"
                ) from error
        return self._rules


def _is_imported(name: str) -> bool:
    """Paddle can put a stand-in for torch into ``sys.modules``, so ask where the module is from."""
    module = sys.modules.get(name)
    if module is None:
        return False
    file = getattr(module, "__file__", None)
    if not isinstance(file, str):
        return getattr(module, "__name__", None) == name
    return name.rpartition(".")[2] in (Path(file).parent.name, Path(file).name.partition(".")[0])


def _in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"


class Registry:
    """The backends, formats and libraries of the installed plugins, and why the others failed."""

    def __init__(self) -> None:
        from importlib.metadata import entry_points

        self.backends: dict[str, KnownBackend] = {}
        self.libraries: dict[str, KnownLibrary] = {}
        self.failures: dict[str, str] = {}
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hooks)
        # Ours come first, so that a plugin cannot take over a built-in name.
        found = sorted(
            entry_points(group=GROUP), key=lambda e: (not e.value.startswith("hyperinit."), e.name)
        )
        if not found:
            raise BackendError(
                f"hyperinit is not installed for {sys.executable}, so none of its backends and "
                "formats is registered. Install it with that Python's own `-m pip`."
            )
        for entry in found:
            try:
                self._manager.register(entry.load(), entry.name)
            except (Exception, SystemExit) as error:
                self.failures[entry.name] = f"Its plugin failed to load: {_in_words(error)}"
        for plugin, registration in self._ask("hyperinit_backends", BackendRegistration):
            if self._accepts(plugin, registration, "backend", self.backends):
                self.backends[registration.name] = KnownBackend(registration)
        for plugin, registration in self._ask("hyperinit_libraries", LibraryRegistration):
            if self._accepts(plugin, registration, "library", self.libraries):
                self.libraries[registration.name] = KnownLibrary(registration)

    @functools.cached_property
    def formats(self) -> list[CheckpointFormat]:
        from hyperinit.checkpoint.formats.interface import CheckpointFormat

        return [each for _, each in self._ask("hyperinit_checkpoint_formats", CheckpointFormat)]

    def _ask(self, hook: str, kind: type) -> Iterator[tuple[str, Any]]:
        """Call each plugin on its own: pluggy's own call would stop at the first that raises."""
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            plugin = implementation.plugin_name
            try:
                answers = list(implementation.function() or ())
                if not all(isinstance(answer, kind) for answer in answers):
                    raise TypeError(f"expected a list of {kind.__name__}, got {answers!r}")
            except Exception as error:
                self.failures[plugin] = f"Its plugin failed in {hook}: {_in_words(error)}"
            else:
                yield from ((plugin, answer) for answer in answers)

    def _accepts(
        self,
        plugin: str,
        registration: BackendRegistration | LibraryRegistration,
        kind: str,
        taken: Container[str],
    ) -> bool:
        name = registration.name
        if name in taken:
            self.failures[plugin] = f"Its plugin registers the {kind} {name!r}, which is taken."
        elif registration.interface not in range(1, INTERFACE_VERSION + 1):
            self.failures[name] = (
                f"Its plugin needs interface {registration.interface!r}, and this hyperinit has "
                f"{INTERFACE_VERSION}. Upgrade hyperinit."
            )
        else:
            return True
        return False


@functools.cache
def registry() -> Registry:
    return Registry()
