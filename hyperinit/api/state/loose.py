"""Presents tensors that belong to no model, of any framework or NumPy's, as one model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.errors import HyperinitError, UsageError
from hyperinit.core.filling.backend import Backend, TensorInfo
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.plugins import choice
from hyperinit.plugins.hooks import BackendRegistration
from hyperinit.plugins.registry import KnownBackend


class _LooseTensors(Backend):
    """Its model is a mapping from names to real tensors, which it writes in place."""

    types = ()

    def describe(self, model: Mapping[str, Any]) -> Iterator[TensorInfo]:
        for name, tensor in model.items():
            if isinstance(tensor, np.ndarray):
                if not tensor.flags.writeable:
                    raise UsageError(f"{name!r} is a read-only array. Give a writable one.")
                spec, rank = TensorSpec(tensor.shape, tensor.dtype), None
            else:
                backend = _backend_of(tensor)
                _require_values(backend, name, tensor)
                spec, rank = backend.spec_of(tensor), backend.rank()
            if spec.mesh is None or (rank or 0) in spec.mesh.ranks:
                yield TensorInfo(name=name, tensor=tensor, spec=spec, kind="buffer", rank=rank)

    def read(self, tensor: Any) -> Array:
        return tensor if isinstance(tensor, np.ndarray) else _backend_of(tensor).read(tensor)

    def write(self, tensor: Any, values: Array) -> None:
        if isinstance(tensor, np.ndarray):
            tensor[...] = values
        else:
            _backend_of(tensor).write(tensor, values)

    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[object]:
        raise AssertionError("No block is opened for loose tensors.")

    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        raise AssertionError("Loose tensors are never deferred.")


def _require_values(backend: Backend, name: str, tensor: object) -> None:
    try:
        backend.read(tensor)
    except HyperinitError as error:
        raise UsageError(
            f"{name!r} cannot be written in place. If it is a model's, put the model itself into "
            f"the state, and not its state_dict(). {error}"
        ) from error


def _backend_of(tensor: object) -> Backend:
    return choice.owner_of(tensor, "NumPy array, or a tensor").adapter()


LOOSE = KnownBackend(BackendRegistration(name="state", modules=(), interface=1, load=_LooseTensors))
