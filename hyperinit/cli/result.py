"""The weights that `convert` writes: which tensors go into which file, and their index."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hyperinit.checkpoint.formats import writing
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.core.errors import CheckpointError, UsageError
from hyperinit.core.filling.preparing import prepare_all
from hyperinit.core.filling.progress import progress_bar

_SHARD_BYTES = 5 * 10**9
_PEFT, _DIFFUSERS = "adapter_model", "diffusion_pytorch_model"


@dataclass(frozen=True)
class Result:
    shards: Mapping[str, writing.Tensors]
    metadata: Mapping[str, str]
    indexes: Mapping[str, object] = field(default_factory=dict)  # one or none, by file name

    @property
    def names(self) -> list[str]:
        return [*self.shards, *self.indexes]

    @property
    def nbytes(self) -> int:
        return sum(writing.nbytes(each) for file in self.shards.values() for each in file.values())

    def write(self, folder: Path) -> None:
        prepare_all([recipe for shard in self.shards.values() for recipe in shard.values()])
        with progress_bar("Converting", self.nbytes, None) as advance:
            for name, shard in self.shards.items():
                writing.write_file(folder / name, shard, self.metadata, advance)
        for name, index in self.indexes.items():
            (folder / name).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def stem_for(source: Contents) -> str:
    """How the weights must be named for the library that saved the source to find them."""
    if source.where.name.startswith(_PEFT):
        return _PEFT
    with suppress(CheckpointError):  # A config that cannot be read is reported when it is copied.
        if "_diffusers_version" in (config := config_in(source.folder)):
            return _DIFFUSERS
        if not config and (source.folder / "adapter_config.json").is_file():
            return _PEFT
    return _DIFFUSERS if source.where.name.startswith(_DIFFUSERS) else writing.STEM


def as_folder(
    tensors: writing.Tensors, metadata: Mapping[str, str], stem: str, limit: int | None
) -> Result:
    shards = writing.shards(tensors, limit or (math.inf if stem == _PEFT else _SHARD_BYTES), stem)
    if stem != _PEFT:
        return Result(shards, metadata, {writing.index_name(stem): writing.index_of(shards)})
    if len(shards) > 1:
        raise UsageError("PEFT reads an adapter only from one file. Leave out --max-shard-size.")
    return Result(shards, metadata)
