"""safetensors: the length of a JSON header, the header, and the tensors' bytes back to back."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any

from hyperinit.checkpoint.formats.checksums import Record, in_record
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.damage import damaged, parsing, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import FileRange, quantised, row_major
from hyperinit.checkpoint.stored.tensors import StoredTensor, all_sizes, sizes
from hyperinit.core.dtypes import DType, as_dtype
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe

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
_PADDLES_DTYPES = DTYPES | {"U16": "bfloat16"}  # as it spells that for NumPy
# By the metadata's "format".
_SAVERS = {"pt": "torch", "pd": "paddle", "paddle": "paddle", "ms": "mindspore"}
_WEIGHT = re.compile(r"(weight|bias|lora_[AB])$")
_PADDLE_LIBRARY = re.compile(rb'"(paddlenlp|paddleformers)_version"')


class Safetensors(CheckpointFormat):
    name = "safetensors"

    def recognizes(self, path: CheckpointPath) -> bool:
        head = path.head
        # The last test tells it from JSON in UTF-32.
        return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{") and any(head[:4])

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        tensors, metadata = read_with_metadata(path)
        for name, corner in corners_in(path, metadata).items():
            if any(corner):
                raise CheckpointError(
                    f"{path} holds only one rank's part of {name[:200]!r}. Put it beside the other "
                    "ranks' files, under the names that HuggingFaceStorageWriter gave them."
                )
        return tensors


def read_with_metadata(
    file: CheckpointPath, *, with_checksum: bool = True, saved_by: str | None = None
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    with parsing(file, "safetensors"):
        start = 8 + int.from_bytes(file.read(0, 8), "little")
        header = read_json(file, 8, start - 8)
        metadata = header.pop("__metadata__", None) or {}
        saved_by = saved_by or _saver(file, header, metadata)
        spans = all_sizes(file, [each["data_offsets"] for each in header.values()])
        _check_back_to_back(file, spans, header, start)
        # MindSpore marks two values in each byte so.
        for name in header.keys() & {name for name, mark in metadata.items() if mark == "Int4"}:
            header[name]["dtype"] = "Int4"
        bfloat16_as_u16 = saved_by == "paddle" and SAVED_BY_KEY not in metadata
        recipes = _recipes(file, header, start, _PADDLES_DTYPES if bfloat16_as_u16 else DTYPES)
        if with_checksum and (crc := str(metadata.get("crc_num"))).isdecimal():
            record = _NamesAndValues(file, range(start, file.size), "tensors", int(crc), header)
            recipes = (in_record(recipe, record) for recipe in recipes)
        tensors = [StoredTensor(recipe, saved_by) for recipe in recipes]
        return dict(zip(header, tensors, strict=True)), metadata


def corners_in(file: CheckpointPath, metadata: dict[str, Any]) -> dict[str, Shape]:
    """PyTorch's HuggingFaceStorageWriter notes where parts start, but not the whole's shape."""
    with parsing(file, "safetensors"):
        parts = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        return {name: sizes(file, part["saved_offsets"]) for name, part in parts.items()}


def _saver(file: CheckpointPath, header: dict[str, Any], metadata: dict[str, Any]) -> str | None:
    if saved_by := metadata.get(SAVED_BY_KEY):
        if not isinstance(saved_by, str):
            raise damaged(file, f"its {SAVED_BY_KEY!r} is not a name")
        return None if saved_by == "unknown" else saved_by
    if metadata.get("format") != "np":
        return _SAVERS.get(metadata.get("format", ""))
    # PaddleNLP writes "np", but so does mindone, whose layout is PyTorch's.
    if any(e["dtype"] == "U16" and _WEIGHT.search(name) for name, e in header.items()):
        return "paddle"
    config = file.parent / "config.json"
    text = config.read(0, config.size) if config.is_file() and config.size < 1 << 20 else b""
    return "paddle" if _PADDLE_LIBRARY.search(text) else None


@dataclass(frozen=True, eq=False)
class _NamesAndValues(Record):
    """MindSpore's ``crc_num`` covers each tensor's name and bytes, in the order of the names."""

    header: dict[str, Any] = field(default_factory=dict)

    covers_only_its_bytes = False

    def covered(self) -> Iterator[bytes]:
        for name, entry in sorted(self.header.items()):
            yield name.encode(errors="replace")
            span = self.span[slice(*entry["data_offsets"])]
            if entry["shape"] or entry["dtype"][0] not in "IU":
                yield from self.bytes_in(span)
                continue
            # It calls bytes() on the array, which for an integer scalar gives so many zeros.
            count = int.from_bytes(self.file.read(span.start, len(span)), "little")
            if count >> 33:
                raise damaged(self.file, f"no checksum could have been made of {name[:200]!r}")
            yield from (bytes(min(1 << 20, count - at)) for at in range(0, count, 1 << 20))


def _check_back_to_back(
    file: CheckpointPath, spans: Sequence[Shape], names: Iterable[str], data_start: int
) -> None:
    end = 0
    for (start, stop), name in sorted(zip(spans, names, strict=True), key=itemgetter(0)):
        if start != end or stop < start:
            fault = "overlap those of another tensor" if start < end else "are misplaced"
            raise damaged(file, f"the bytes of {name[:200]!r} {fault}")
        end = stop
    file._require(data_start, end)
    if data_start + end < file.size:
        raise damaged(file, f"it has {file.size} bytes, and its header covers {data_start + end}")


def _recipes(
    file: CheckpointPath, header: dict[str, Any], data_start: int, dtypes: Mapping[str, str]
) -> Iterator[Recipe]:
    """Their spans are known to lie inside the file."""

    @cache  # A file has hundreds of tensors, of a few kinds.
    def layout(shape: Shape, spelling: str) -> tuple[Shape, DType | None, Shape, int]:
        shape = sizes(file, shape)
        if spelling not in dtypes:
            return shape, None, (), 0
        dtype = as_dtype(dtypes[spelling])
        return shape, dtype, row_major(shape, dtype.itemsize), math.prod(shape) * dtype.itemsize

    shapes = all_sizes(file, [each["shape"] for each in header.values()])
    for (name, entry), given in zip(header.items(), shapes, strict=True):
        shape, dtype, strides, size = layout(given, entry["dtype"])
        start, stop = entry["data_offsets"]
        if dtype is None:
            yield quantised(file, shape, str(entry["dtype"])[:40])
        elif size == stop - start:
            yield FileRange(file, data_start + start, shape, dtype, strides)
        else:
            raise damaged(file, f"{name[:200]!r} has {stop - start} bytes for the shape {shape}")
