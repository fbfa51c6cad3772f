"""Tells whether memory that ``to_empty`` allocated has been written since.

Writes through ``.data`` leave no trace in a tensor's version, so its first bytes are marked too.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from hyperinit.platforms.torch import internals, storages
from hyperinit.platforms.torch.arrays import CPU

_MARK = b"\xa5\xff\xad\xff\xb7\xff\xf1\xff" * 2  # NaN in most floating-point types


class Mark(NamedTuple):
    tensor: torch.Tensor | None = None  # None: it was seen to be written.
    version: int = -1

    @classmethod
    def put_on(cls, tensor: torch.Tensor) -> Mark:
        head = _head(tensor)
        head.copy_(torch.tensor(list(_MARK[: len(head)]), dtype=torch.uint8, device=CPU))
        return cls(tensor, internals.version_of(tensor))

    def is_intact(self, tensor: torch.Tensor) -> bool:
        unwritten = can_be_marked(tensor) and self.version == internals.version_of(tensor)
        return unwritten and _MARK.startswith(bytes(_head(tensor).tolist()))


def can_be_marked(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and storages.has_storage(internals.local_tensor(tensor))


def _head(tensor: torch.Tensor) -> torch.Tensor:
    local = internals.local_tensor(tensor)
    flat = torch.empty(0, dtype=torch.uint8, device=local.device).set_(local.untyped_storage())
    start = local.storage_offset() * local.element_size()
    return flat[start : start + min(len(_MARK), local.nbytes)]
