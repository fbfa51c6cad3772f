"""``paddle.distributed.save_state_dict``: pickled metadata, and each rank's ``paddle.save``."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from hyperinit.checkpoint.chunks import assemble
from hyperinit.checkpoint.damage import damaged, parsing, refuse_stand_in
from hyperinit.checkpoint.format import CheckpointFormat
from hyperinit.checkpoint.formats.paddle_save import PaddleSave
from hyperinit.checkpoint.formats.safetensors import Safetensors
from hyperinit.checkpoint.nesting import Keys, keys_of
from hyperinit.checkpoint.paths import CheckpointPath, stream
from hyperinit.checkpoint.pickles import PickleReader, starts_a_pickle
from hyperinit.checkpoint.ranges import Unreadable
from hyperinit.checkpoint.stored import StoredTensor, sizes, source_of
from hyperinit.core.boxes import Shape
from hyperinit.core.sources import Source


class _Place(NamedTuple):
    """What tells one chunk of a tensor from another. ``run`` is a range of a flattened chunk."""

    corner: Shape
    run: Shape | None


class PaddleDistributed(CheckpointFormat):
    name = "paddle-distributed"

    def recognizes(self, path: CheckpointPath) -> bool:
        if path.is_folder():
            return _newest_metadata(path) is not None
        return starts_a_pickle(path.head) and b"paddle.distributed." in path.head[:64]

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        file = _newest_metadata(path) or path
        refuse_stand_in(file)
        with parsing(file, "the metadata of a distributed Paddle checkpoint"):
            metadata = PickleReader(file, stream(file)).read().state
            homes = {
                (index.state["tensor_key"], _place(file, index.state)): name
                for index, name in metadata["storage_metadata"].items()
            }
            read_rank = cache(lambda name: _read_rank(file.parent / name))
            nesting = metadata.get("flat_mapping") or {}
            return {
                keys_of(name, nesting.get(name)): StoredTensor(
                    _source(file, name, chunks, homes, read_rank), "paddle"
                )
                for name, chunks in metadata["state_dict_metadata"].items()
            }


def _newest_metadata(folder: CheckpointPath) -> CheckpointPath | None:
    """Saves into one folder are numbered, and Paddle loads the last."""
    names = [name for name in folder.names() if re.fullmatch(r"\d{1,18}\.metadata", name)]
    return folder / max(names, key=lambda name: int(name.partition(".")[0])) if names else None


def _place(file: CheckpointPath, state: Mapping[str, Any]) -> _Place:
    run = state.get("flattened_range") if state.get("is_flattened") else None
    corner = sizes(file, state["global_offset"])
    return _Place(corner, None if run is None else sizes(file, run, bounded=False))


def _read_rank(file: CheckpointPath) -> tuple[CheckpointPath, dict[str, StoredTensor]]:
    refuse_stand_in(file)
    format = Safetensors() if Safetensors().recognizes(file) else PaddleSave()
    with parsing(file, format.name):
        found = format.read(file)
    return file, {k if isinstance(k, str) else ".".join(k): t for k, t in found.items()}


def _source(
    metadata: CheckpointPath,
    name: str,
    described: Any,
    homes: Mapping[tuple[str, _Place], str],
    read_rank: Callable[[str], tuple[CheckpointPath, Mapping[str, StoredTensor]]],
) -> Source:
    # Each rank lists its chunk, so replicas appear several times.
    listed = dict.fromkeys(
        (_place(metadata, each.state), sizes(metadata, each.state["local_shape"]))
        for each in described
    )
    if (shape := described[0].state.get("global_shape")) is None:
        ends = ([a + n for a, n in zip(p.corner, local, strict=True)] for p, local in listed)
        shape = [max(each) for each in zip(*ends, strict=True)]
    shape = sizes(metadata, shape)
    found: dict[tuple[Shape, Shape], list[tuple[Shape, Source]]] = {}
    for place, local in listed:
        if not math.prod(local) and math.prod(shape):
            continue
        if (name, place) not in homes:
            raise damaged(metadata, f"the chunk of {name!r} at {place.corner} has no file")
        file, tensors = read_rank(homes[name, place])
        expected = local if place.run is None else (place.run[1] - place.run[0],)
        if name not in tensors or tensors[name].shape != expected:
            raise damaged(file, f"it lacks the chunk of {name!r} that {metadata.name} lists")
        source, dtype = source_of(tensors[name]), tensors[name].dtype
        if (kind := str(described[0].state["dtype"]).lower()).startswith("float8") and (
            kind != dtype.name
        ):
            return Unreadable(file, shape, f"{kind} spelled as {dtype}", "Save it as bfloat16.")
        start = (0,) * len(local) if place.run is None else place.run[:1]
        found.setdefault((place.corner, local), []).append((start, source))
    chunks = []
    for (corner, local), runs in found.items():
        flat = local if runs[0][1].shape == local else (math.prod(local),)
        chunks.append((corner, assemble(metadata, name, flat, dtype, runs).reshape(local)))
    return assemble(metadata, name, shape, dtype, chunks)
