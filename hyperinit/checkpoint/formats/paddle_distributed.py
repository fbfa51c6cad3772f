"""``paddle.distributed.save_state_dict``: pickled metadata, and each rank's ``paddle.save``."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.paddle_save import PaddleSave
from hyperinit.checkpoint.formats.pickles import PickleReader, starts_a_pickle
from hyperinit.checkpoint.formats.safetensors import Safetensors
from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.checkpoint.io.ranges import FileRange
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.checkpoint.stored.nesting import Keys, dotted, keys_of
from hyperinit.checkpoint.stored.tensors import StoredTensor, known_dtype, recipe_of, sizes
from hyperinit.core.errors import CheckpointError, warn
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe


class _Place(NamedTuple):
    """What tells one chunk of a tensor from another. ``run`` is a range of a flattened chunk."""

    corner: Shape
    run: Shape | None


class PaddleDistributed(CheckpointFormat):
    name = "paddle-distributed"

    def recognizes(self, path: CheckpointPath) -> bool:
        if path.is_folder():
            return bool(_saves_in(path))
        return starts_a_pickle(path.head) and b"paddle.distributed." in path.head[:64]

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        *older, file = _saves_in(path) or [path]
        if older:
            warn(
                f"{path} holds {len(older) + 1} saves. The last is read, as in Paddle: "
                f"{file.name}. To choose, give the path of one such file."
            )
        with parsing(file, "the metadata of a distributed Paddle checkpoint"):
            metadata = PickleReader(file, stream(file)).read().state
            chunks = _Chunks(file, metadata["storage_metadata"])
            nesting = metadata.get("flat_mapping") or {}
            return {
                keys_of(name, nesting.get(name)): StoredTensor(
                    chunks.joined(name, [each.state for each in listed.take()]), "paddle"
                )
                for name, listed in metadata["state_dict_metadata"].items()
            }


def _saves_in(folder: CheckpointPath) -> list[CheckpointPath]:
    """The metadata of each save into the folder, the last at the end."""
    names = [name for name in folder.names() if re.fullmatch(r"\d{1,18}\.metadata", name)]
    return [folder / name for name in sorted(names, key=lambda name: int(name.partition(".")[0]))]


class _Chunks:
    """Finds chunks in the ranks' files."""

    def __init__(self, metadata: CheckpointPath, storage: Mapping[Any, str]) -> None:
        self._metadata = metadata
        self._homes = {
            (index.state["tensor_key"], self._place(index.state)): name
            for index, name in storage.items()
        }
        self._held: dict[str, dict[str, StoredTensor]] = {}

    def joined(self, name: str, listed: Sequence[Mapping[str, Any]]) -> Recipe:
        file = self._metadata
        # Each rank lists its chunk, so replicas appear several times.
        described = {(self._place(each), sizes(file, each["local_shape"])): each for each in listed}
        if (shape := listed[0].get("global_shape")) is None:  # in early releases
            ends = (map(sum, zip(place.corner, local, strict=True)) for place, local in described)
            shape = [max(each) for each in zip(*ends, strict=True)]
        shape = sizes(file, shape)
        runs: dict[tuple[Shape, Shape], list[tuple[Shape, Recipe]]] = defaultdict(list)
        for (place, local), each in described.items():
            if math.prod(local) or not math.prod(shape):
                start = (0,) * len(local) if place.run is None else place.run[:1]
                recipe = self._recipe(name, place, local, str(each.get("dtype")))
                runs[place.corner, local].append((start, recipe))
        dtype, *others = {recipe.dtype for each in runs.values() for _, recipe in each}
        if others:
            raise damaged(file, f"the chunks of {name!r} differ in dtype")
        chunks = []
        for (corner, local), parts in runs.items():
            whole = local if parts[0][1].shape == local else (math.prod(local),)
            chunks.append((corner, assemble(file, name, whole, dtype, parts).reshape(local)))
        return assemble(file, name, shape, dtype, chunks)

    def _place(self, state: Mapping[str, Any]) -> _Place:
        run = state.get("flattened_range") if state.get("is_flattened") else None
        corner = sizes(self._metadata, state["global_offset"])
        return _Place(corner, None if run is None else sizes(self._metadata, run, bounded=False))

    def _recipe(self, name: str, place: _Place, local: Shape, kind: str) -> Recipe:
        if (name, place) not in self._homes:
            raise damaged(self._metadata, f"the chunk of {name!r} at {place.corner} has no file")
        file = self._metadata.parent / self._homes[name, place]
        if str(file) not in self._held:
            self._held[str(file)] = _read_rank(file)
        tensor = self._held[str(file)].get(name)
        expected = local if place.run is None else (place.run[1] - place.run[0],)
        if tensor is None or tensor.shape != expected:
            raise CheckpointError(
                f"{file} lacks the chunk of {name!r} that {self._metadata.name} lists. It is "
                "damaged, or from a later save: Paddle keeps the old metadata when it saves into "
                "the same folder. Copy it again, or save into an empty folder."
            )
        recipe = recipe_of(tensor)
        # NumPy has no float8, so Paddle pickles its bits as int8, and only the metadata tells.
        dtype = known_dtype(kind) if kind.startswith("float8") else None
        if dtype is not None and isinstance(recipe, FileRange) and recipe.dtype.itemsize == 1:
            return FileRange(recipe.file, recipe.offset, recipe.shape, dtype, recipe.strides)
        return recipe


def _read_rank(file: CheckpointPath) -> dict[str, StoredTensor]:
    with parsing(file, "one rank's tensors"):
        if Safetensors().recognizes(file):
            return Safetensors().read(file)
        return dotted(PaddleSave().read(file), file)
