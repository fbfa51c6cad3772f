"""Llama's tensor-parallel files, and LLaMA2-Accessory's: a ``torch.save`` of each rank's slices."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hyperinit.checkpoint.finding.indexes import require_all
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.torch_save import TorchSave
from hyperinit.checkpoint.io.damage import parsing, read_json, refuse_stand_in
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing


class Llama(CheckpointFormat):
    """Here names matter: nothing inside a file says that it is one of several."""

    name = "llama"
    _names = re.compile(r"consolidated\.(?P<rank>\d{1,6})(-of-(?P<count>\d{1,6})\.model)?\.pth")

    def recognizes(self, path: CheckpointPath) -> bool:
        return any(map(self._names.fullmatch, path.names()))

    def read(self, path: CheckpointPath) -> Mapping[Keys, StoredTensor | Parts]:
        matches = [match for name in path.names() if (match := self._names.fullmatch(name))]
        matches.sort(key=lambda match: int(match["rank"]))
        if len({match["count"] for match in matches}) > 1:
            raise CheckpointError(
                f"{path} holds the files of several saves: {listing(m[0] for m in matches)}. "
                "Keep those of one."
            )
        ranks = [int(match["rank"]) for match in matches]
        require_all(path, ranks, int(matches[0]["count"] or ranks[-1] + 1))
        files = [path / match[0] for match in matches]
        shards = [_read_shard(file) for file in files]
        _refuse_copies(files)
        for file, shard in zip(files, shards, strict=True):
            if odd := shard.keys() ^ shards[0].keys():
                raise CheckpointError(
                    f"{file} and {files[0]} are not parts of one checkpoint: only one of them "
                    f"holds {listing(sorted(map('.'.join, odd)))}."
                )
        if not matches[0]["count"]:
            _check_width(path, shards)
        if len(shards) == 1:
            return shards[0]
        return {k: Parts(".".join(k), [shard[k] for shard in shards]) for k in shards[0]}


class LlamaDifference(Llama):
    name = "llama-diff"
    _names = re.compile(r"consolidated\.(?P<rank>\d{1,6})-of-(?P<count>\d{1,6})\.model-diff\.pth")


def _read_shard(file: CheckpointPath) -> dict[Keys, StoredTensor]:
    refuse_stand_in(file)
    with parsing(file, "a file of torch.save"):
        return TorchSave().read(file)


def _refuse_copies(files: Sequence[CheckpointPath]) -> None:
    """An archive's start holds its own name, and its end a checksum of everything."""
    seen: dict[tuple[bytes, ...], CheckpointPath] = {}
    for file in files:
        size = len(file.head)
        starts = (0, (file.size - size) // 2, file.size - size)
        first = seen.setdefault(tuple(file.read(start, size) for start in starts), file)
        if first is not file:
            raise CheckpointError(
                f"{file} is a copy of {first}, so a shard is repeated and another is lost. Copy "
                "or download it again."
            )


def _check_width(folder: CheckpointPath, shards: Sequence[Mapping[Keys, StoredTensor]]) -> None:
    """Meta's names do not count the files, but the queries' rows add up to the model's width."""
    queries = ("layers.0.attention.wq.weight",)
    if queries not in shards[0] or not (file := folder / "params.json").is_file():
        return
    params = read_json(file, 0, file.size)
    rows = sum(shard[queries].shape[0] for shard in shards)
    if "head_dim" not in params and isinstance(params.get("dim"), int) and rows < params["dim"]:
        raise CheckpointNotFoundError(
            f"consolidated.{len(shards):02}.pth is missing from {folder}: the files there hold "
            f"{rows} rows of {queries[0]!r}, and params.json says {params['dim']}. Copy or "
            "download the rest."
        )
