"""Checkpoints whose tensors are dealt out, each whole, to several files of any one format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from hyperinit.checkpoint.finding.listing import NUMBERED
from hyperinit.checkpoint.io.damage import damaged, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing
from hyperinit.core.filling.threads import reads_in_flight
from hyperinit.core.filling.workers import Workers

T = TypeVar("T")


def is_index(file: CheckpointPath) -> bool:
    """Whether a file starts as a JSON object does, in UTF-8, UTF-16 or UTF-32."""
    return file.head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def _weight_map(index: CheckpointPath) -> dict[str, str]:
    weight_map = read_json(index, 0, index.size).get("weight_map")
    if weight_map is None:
        raise CheckpointError(
            f"{index} is JSON without a 'weight_map', so it is not the index of a checkpoint. "
            "Give the path of the weights or of their folder."
        )
    if not isinstance(weight_map, dict) or {*map(type, weight_map.values())} != {str}:
        raise damaged(index, "its 'weight_map' does not map names to files")
    return weight_map


def shards_of(index: CheckpointPath) -> list[CheckpointPath]:
    return [index.parent / name for name in dict.fromkeys(_weight_map(index).values())]


def read_indexed(index: CheckpointPath, read: Callable[[CheckpointPath], Contents]) -> Contents:
    """The files that a JSON index names."""
    weight_map = _weight_map(index)
    folder = index.parent
    paths = {name: folder / name for name in dict.fromkeys(weight_map.values())}
    files = {str(path): path for path in paths.values()}  # A file may be spelled in two ways.
    present = _for_each(lambda file: file.is_file(), list(files.values()))
    if missing := [file for file, found in zip(files.values(), present, strict=True) if not found]:
        missing[0]._require_access()
        raise CheckpointNotFoundError(
            f"{index} lists files that are missing: {listing(file.name for file in missing)}. "
            "Copy or download them."
        )
    shards = dict(zip(files, _for_each(read, list(files.values())), strict=True))
    places = {name: str(path) for name, path in paths.items()}
    listed: dict[str, list[str]] = {where: [] for where in files}
    for name, file in weight_map.items():
        listed[places[file]].append(name)
    for where, shard in shards.items():
        held = set(map(".".join, shard.tensors))
        if not held.issuperset(listed[where]):
            lost = next(name for name in listed[where] if name not in held)
            raise CheckpointError(
                f"{index} says that {lost[:200]!r} is in {files[where]}, but it is not. The "
                "files are mixed up, or from different saves: copy or download them again."
            )
        # A file may hold more than the index says, but not in place of another file's tensor.
        if len(held) > len(listed[where]):
            others = held.difference(listed[where]) & weight_map.keys()
            own = {k: each for k, each in shard.tensors.items() if ".".join(k) not in others}
            shards[where] = replace(shard, tensors=own)
    return _merged(index, list(shards.values()))


def read_numbered(
    files: Sequence[CheckpointPath], read: Callable[[CheckpointPath], Contents]
) -> Contents:
    """Files such as ``model-00001-of-00003.safetensors``, without an index."""
    folder = files[0].parent
    matches = [match for file in files if (match := NUMBERED.fullmatch(file.name))]
    numbers = [int(match["number"]) for match in matches]
    count, first = int(matches[0]["count"]), min(1, *numbers)
    if missing := sorted(set(range(first, first + count)) - set(numbers)):
        raise CheckpointNotFoundError(
            f"Shard number {missing[0]} of {count} is missing from {folder}. Copy or download it."
        )
    if len(numbers) != count:
        raise CheckpointError(
            f"{folder} should hold {count} shards, but their numbers are {sorted(numbers)}. "
            "Remove those that are repeated, or left from another save."
        )
    return _merged(folder, _for_each(read, files))


def _for_each(ask: Callable[[CheckpointPath], T], files: Sequence[CheckpointPath]) -> list[T]:
    """Each request waits for its answer, so a server is asked about several files at once."""
    if len(files) == 1 or files[0]._local:
        return list(map(ask, files))
    with Workers(reads_in_flight()) as pool:
        return list(pool.map(ask, files))


def _merged(where: CheckpointPath, shards: Sequence[Contents]) -> Contents:
    tensors: dict[Keys, StoredTensor | Parts] = {}
    for shard in shards:
        expected = len(tensors) + len(shard.tensors)
        tensors.update(shard.tensors)
        if len(tensors) < expected:
            keys, home = next(
                (keys, earlier)
                for earlier in shards
                for keys in shard.tensors
                if keys in earlier.tensors
            )
            raise CheckpointError(
                f"{'.'.join(keys)!r} is both in {home.where} and in {shard.where}. A shard is "
                "repeated, or left from another save: copy or download them again."
            )
    return Contents(where, shards[0].format, tensors, tuple(shard.where for shard in shards))
