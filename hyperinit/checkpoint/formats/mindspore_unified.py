"""The folder of ``mindspore.unified_safetensors``: whole tensors, dealt out to several files."""

from __future__ import annotations

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.safetensors import read_with_metadata
from hyperinit.checkpoint.io.damage import damaged, parsing, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointNotFoundError

_MAP = "param_name_map.json"
_UNLISTED = "hyper_param.safetensors"  # what the strategy did not mention, frozen weights too


class MindSporeUnified(CheckpointFormat):
    name = "mindspore-unified"

    def recognizes(self, path: CheckpointPath) -> bool:
        return _MAP in path.names()

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        index = path / _MAP
        with parsing(index, "a map from names to files"):
            content = read_json(index, 0, index.size)
            homes = dict(content.get("weight_map", content))  # Early releases wrote only the map.
            files = {name: path / name for name in homes.values()}
        held = {name: _read_part(file) for name, file in files.items()}
        for name, home in homes.items():
            if name not in held[home]:
                raise damaged(files[home], f"it lacks {name[:200]!r}, which {_MAP} puts there")
        unlisted = _read_part(path / _UNLISTED) if _UNLISTED in path.names() else {}
        extra = {name: tensor for part in held.values() for name, tensor in part.items()}
        return unlisted | extra | {name: held[home][name] for name, home in homes.items()}


def _read_part(file: CheckpointPath) -> dict[str, StoredTensor]:
    if not file.is_file():
        raise CheckpointNotFoundError(f"{file} is missing. Copy or download it.")
    # Any checksum was copied from one of the ranks' files.
    return read_with_metadata(file, with_checksum=False)[0]
