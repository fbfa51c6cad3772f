"""Writes safetensors a slab at a time. The format's own library needs each tensor in memory."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from hyperinit.checkpoint.formats.safetensors import DTYPES, SAVED_BY_KEY, Safetensors
from hyperinit.checkpoint.io.damage import read_json
from hyperinit.checkpoint.io.ranges import files_of
from hyperinit.core.errors import UsageError, listing, warn
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context, Recipe

Tensors: TypeAlias = Mapping[str, Recipe]

STEM = "model"

_CODES = {name: code for code, name in DTYPES.items()}
# As the safetensors library orders a file. With the widest first, every tensor is aligned.
_ORDER = (
    *("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16"),
    *("F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"),
)
# Metadata about the bytes of one source file: MindSpore's checksum, and which parts a rank holds.
_STALE_NOTES = ("crc_num", "remove_redundancy", "DCP_SHARDING_INFO", "DCP_VERSION")
_SLAB_BYTES = 16 << 20
_MAX_HEADER_BYTES = 100_000_000  # The safetensors library reads no more.


def nbytes(recipe: Recipe) -> int:
    return math.prod(recipe.shape) * recipe.dtype.itemsize


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def is_weights_file(name: str, stems: Collection[str]) -> bool:
    """Whether `shards` or `index_name` might have given a file this name."""
    shard = re.fullmatch(r"(\w+)(-\d{5,}-of-\d{5,})?\.safetensors", name)
    return shard[1] in stems if shard else name in map(index_name, stems)


def refuse_unwritable(tensors: Tensors) -> None:
    if odd := {name: s.dtype.name for name, s in tensors.items() if s.dtype.name not in _CODES}:
        raise UsageError(
            f"safetensors has no {' or '.join(sorted(set(odd.values())))}, which {listing(odd)} "
            "would need. Save the checkpoint again with another dtype for that."
        )
    if names := [n for n in tensors if n == "__metadata__" or re.search("[\ud800-\udfff]", n)]:
        raise UsageError(f"safetensors cannot name a tensor {listing(names)}. Rename it.")


def shards(tensors: Tensors, limit: float, stem: str) -> dict[str, Tensors]:
    """Deal tensors out to files, in order. One that exceeds the limit gets a file of its own."""
    groups: list[dict[str, Recipe]] = [{}]
    filled = 0
    for name, recipe in tensors.items():
        if groups[-1] and filled + nbytes(recipe) > limit:
            groups.append({})
            filled = 0
        groups[-1][name] = recipe
        filled += nbytes(recipe)
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def metadata_for(tensors: Tensors, saved_by: str | None) -> dict[str, str]:
    """Who saved the tensors, and their own files' notes, which some quantised formats need."""
    notes: dict[str, set[str]] = {}
    files = {str(file): file for recipe in tensors.values() for file in files_of(recipe)}
    for file in filter(Safetensors().recognizes, files.values()):
        header = read_json(file, 8, int.from_bytes(file.head[:8], "little"))
        for key, value in (header.get("__metadata__") or {}).items():
            if key not in _STALE_NOTES and key not in header:
                notes.setdefault(key, set()).add(str(value))
    if disputed := [key for key, values in notes.items() if len(values) > 1]:
        warn(f"The source's files differ in the metadata {listing(disputed)}, which is left out.")
    metadata = {key: min(values) for key, values in notes.items() if key not in disputed}
    # transformers accepts only these values, so the framework has a key of its own.
    if metadata.get("format") not in ("tf", "flax", "mlx"):
        metadata["format"] = "pt"
    return {**metadata, SAVED_BY_KEY: saved_by or "unknown"}


def write_file(
    path: Path, tensors: Tensors, metadata: Mapping[str, str], advance: Callable[[int], None]
) -> None:
    names = sorted(tensors, key=lambda name: (_ORDER.index(_CODES[tensors[name].dtype.name]), name))
    ordered = {name: tensors[name] for name in names}
    with open(path, "xb") as file:
        file.write(_header(ordered, metadata))
        for recipe in ordered.values():
            for box in boxes.slabs(recipe.shape, _SLAB_BYTES // recipe.dtype.itemsize):
                values = recipe.compute(Context(), box)
                advance(file.write(values.reshape(-1).view(np.uint8).data))


def _header(tensors: Tensors, metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, recipe in tensors.items():
        start, end = end, end + nbytes(recipe)
        code = _CODES[recipe.dtype.name]
        header[name] = {"dtype": code, "shape": recipe.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(
        errors="backslashreplace"
    )
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise UsageError(f"{len(tensors)} tensors are too many for one file. Use smaller shards.")
    return len(text).to_bytes(8, "little") + text


def index_of(files: Mapping[str, Tensors]) -> dict[str, Any]:
    return {
        "metadata": {
            "total_size": sum(nbytes(s) for each in files.values() for s in each.values())
        },
        "weight_map": {name: file for file, tensors in files.items() for name in tensors},
    }
