"""What PyTorch's ``HuggingFaceStorageWriter`` saves on each rank, before it is consolidated."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.safetensors import corners_in, read_with_metadata
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import unreadable_in
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, sizes
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

# Ranks count from 1, and each deals its parts out to some of a numbered set of files.
_NAME = re.compile(
    r"shard-(?P<rank>\d{5})-model-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors"
)
_BEFORE_CONSOLIDATION = "sharded"


class SafetensorsRanks(CheckpointFormat):
    """No file gives a tensor's whole shape, so that is as far as its parts reach."""

    name = "safetensors-ranks"

    def recognizes(self, path: CheckpointPath) -> bool:
        return bool(_files_at(path)[1])

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        folder, files = _files_at(path)
        if len({file["count"] for file in files}) > 1:
            raise CheckpointError(
                f"{folder} holds the files of several saves: {listing(f[0] for f in files)}. Keep "
                "those of one."
            )
        chunks: dict[str, dict[re.Match[str], tuple[Shape, Recipe]]] = defaultdict(dict)
        for file in files:
            tensors, metadata = read_with_metadata(folder / file[0])
            corners = corners_in(folder / file[0], metadata)
            for name, tensor in tensors.items():
                if name not in corners or len(corners[name]) != len(tensor.shape):
                    raise damaged(folder / file[0], f"it does not say where {name[:200]!r} starts")
                chunks[name][file] = corners[name], recipe_of(tensor)
        return {
            name: StoredTensor(_joined(folder, name, found, files), "torch")
            for name, found in chunks.items()
        }


def _files_at(path: CheckpointPath) -> tuple[CheckpointPath, list[re.Match[str]]]:
    """One rank's file stands for all: by itself, the first would pass for a smaller model."""
    names = path.names()
    if _NAME.fullmatch(path.name) and path.is_file():
        path, names = path.parent, sorted({path.name, *path.parent.names()})
    elif _BEFORE_CONSOLIDATION in names and not any(".safetensors" in name for name in names):
        path = path / _BEFORE_CONSOLIDATION
        names = path.names()
    return path, [match for name in names if (match := _NAME.fullmatch(name))]


def _joined(
    folder: CheckpointPath,
    name: str,
    found: Mapping[re.Match[str], tuple[Shape, Recipe]],
    files: Sequence[re.Match[str]],
) -> Recipe:
    first = next(iter(found.values()))[1]
    chunks = [(corner, part) for corner, part in found.values() if math.prod(part.shape)]
    if not chunks or unreadable_in(first):
        return first
    if {(len(part.shape), part.dtype) for _, part in chunks} != {(len(first.shape), first.dtype)}:
        raise damaged(folder, f"its ranks' files disagree about the type of {name!r}")
    ends = (map(sum, zip(corner, part.shape, strict=True)) for corner, part in chunks)
    shape = sizes(folder, [max(along) for along in zip(*ends, strict=True)])
    if sum(math.prod(part.shape) for _, part in chunks) < math.prod(shape):
        absent = _first_absent(next(iter(found)), files)
        raise CheckpointNotFoundError(
            f"{absent} is missing from {folder}: the other files do not hold "
            f"all of {name!r}. Copy or download it."
        )
    return assemble(folder, name, shape, first.dtype, chunks)


def _first_absent(holder: re.Match[str], files: Sequence[re.Match[str]]) -> str:
    """All parts of a tensor are in files of one number."""
    ranks = {int(file["rank"]) for file in files if file["number"] == holder["number"]}
    absent = min(set(range(1, len(ranks) + 2)) - ranks)
    return f"shard-{absent:05}{holder[0][holder.end('rank') :]}"
