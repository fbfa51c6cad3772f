"""Chooses the backend for a model, a tensor or a block."""

from __future__ import annotations

import os
from collections.abc import Iterator

from hyperinit.core.devices import is_among, neutral_device
from hyperinit.core.errors import BackendError, UsageError, UsageTypeError, warn
from hyperinit.plugins.registry import KnownBackend, registry


def named(name: object) -> KnownBackend:
    known = registry()
    if isinstance(name, str) and name in known.backends:
        return known.backends[name]
    if isinstance(name, str) and name in known.failures:
        raise BackendError(f"The backend {name!r} cannot be used. {known.failures[name]}")
    raise UsageError(f"Unknown backend {name!r}. The choices are {list(known.backends)}.")


def find_owner(thing: object) -> KnownBackend | None:
    """The backend of a model, tensor or device. Of two, the one with the nearer base class."""
    bases = type(thing).__mro__
    usable = [known for known, error in _imported() if error is None]
    claims = [
        (bases.index(kind) if kind in bases else len(bases), known)
        for known in usable
        for kind in known.adapter().types
        if isinstance(thing, kind)
    ]
    if claims:
        return min(claims, key=lambda claim: claim[0])[1]
    return next((known for known in usable if known.adapter().owns(thing)), None)


def owner_of(thing: object, what: str) -> KnownBackend:
    owner = find_owner(thing)
    if owner is None:
        raise UsageTypeError(
            f"Expected a {what} of one of {list(registry().backends)}, not "
            f"{type(thing).__qualname__}.{''.join(f' {e}' for _, e in _imported() if e)}"
        )
    return owner


def for_block(device: object, backend: str | None) -> tuple[list[KnownBackend], str]:
    """The backends that a block applies to, and the name of its device."""
    name, owner = _device_name(device)
    if backend is not None:
        chosen = [named(backend)]
    elif owner:
        chosen = [owner]
    elif asked := os.environ.get("HYPERINIT_BACKEND"):
        chosen = [named(asked)]
    else:
        chosen = _already_imported() or _only_installed()
    name = _numbered(name, chosen)
    return (chosen if name == "meta" else _having(name, chosen)), name


def is_implicit(device: object, backend: str | None) -> bool:
    """Whether a block applies to whichever frameworks happen to be imported."""
    return isinstance(device, str) and backend is None and not os.environ.get("HYPERINIT_BACKEND")


def not_imported() -> list[KnownBackend]:
    return [known for known in registry().backends.values() if not known.imported]


def real_device(device: object, known: KnownBackend) -> str | None:
    """The name of the device that a backend is asked to fill tensors on."""
    if device is None:
        return None
    name = _numbered(_device_name(device)[0], [known])
    _having(name, [known])
    return name


def _device_name(device: object) -> tuple[str, KnownBackend | None]:
    if isinstance(device, str):
        return neutral_device(device), None
    if type(device) is int:
        return str(device), None
    owner = owner_of(device, "device name, or a device")
    return neutral_device(owner.adapter().device_name(device)), owner


def _numbered(device: str, chosen: list[KnownBackend]) -> str:
    """A bare number means that one of the machine's accelerators, whichever kind they are."""
    if not device.isdigit():
        return device
    present = (neutral_device(each) for known in chosen for each in known.adapter().devices())
    kind = next((each.partition(":")[0] for each in present if each != "cpu"), "gpu")
    return f"{kind}:{device}"


def _having(device: str, chosen: list[KnownBackend]) -> list[KnownBackend]:
    present = {known: list(known.adapter().devices()) for known in chosen}
    if having := [known for known in chosen if is_among(device, present[known])]:
        return having
    devices = "; ".join(f"{known.name} has {', '.join(present[known])}" for known in chosen)
    raise UsageError(f"There is no real device {device!r} here: {devices}.")


def _imported() -> Iterator[tuple[KnownBackend, BackendError | None]]:
    for known in registry().backends.values():
        if known.imported:
            try:
                known.adapter()
            except BackendError as error:
                yield known, error
            else:
                yield known, None


def _already_imported() -> list[KnownBackend]:
    imported = dict(_imported())
    usable = [known for known, error in imported.items() if error is None]
    for error in filter(None, imported.values()):
        if not usable:
            raise error
        warn(f"{error} Its models are built as usual.")
    return usable


def _only_installed() -> list[KnownBackend]:
    backends = registry().backends
    installed = [known for known in backends.values() if known.installed]
    if not installed:
        raise BackendError(f"No framework is installed. hyperinit works with {list(backends)}.")
    if len(installed) > 1:
        raise BackendError(
            f"No framework is imported yet, and {[known.name for known in installed]} are "
            "installed. Import one first, pass backend=, or set HYPERINIT_BACKEND."
        )
    return installed
