"""Show a checkpoint's format, tensors, sizes and saved sharding, from its headers alone."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import Counter
from math import prod

from hyperinit.api.opening import open_contents
from hyperinit.api.summary.folding import fold_names, name_pattern
from hyperinit.api.summary.text import aligned, counted, printable, shape_text, size_text
from hyperinit.checkpoint.formats.checksums import check_all
from hyperinit.checkpoint.io.ranges import unreadable_in
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.checkpoint.stored.nesting import dotted
from hyperinit.checkpoint.stored.tensor_parallel import Parts, split_dims
from hyperinit.checkpoint.stored.tensors import StoredTensor, chunking_of, dtype_name, recipe_of
from hyperinit.cli import reading
from hyperinit.cli.output import Report, in_natural_order
from hyperinit.core.errors import warn
from hyperinit.core.layout.boxes import Shape

PURPOSE = "show what a checkpoint holds"
EXAMPLES = """\
examples:
  hyperinit inspect checkpoints/llama
  hyperinit inspect copied/model.pt --verify
  hyperinit inspect model.pdparams | grep embedding
  hyperinit inspect step-1000 --json | jq '.tensors[] | select(.chunks > 1).name'
"""


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """An entry of the JSON report. ``None`` stands for what the files do not tell."""

    name: str
    shape: Shape | None
    dtype: str
    bytes: int | None
    chunks: int
    split_dims: tuple[int, ...] | None


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help=reading.CHECKPOINT)
    parser.add_argument(
        "--verify", action="store_true", help="also read all that has a checksum, and check it"
    )
    reading.add_split(parser)


def run(arguments: argparse.Namespace) -> Report:
    contents = open_contents(arguments.checkpoint)
    entries = dotted(contents.tensors, contents.where)
    parts = [entry for entry in entries.values() if isinstance(entry, Parts)]
    dims = split_dims(parts, reading.split_of(arguments))
    tensors = [_described(name, entries[name], dims) for name in in_natural_order(entries)]
    saved_by = reading.common_saver(
        entry.tensors[0] if isinstance(entry, Parts) else entry for entry in entries.values()
    )
    files = contents.files
    data: dict[str, object] = {
        "path": str(contents.where),
        "format": contents.format,
        "saved_by": saved_by,
        "files": [{"path": path, "bytes": size} for path, size in files.items()],
        "tensors": [vars(tensor) for tensor in tensors],
    }
    verdict = ""
    if arguments.verify:
        data["checksums"] = checked = check_all(contents)
        if checked:
            verdict = f"\nChecked: {counted(checked, 'checksum')}, and all are right"
        else:
            warn(f"Nothing was verified: the files of {contents.where} carry no checksums.")
    return Report(data, lambda: _text(contents, saved_by, files, tensors) + verdict)


def _described(name: str, entry: StoredTensor | Parts, dims: dict[Parts, int | None]) -> _Tensor:
    if isinstance(entry, Parts):
        count = len(entry.tensors)
        if entry not in dims:
            return _Tensor(name, None, dtype_name(entry.tensors[0]), None, count, None)
        return dataclasses.replace(_described(name, entry.join(dims[entry]), dims), chunks=count)
    size = None if unreadable_in(recipe_of(entry)) else prod(entry.shape) * entry.dtype.itemsize
    return _Tensor(name, entry.shape, dtype_name(entry), size, *chunking_of(entry))


def _text(
    contents: Contents, saved_by: str | None, files: dict[str, int], tensors: list[_Tensor]
) -> str:
    rows = [
        [
            tensor.name,
            "?" if tensor.shape is None else shape_text(tensor.shape),
            tensor.dtype,
            "?" if tensor.bytes is None else size_text(tensor.bytes),
            _sharding(tensor),
        ]
        for tensor in tensors
    ]
    if sys.stdout.isatty():
        rows = _folded(rows)
    size = "size" if len(rows) == len(tensors) else "size of each"
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.bytes or 0
    elements = sum(prod(tensor.shape) for tensor in tensors if tensor.shape is not None)
    lines = [
        f"Path:    {contents.where}",
        f"Format:  {contents.format}" + (f", saved by {saved_by}" if saved_by else ""),
        f"Files:   {len(files):,} ({size_text(sum(files.values()))})",
        f"Tensors: {len(tensors):,} ({counted(elements, 'element')}"
        + "".join(f", {size_text(size)} of {dtype}" for dtype, size in sizes.most_common() if size)
        + ")",
    ]
    if unknown := sum(tensor.shape is None for tensor in tensors):
        lines.append(
            f"The files do not say how they split {counted(unknown, 'tensor')}, which these totals "
            "leave out. Pass --split PATTERN=DIM."
        )
    table = aligned(["tensor", "shape", "dtype", size, "saved in"], rows, right=[size])
    return "\n".join([table, "", *map(printable, lines)]).lstrip("\n")


def _folded(rows: list[list[str]]) -> list[list[str]]:
    """One row for the tensors that differ only in their layer's number."""
    alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for name, *cells in rows:
        alike.setdefault((name_pattern(name), tuple(cells)), []).append(name)
    return [[name, *cells] for (_, cells), names in alike.items() for name in fold_names(names)]


def _sharding(tensor: _Tensor) -> str:
    if tensor.chunks == 1:
        return ""
    if tensor.split_dims is None:
        return f"{tensor.chunks} chunks or copies"
    if not tensor.split_dims:
        return f"{tensor.chunks} copies"
    return f"{tensor.chunks} chunks along dim {' and '.join(map(str, tensor.split_dims))}"
