"""Llama's tensor-parallel files, and LLaMA2-Accessory's: a ``torch.save`` of each rank's slices."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickled_tensors import tensors_in
from hyperinit.checkpoint.formats.ranks import require_ranks
from hyperinit.checkpoint.formats.torch_containers import read_saved
from hyperinit.checkpoint.io.damage import parsing, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing, warn

# By the end of a name. None stands for a copy in every file.
_COLUMN_PARALLEL = ("wq", "wk", "wv", "w1", "w3", "output")
_DIMS: dict[str, int | None] = {
    **{f"{layer}.{leaf}": 0 for layer in _COLUMN_PARALLEL for leaf in ("weight", "bias")},
    **{f"{layer}.weight": 1 for layer in ("wo", "w2")},
    **{f"{layer}.bias": None for layer in ("wo", "w2")},
    **{f"{layer}.weight": None for layer in ("norm", "attention_norm", "ffn_norm")},
    "rope.freqs": None,
}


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
        ending = matches[0][0][matches[0].end("rank") :]
        count = int(matches[0]["count"] or ranks[-1] + 1)
        require_ranks(path, ranks, count, lambda rank: f"consolidated.{rank:02}{ending}")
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
        first = {".".join(keys): tensor for keys, tensor in shards[0].items()}
        return {
            keys: Parts(name, [shard[keys] for shard in shards], _dim_of(name, first))
            for keys in shards[0]
            for name in [".".join(keys)]
        }


class LlamaDifference(Llama):
    name = "llama-diff"
    _names = re.compile(r"consolidated\.(?P<rank>\d{1,6})-of-(?P<count>\d{1,6})\.model-diff\.pth")


def _read_shard(file: CheckpointPath) -> dict[Keys, StoredTensor]:
    saved = read_saved(file)
    with parsing(file, "a file of torch.save"):
        return tensors_in(saved.tree, file, saved.tensor_of)


def _dim_of(name: str, shard: Mapping[str, StoredTensor]) -> int | Literal["unknown"] | None:
    ending = ".".join(name.split(".")[-2:])
    norm = shard.get(f"{name.removesuffix(ending)}norm.weight")
    if ending == "tok_embeddings.weight" and norm is not None:
        # Llama 2 cuts the model's width, which the last norm has whole, and Llama 3 the rows.
        return int(shard[name].shape[1:] != norm.shape)
    return _DIMS.get(ending, "unknown")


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
    try:
        params = dict(read_json(file, 0, file.size))
    except (CheckpointError, TypeError, ValueError):
        warn(
            f"{file} is not a JSON object, so it cannot confirm that consolidated."
            f"{len(shards) - 1:02}.pth is the last file."
        )
        return
    rows = sum(shard[queries].shape[0] for shard in shards)
    if "head_dim" not in params and isinstance(params.get("dim"), int) and rows < params["dim"]:
        raise CheckpointNotFoundError(
            f"consolidated.{len(shards):02}.pth is missing from {folder}: the files there hold "
            f"{rows} rows of {queries[0]!r}, and params.json says {params['dim']}. Copy or "
            "download the rest."
        )
