"""``torch.distributed.checkpoint``: pickled metadata, and chunks that ``torch.save`` wrote."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from hyperinit.checkpoint.formats import megatron, torch_objects
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickles import PickleReader, maker_of, starts_a_pickle
from hyperinit.checkpoint.formats.safetensors import Safetensors
from hyperinit.checkpoint.formats.torch_zip import read_archive
from hyperinit.checkpoint.io.damage import damaged, parsing, refuse_stand_in
from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.checkpoint.io.ranges import Lazy, Unreadable, quantised
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.checkpoint.stored.nesting import Keys, keys_of
from hyperinit.checkpoint.stored.tensors import (
    StoredTensor,
    known_dtype,
    recipe_of,
    sizes,
)
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

_RANK = re.compile(r"__(\d{1,9})[._]")
_METADATA = "the metadata of torch.distributed.checkpoint"


@dataclass
class _Chunk:
    corner: Shape
    shape: Shape
    file: CheckpointPath
    span: range
    transformed: bool


@dataclass
class _Tensor:
    keys: Keys
    shape: Shape
    dtype: str
    chunks: list[_Chunk] = field(default_factory=list)


class TorchDistributed(CheckpointFormat):
    name = "torch-distributed"

    def recognizes(self, path: CheckpointPath) -> bool:
        if path.is_folder():
            return bool(_metadata_files(megatron.last_iteration(path)))
        return starts_a_pickle(path.head) and b"torch.distributed.checkpoint" in path.head[:64]

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        tensors: dict[str, _Tensor] = {}
        objects: dict[Keys, torch_objects.Object] = {}
        files = _metadata_files(path := megatron.last_iteration(path))
        _require_one_whole_save(path, files)
        for file in files:
            with parsing(file, _METADATA):
                metadata = PickleReader(file, stream(file)).read().state
                objects = torch_objects.listed_in(metadata, file) | objects
                _add_metadata(metadata, file, tensors)
        _check_spans([chunk for tensor in tensors.values() for chunk in tensor.chunks], files[0])
        found = {
            tensor.keys: StoredTensor(_recipe(files[0], name, tensor), "torch")
            for name, tensor in tensors.items()
        }
        others = megatron.common_tensors(files[0].parent) | torch_objects.tensors_among(objects)
        return found | {keys: each for keys, each in others.items() if keys not in found}

    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        files = _metadata_files(megatron.last_iteration(path))
        values = megatron.common_values(files[0].parent)
        for file in reversed(files):
            with parsing(file, _METADATA):
                listed = torch_objects.listed_in(
                    PickleReader(file, stream(file)).read().state, file
                )
            values |= {keys: each.read for keys, each in listed.items()}
        return values


def _metadata_files(folder: CheckpointPath) -> list[CheckpointPath]:
    """One for all ranks or, if they saved without collectives, one for each."""
    if not folder.is_folder():
        return [folder]
    names = folder.names() or [".metadata"]
    files = (folder / name for name in names if re.fullmatch(r"(__\d{1,9})?\.metadata", name))
    return [file for file in files if file.is_file()]


def _require_one_whole_save(folder: CheckpointPath, files: list[CheckpointPath]) -> None:
    ranks = [int(match[1]) for file in files if (match := _RANK.match(file.name))]
    if 0 < len(ranks) < len(files):
        # Both saves name their data files alike, so the older metadata points at other tensors.
        raise CheckpointError(
            f"{folder} has the metadata of two saves, .metadata and {files[-1].name}, and the "
            "later save has overwritten the other's tensors. Remove the older metadata."
        )
    if ranks and folder.is_folder():
        writers = (int(match[1]) for match in map(_RANK.match, folder.names()) if match)
        if (lost := next((r for r in range(max(writers) + 1) if r not in ranks), None)) is not None:
            raise CheckpointNotFoundError(
                f"__{lost}.metadata is missing from {folder}, so that rank may not have finished "
                "saving. Copy it, or remove the files that are left from a save on more ranks."
            )


def _add_metadata(metadata: Any, file: CheckpointPath, tensors: dict[str, _Tensor]) -> None:
    data_file = cache(file.parent.__truediv__)

    def size(value: Any) -> Shape:
        return sizes(file, value.args[0] if maker_of(value, "torch") else value)

    places = {
        (index.state["fqn"], size(index.state["offset"])): place.state
        for index, place in metadata["storage_data"].items()
        if index.state.get("offset") is not None
    }
    nesting = metadata.get("planner_data")
    for name, entry in metadata["state_dict_metadata"].items():
        if maker_of(entry, "torch") != "TensorStorageMetadata":
            continue
        properties = entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        keys = keys_of(name, nesting.get(name) if isinstance(nesting, dict) else None)
        described = _Tensor(keys, size(entry.state["size"]), dtype.name)
        tensor = tensors.setdefault(name, described)
        if (tensor.shape, tensor.dtype) != (described.shape, described.dtype):
            raise damaged(file, f"it describes {name!r} differently from the other ranks")
        replicas = {(chunk.corner, chunk.shape) for chunk in tensor.chunks}
        for chunk in entry.state["chunks"].take():
            corner, shape = size(chunk.state["offsets"]), size(chunk.state["sizes"])
            if not math.prod(shape) or (corner, shape) in replicas:
                continue
            if (place := places.pop((name, corner), None)) is None:
                raise damaged(
                    file, f"the chunk of {name!r} at {corner} is repeated, or has no file"
                )
            start, length = sizes(file, [place["offset"], place["length"]], bounded=False)
            home, span = data_file(place["relative_path"]), range(start, start + length)
            transformed = bool(place.get("transform_descriptors"))
            tensor.chunks.append(_Chunk(corner, shape, home, span, transformed))


def _check_spans(chunks: list[_Chunk], metadata: CheckpointPath) -> None:
    by_file = defaultdict(list)
    for chunk in chunks:
        by_file[chunk.file].append(chunk.span)
    for file, spans in by_file.items():
        spans.sort(key=lambda span: span.start)
        if any(after.start < before.stop for before, after in itertools.pairwise(spans)):
            if Safetensors().recognizes(file):  # Its writer lists every chunk at one offset.
                raise CheckpointError(
                    f"{file} has its chunks in SerializationFormat.SAFETENSORS, which hyperinit "
                    "cannot read. Save it again with the default serialization_format."
                )
            raise damaged(metadata, f"the chunks that it lists in {file.name} overlap")
        if file.size < spans[-1].stop:
            refuse_stand_in(file)
            file._require(0, spans[-1].stop)


def _recipe(metadata: CheckpointPath, name: str, tensor: _Tensor) -> Recipe:
    if (dtype := known_dtype(tensor.dtype)) is None:
        return quantised(metadata, tensor.shape, tensor.dtype)
    if any(chunk.transformed for chunk in tensor.chunks):
        advice = "Save it without the storage writer's extensions."
        return Unreadable(metadata, tensor.shape, "a compressed or encoded stream", advice)
    chunks = []
    for chunk in tensor.chunks:
        if math.prod(chunk.shape) * dtype.itemsize > len(chunk.span):
            raise damaged(metadata, f"a chunk of {name!r} has too few bytes for {chunk.shape}")
        find = partial(_read_chunk, name, chunk, dtype)
        chunks.append((chunk.corner, Lazy(chunk.file, chunk.shape, dtype, find)))
    return assemble(metadata, name, tensor.shape, dtype, chunks)


def _read_chunk(name: str, chunk: _Chunk, dtype: DType) -> Recipe:
    with parsing(chunk.file, "chunks that torch.save wrote"):
        saved = read_archive(chunk.file, chunk.span)
        found = saved.tensor_of(saved.tree)
    if found is None or (found.shape, found.dtype) != (chunk.shape, dtype):
        raise damaged(chunk.file, f"its chunk of {name!r} is not the one that the metadata lists")
    return recipe_of(found)
