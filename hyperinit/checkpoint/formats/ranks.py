"""What checkpoints with a file for each rank have in common: numbered files, and replicas."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from hyperinit.checkpoint.formats.checksums import InRecord
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import unreadable_in
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context, Recipe

_SAMPLE = 1024  # elements, from each end


def require_ranks(
    folder: CheckpointPath, ranks: Collection[int], count: int, name_of: Callable[[int], str]
) -> None:
    """Check that a folder has one file for each of ``count`` ranks, and no more."""
    present = set(ranks)
    if (lost := next((rank for rank in range(count) if rank not in present), None)) is not None:
        raise CheckpointNotFoundError(
            f"{name_of(lost)} is missing from {folder}, and it is one of {count} ranks' files. "
            "Copy or download it."
        )
    if len(ranks) != count:
        raise CheckpointError(
            f"{folder} should hold the files of {count} ranks, but has those of {sorted(ranks)}. "
            "Remove those that are repeated, or left from another save."
        )


def are_copies(recipes: Sequence[Recipe]) -> bool:
    """Whether the tensors are equal: by their checksums if those tell, and else by a sample."""
    return all(_is_copy(recipes[0], other) for other in recipes[1:])


def _is_copy(first: Recipe, second: Recipe) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    size = math.prod(first.shape)
    if not size or unreadable_in(first) or unreadable_in(second):
        return True
    if isinstance(first, InRecord) and isinstance(second, InRecord):
        places = {
            (t.offset - t.record.span.start, t.strides, len(t.record.span)) for t in (first, second)
        }
        fills_record = size * first.dtype.itemsize == len(first.record.span)
        if len(places) == 1 and (fills_record or first.record.crc == second.record.crc):
            return first.record.crc == second.record.crc
    ends = {(0, min(size, _SAMPLE)), (max(size - _SAMPLE, 0), size)}
    return all(
        first.compute(Context(), box).tobytes() == second.compute(Context(), box).tobytes()
        for start, stop in ends
        for box in boxes.of_run(first.shape, start, stop)
    )
