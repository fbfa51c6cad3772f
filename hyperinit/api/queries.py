"""Questions about tensors and backends."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np

from hyperinit.core.errors import BackendError
from hyperinit.core.filling.targets import recall_layout
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.plugins import choice
from hyperinit.plugins.registry import KnownBackend, registry


def spec_of(tensor: object) -> TensorSpec:
    """The global shape, dtype and layout of any backend's tensor, distributed or not."""
    if isinstance(tensor, np.ndarray):
        return TensorSpec(tensor.shape, tensor.dtype)
    backend = choice.owner_of(tensor, "tensor").adapter()
    planned = recall_layout(backend, tensor)
    return planned[0] if planned else backend.spec_of(tensor)


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend is ``usable``, its framework's ``version``, or else the ``reason``."""

    name: str
    usable: bool
    version: str | None = None
    reason: str | None = None


def backends() -> list[BackendStatus]:
    """Every known backend and broken plugin. This imports the frameworks that are installed."""
    known = registry()
    # In the order of their names, which puts MindSpore before Paddle, as it must be imported.
    statuses = [status_of(known.backends[name]) for name in sorted(known.backends)]
    return statuses + [BackendStatus(n, False, reason=why) for n, why in known.failures.items()]


def status_of(known: KnownBackend) -> BackendStatus:
    try:
        known.adapter()
    except BackendError as error:
        return BackendStatus(known.name, False, reason=str(error))
    modules = [sys.modules.get(name) for name in known.registration.modules]
    version = getattr(modules[0], "__version__", None) if modules else None
    return BackendStatus(known.name, True, None if version is None else str(version))
