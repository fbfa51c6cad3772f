"""safetensors: the length of a JSON header, the header, and the tensors' bytes back to back."""

from __future__ import annotations

import json
import math
from typing import Any

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.damage import damaged, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import quantised
from hyperinit.checkpoint.stored.tensors import StoredTensor, sizes, stored_at
from hyperinit.core.errors import CheckpointError

SAVED_BY_KEY = "hyperinit.saved_by"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# By the metadata's "format".
_SAVERS = {"pt": "torch", "pd": "paddle", "paddle": "paddle", "ms": "mindspore"}


class Safetensors(CheckpointFormat):
    name = "safetensors"

    def recognizes(self, path: CheckpointPath) -> bool:
        head = path.head
        # The last test tells it from JSON in UTF-32.
        return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{") and any(head[:4])

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        header_size = int.from_bytes(path.head[:8], "little")
        header = read_json(path, 8, header_size)
        metadata = header.pop("__metadata__", None) or {}
        saved_by = metadata.get(SAVED_BY_KEY) or _SAVERS.get(metadata.get("format", ""))
        if saved_by == "unknown":
            saved_by = None
        elif not isinstance(saved_by, str | None):
            raise damaged(path, f"its {SAVED_BY_KEY!r} is not a name")
        _refuse_one_ranks_parts(path, metadata)
        spans = {n: sizes(path, e["data_offsets"], bounded=False) for n, e in header.items()}
        _check_back_to_back(path, spans, 8 + header_size)
        for name in header.keys() & metadata.keys():
            if metadata[name] == "Int4":  # how MindSpore marks two values in each byte
                header[name]["dtype"] = "Int4"
        return {
            name: _tensor(path, name, entry, 8 + header_size, saved_by)
            for name, entry in header.items()
        }


def _refuse_one_ranks_parts(file: CheckpointPath, metadata: dict[str, Any]) -> None:
    """PyTorch's HuggingFaceStorageWriter notes where parts start, but not the whole's shape."""
    for name, part in json.loads(metadata.get("DCP_SHARDING_INFO", "{}")).items():
        if any(part["saved_offsets"]):
            raise CheckpointError(
                f"{file} holds only one rank's part of {name[:200]!r}. Join the ranks' files with "
                "torch.distributed.checkpoint: save with save_distributed=True and "
                "enable_consolidation=True, or use its consolidate_safetensors_files."
            )


def _check_back_to_back(
    file: CheckpointPath, spans: dict[str, tuple[int, ...]], data_start: int
) -> None:
    end = 0
    for name, (start, stop) in sorted(spans.items(), key=lambda item: item[1]):
        if start != end or stop < start:
            fault = "overlap those of another tensor" if start < end else "are misplaced"
            raise damaged(file, f"the bytes of {name[:200]!r} {fault}")
        end = stop
    file._require(data_start, end)
    if data_start + end < file.size:
        raise damaged(file, f"it has {file.size} bytes, and its header covers {data_start + end}")


def _tensor(
    file: CheckpointPath, name: str, entry: Any, data_start: int, saved_by: str | None
) -> StoredTensor:
    shape, (start, stop) = sizes(file, entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in DTYPES:
        return StoredTensor(quantised(file, shape, str(entry["dtype"])[:40]), saved_by)
    tensor = stored_at(file, data_start + start, shape, DTYPES[entry["dtype"]], saved_by=saved_by)
    if math.prod(shape) * tensor.dtype.itemsize != stop - start:
        raise damaged(file, f"{name[:200]!r} has {stop - start} bytes for the shape {shape}")
    return tensor
