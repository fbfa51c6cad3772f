"""``torch.distributed.checkpoint``: pickled metadata, and chunks that ``torch.save`` wrote."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeAlias

from hyperinit.checkpoint.formats import megatron, torch_objects
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickled_records import read_records
from hyperinit.checkpoint.formats.pickles import maker_of, starts_a_pickle
from hyperinit.checkpoint.formats.safetensors import Safetensors
from hyperinit.checkpoint.formats.torch_zip import read_archive
from hyperinit.checkpoint.io.damage import damaged, parsing, refuse_stand_in
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Lazy, Unreadable, quantised
from hyperinit.checkpoint.stored.chunks import Chunks, Tiling
from hyperinit.checkpoint.stored.nesting import Keys, keys_of
from hyperinit.checkpoint.stored.tensors import (
    StoredTensor,
    all_sizes,
    known_dtype,
    recipe_of,
    sizes,
)
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

_RANK = re.compile(r"__(\d{1,9})[._]")
_METADATA = "the metadata of torch.distributed.checkpoint"

_Tilings: TypeAlias = dict[object, Tiling]  # Tensors of one shape are usually cut alike.


@dataclass
class _Tensor:
    """Its lists have an item for each chunk that is not empty. There may be a million in all."""

    keys: Keys
    shape: Shape
    dtype: str
    boxes: list[tuple[Shape, Shape]] = field(default_factory=list)  # a corner and a shape
    files: list[CheckpointPath] = field(default_factory=list)
    spans: list[Shape] = field(default_factory=list)  # a start and a length
    transformed: bool = False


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
                metadata = read_records(file).state
                objects = torch_objects.listed_in(metadata, file) | objects
                _add_metadata(metadata, file, tensors)
        _check_spans(tensors.values(), files[0])
        tilings: _Tilings = {}
        found = {
            tensor.keys: StoredTensor(_recipe(files[0], name, tensor, tilings), "torch")
            for name, tensor in tensors.items()
        }
        others = megatron.common_tensors(files[0].parent) | torch_objects.tensors_among(objects)
        return found | {keys: each for keys, each in others.items() if keys not in found}

    @pausing_collection
    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        files = _metadata_files(megatron.last_iteration(path))
        values = megatron.common_values(files[0].parent)
        for file in reversed(files):
            with parsing(file, _METADATA):
                listed = torch_objects.listed_in(read_records(file).state, file)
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

    @cache  # by identity, since the reader gives equal sizes as one object
    def size(value: Any) -> Shape:
        return sizes(file, value.args[0] if maker_of(value, "torch") else value)

    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    for index, place in metadata["storage_data"].items():
        if (corner := index.state.get("offset")) is not None:
            places[index.state["fqn"]][size(corner)] = place.state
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
        chunks = entry.state["chunks"].take()
        listed = [(size(each.state["offsets"]), size(each.state["sizes"])) for each in chunks]
        replicas, own = set(tensor.boxes), places[name]
        new = [box for box in listed if 0 not in box[1] and not (replicas and box in replicas)]
        found = [own.pop(corner, None) for corner, _ in new]
        if None in found:
            corner = new[found.index(None)][0]
            raise damaged(file, f"the chunk of {name!r} at {corner} is repeated, or has no file")
        tensor.boxes += new
        tensor.spans += all_sizes(file, [(place["offset"], place["length"]) for place in found])
        tensor.files += [data_file(place["relative_path"]) for place in found]
        tensor.transformed |= any(place.get("transform_descriptors") for place in found)


def _check_spans(tensors: Iterable[_Tensor], metadata: CheckpointPath) -> None:
    by_file = defaultdict(list)
    for tensor in tensors:
        for file, span in zip(tensor.files, tensor.spans, strict=True):
            by_file[file].append(span)
    for file, spans in by_file.items():
        end = 0
        for start, length in sorted(spans):
            if start < end:
                raise _overlap(file, metadata)
            end = start + length
        if file.size < end:
            refuse_stand_in(file)
            file._require(0, end)


def _overlap(file: CheckpointPath, metadata: CheckpointPath) -> CheckpointError:
    if Safetensors().recognizes(file):  # Its writer lists every chunk at one offset.
        return CheckpointError(
            f"{file} has its chunks in SerializationFormat.SAFETENSORS, which hyperinit cannot "
            "read. Save it again with the default serialization_format."
        )
    return damaged(metadata, f"the chunks that it lists in {file.name} overlap")


def _recipe(metadata: CheckpointPath, name: str, tensor: _Tensor, tilings: _Tilings) -> Recipe:
    if (dtype := known_dtype(tensor.dtype)) is None:
        return quantised(metadata, tensor.shape, tensor.dtype)
    if tensor.transformed:
        advice = "Save it without the storage writer's extensions."
        return Unreadable(metadata, tensor.shape, "a compressed or encoded stream", advice)
    for (_, shape), (_, length) in zip(tensor.boxes, tensor.spans, strict=True):
        if math.prod(shape) * dtype.itemsize > length:
            raise damaged(metadata, f"a chunk of {name!r} has too few bytes for {shape}")
    if (cuts := (tensor.shape, *tensor.boxes)) not in tilings:
        tilings[cuts] = Tiling(metadata, name, tensor.shape, tensor.boxes)
    chunk = partial(_chunk, name, tensor, dtype)
    return chunk(0) if len(tensor.boxes) == 1 else Chunks(tilings[cuts], dtype, chunk)


def _chunk(name: str, tensor: _Tensor, dtype: DType, number: int) -> Lazy:
    file, shape = tensor.files[number], tensor.boxes[number][1]
    start, length = tensor.spans[number]
    find = partial(_read_chunk, name, file, range(start, start + length), shape, dtype)
    return Lazy(file, shape, dtype, find)


def _read_chunk(name: str, file: CheckpointPath, span: range, shape: Shape, dtype: DType) -> Recipe:
    with parsing(file, "chunks that torch.save wrote"):
        saved = read_archive(file, span)
        found = saved.tensor_of(saved.tree)
    if found is None or (found.shape, found.dtype) != (shape, dtype):
        raise damaged(file, f"its chunk of {name!r} is not the one that the metadata lists")
    return recipe_of(found)
