"""Notices memory that ``to_empty`` allocated and nothing wrote.

Writes through ``.data`` leave no trace in a tensor's version, so its first bytes are marked too.
"""

from __future__ import annotations

import torch

from hyperinit.platforms.torch import cells, internals
from hyperinit.platforms.torch.arrays import CPU

NEVER_WRITTEN = (
    "was allocated by to_empty and never written, so it holds garbage. Leave to_empty out: "
    "materialize and load allocate by themselves."
)
_MARK = b"\xa5\xff\xad\xff\xb7\xff\xf1\xff" * 2  # NaN in most floating-point types
_VERSION = "_hyperinit_version"


def mark(tensor: torch.Tensor) -> None:
    local = internals.local_tensor(tensor)
    if cells.has_storage(local):
        head = _head(local)
        head.copy_(torch.tensor(list(_MARK[: len(head)]), dtype=torch.uint8, device=CPU))
        setattr(local.untyped_storage(), _VERSION, internals.version_of(tensor))


def is_untouched(tensor: torch.Tensor) -> bool:
    local = internals.local_tensor(tensor)
    if local.is_meta or not cells.has_storage(local) or not local.numel():
        return False
    if getattr(local.untyped_storage(), _VERSION, None) != internals.version_of(tensor):
        return False
    return _MARK.startswith(bytes(_head(local).tolist()))


def _head(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return flat[: len(_MARK)]
