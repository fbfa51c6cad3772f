"""Fills one real tensor from numbered shards."""

from __future__ import annotations

import threading
from typing import Any, Literal

import numpy as np

from hyperinit.checkpoint.loading.casting import refusal
from hyperinit.checkpoint.loading.combining import add
from hyperinit.checkpoint.loading.policies import one_of
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import Array, is_floating
from hyperinit.core.errors import UsageError, UsageTypeError
from hyperinit.core.layout.boxes import index_of
from hyperinit.core.layout.specs import Mesh, Replicate, Shard, TensorSpec, as_int, held_spans
from hyperinit.core.random import kernel
from hyperinit.plugins import choice


class ShardedTensorLoader:
    """Fills ``target`` in place from numbered shards, which may come in any order.

    Args:
        target: Any backend's real tensor, or a NumPy array.
        num_shards: How many there are. Uneven ones follow ``torch.chunk``.
        shard_dim: The dimension that was split. -1 means that each shard is a copy of the whole:
            all must arrive, and shard 0 is the one applied.
        mode: ``"set"``, or ``"add"`` to add the shards to what is there.
    """

    def __init__(
        self, target: Any, num_shards: int, shard_dim: int, mode: Literal["set", "add"] = "set"
    ) -> None:
        self._target = target
        self._count = as_int(num_shards, "num_shards")
        self._dim = as_int(shard_dim, "shard_dim")
        self._adds = one_of("mode", mode, ["set", "add"]) == "add"
        is_array = isinstance(target, np.ndarray)
        self._backend = None if is_array else choice.owner_of(target, "tensor").adapter()
        if is_array and not target.flags.writeable:
            raise UsageError("The target is a read-only array. Give a writable one.")
        values = self._read()
        if self._count < 1:
            raise UsageError(f"num_shards must be 1 or more, not {self._count}.")
        if not -1 <= self._dim < values.ndim:
            raise UsageError(
                f"shard_dim must be a dimension of the target's shape {values.shape}, or -1 for "
                f"copies, not {self._dim}."
            )
        placement = Replicate() if self._dim == -1 else Shard(self._dim)
        self._spec = TensorSpec(values.shape, values.dtype, Mesh(shards=self._count), placement)
        self._arrived: set[int] = set()
        self._lock = threading.Lock()

    def load_shard(self, shard_id: int, value: Any) -> None:
        """Apply one shard: an array, a stored tensor or a framework's. An error changes nothing."""
        shard_id = as_int(shard_id, "shard_id")
        if not 0 <= shard_id < self._count:
            raise UsageError(f"There is no shard {shard_id}: ids are 0 to {self._count - 1}.")
        shard = _as_array(value)
        if shard.shape != (expected := self._spec.local_shape(shard_id)):
            raise UsageError(
                f"Shard {shard_id} of {self._count} has shape {shard.shape}, but its part of "
                f"{self._spec.shape} has shape {expected}."
            )
        if why := refusal(shard.dtype, self._spec.dtype, is_weight=True, scale=None):
            raise UsageError(f"Shard {shard_id} {why}")
        with self._lock:
            if shard_id in self._arrived:
                raise UsageError(f"Shard {shard_id} was loaded already. Give each shard once.")
            if shard.size and (self._dim >= 0 or shard_id == 0):
                self._apply(shard_id, shard)
            self._arrived.add(shard_id)

    def is_complete(self) -> bool:
        """Whether every shard has arrived."""
        return len(self._arrived) == self._count

    def _read(self) -> Array:
        return self._backend.read(self._target) if self._backend else np.asarray(self._target)

    def _apply(self, shard_id: int, shard: Array) -> None:
        values = np.require(self._read(), requirements="W")
        region = values[index_of(tuple(runs[0] for runs in held_spans(self._spec, shard_id)))]
        if self._adds:
            add(region, shard, region)
        else:
            kernel.convert(shard, region)
        if self._backend:  # What it gave may have been a copy.
            self._backend.write(self._target, np.require(values, requirements="C"))


def _as_array(value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic | StoredTensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuc" and not is_floating(array.dtype):
            raise UsageTypeError(f"A shard holds numbers, not {array.dtype}.")
        return array
    return choice.owner_of(value, "NumPy array, or a tensor").adapter().read(value)
