"""What ``torch.distributed.checkpoint`` does not take for a tensor, it saves whole by itself."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from hyperinit.checkpoint.formats.pickled_tensors import incidental, tensors_in
from hyperinit.checkpoint.formats.pickled_values import inert
from hyperinit.checkpoint.formats.pickles import maker_of
from hyperinit.checkpoint.formats.torch_zip import read_archive
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Keys, keys_of
from hyperinit.checkpoint.stored.tensors import StoredTensor, sizes

_KIND = "objects that torch.save wrote"
# There are thousands of these: an optimizer's settings, and Megatron's objects for each rank.
_NOT_SEARCHED = re.compile(r"(^|\.)param_groups\.|/shard_\d")


class Object(NamedTuple):
    file: CheckpointPath
    span: range

    def read(self) -> object:
        with parsing(self.file, _KIND):
            return inert(read_archive(self.file, self.span).tree, self.file)


def listed_in(metadata: Any, file: CheckpointPath) -> dict[Keys, Object]:
    nesting, data_file = metadata.get("planner_data"), cache(file.parent.__truediv__)
    entries = metadata["state_dict_metadata"].items()
    names = {name for name, each in entries if maker_of(each, "torch") == "BytesStorageMetadata"}
    found = {}
    for index, place in metadata["storage_data"].items():
        if (name := index.state["fqn"]) in names:
            at = place.state
            start, length = sizes(file, [at["offset"], at["length"]], bounded=False)
            keys = keys_of(name, nesting.get(name) if isinstance(nesting, dict) else None)
            found[keys] = Object(data_file(at["relative_path"]), range(start, start + length))
    return found


def tensors_among(objects: Mapping[Keys, Object]) -> dict[Keys, StoredTensor]:
    """A NumPy array is such an object, and so is a tuple of tensors."""
    found: dict[Keys, StoredTensor] = {}
    ends: dict[CheckpointPath, int] = {}
    for keys, (file, span) in sorted(objects.items(), key=lambda item: item[1].span.start):
        # No bytes are parsed twice. With a writer's extensions or safetensors, they are no zip.
        if _NOT_SEARCHED.search(".".join(keys)) or span.start < ends.get(file, 0):
            continue
        ends[file] = span.stop
        if len(span) > 4 and file.read(span.start, 4) == b"PK\3\4":
            with parsing(file, _KIND):
                saved = read_archive(file, span)
                inside = tensors_in(saved.tree, file, saved.tensor_of)
            found |= {(*keys, *inner): incidental(tensor) for inner, tensor in inside.items()}
    return found
