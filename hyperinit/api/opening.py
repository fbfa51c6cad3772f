"""`open_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hyperinit.core.errors import BackendError, UsageTypeError
from hyperinit.plugins.registry import registry

if TYPE_CHECKING:
    from hyperinit.checkpoint.io.paths import CheckpointPath
    from hyperinit.checkpoint.stored.contents import Checkpoint, Contents


def open_checkpoint(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    split: Mapping[str, int | None] | None = None,
) -> Checkpoint:
    """Map each name in a checkpoint to a lazy `StoredTensor`. No code from it is run.

    Args:
        path: A file, a folder, ``hf://org/name`` or an fsspec URL.
        format: The only format to consider. By default it is told from the content.
        split: For tensor-parallel files with other names than Llama's: by glob pattern, the
            dimension along which a tensor was split, or ``None`` if every file holds it whole.
    """
    from hyperinit.checkpoint.stored.contents import Checkpoint

    if split is not None and not (
        isinstance(split, Mapping)
        and all(isinstance(k, str) and (v is None or type(v) is int) for k, v in split.items())
    ):
        raise UsageTypeError(f"split maps patterns to dimensions or None, unlike {split!r}.")
    return Checkpoint(open_contents(path, format), split or {})


def open_contents(
    path: str | os.PathLike[str] | CheckpointPath, format: str | None = None
) -> Contents:
    """Read a checkpoint's headers, and leave the parts of tensor-parallel files unjoined."""
    from hyperinit.checkpoint.finding.opening import read_contents
    from hyperinit.checkpoint.io.locating import locate

    known = registry()
    if not known.formats:
        cause = known.failures.get("formats", "Its entry point is missing.")
        raise BackendError(f"hyperinit's formats are not registered. {cause} Install it again.")
    return read_contents(locate(path), known.formats, format)
