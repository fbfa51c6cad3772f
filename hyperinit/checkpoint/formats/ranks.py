"""What checkpoints with a file for each rank have in common: numbered files, and replicas."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence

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
            f"{name_of(lost)} is missing from {folder}. Copy or download it."
        )
    if len(ranks) != count:
        raise CheckpointError(
            f"{folder} should hold {count} shards, but their numbers are {sorted(ranks)}. "
            "Remove those that are repeated, or left from another save."
        )


def has_merged_weights(names: Iterable[str]) -> bool:
    """Whether a folder also holds weights in one piece. Those are then its checkpoint."""
    return any(name.endswith((".safetensors", ".index.json", "model.bin")) for name in names)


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
        comparable = len(places) == 1 and first.record.covers_only_its_bytes
        if comparable and (fills_record or first.record.crc == second.record.crc):
            return first.record.crc == second.record.crc
    return _sample(first) == _sample(second)


def is_constant(recipe: Recipe) -> bool:
    """Whether a sample has one value throughout. Such slices are equal without being copies."""
    sample = b"" if unreadable_in(recipe) else _sample(recipe)
    return sample[recipe.dtype.itemsize :] == sample[: -recipe.dtype.itemsize]


def _sample(recipe: Recipe) -> bytes:
    size = math.prod(recipe.shape)
    ends = [(0, min(size, _SAMPLE)), (max(size - _SAMPLE, _SAMPLE), size)]
    parts = (box for a, b in ends if a < b for box in boxes.of_run(recipe.shape, a, b))
    return b"".join(recipe.compute(Context(), box).tobytes() for box in parts)
