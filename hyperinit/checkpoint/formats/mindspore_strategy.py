"""MindSpore's strategy files, in protobuf or JSON: how each parameter was split among ranks."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hyperinit.checkpoint.formats.protobuf import Field, MessageReader
from hyperinit.checkpoint.io.damage import read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.tensors import sizes
from hyperinit.core.layout.boxes import Shape


@dataclass(frozen=True)
class Split:
    """One parameter's layout within its pipeline stage.

    Attributes:
        mesh: The sizes of the device matrix. Ranks count through it row-major.
        axes: For each dimension, the mesh axes that cut it, the outermost first.
        optimizer_parts: Into how many parts the replicas of a slice cut its rows further.
        reordered: It has a manual split or fields, which change the order of its elements.
    """

    mesh: Shape
    axes: tuple[tuple[int, ...], ...]
    optimizer_parts: int
    reordered: bool

    def parts(self, ndim: int) -> Shape:
        return tuple(count for _, count in self._cuts(0, ndim))

    def position(self, rank: int, ndim: int) -> Shape:
        """Which part along each dimension a rank holds."""
        return tuple(index for index, _ in self._cuts(rank, ndim))

    def _cuts(self, rank: int, ndim: int) -> list[tuple[int, int]]:
        def along(axes: Sequence[int]) -> tuple[int, int]:
            index, count = 0, 1
            for axis in axes:
                size = self.mesh[axis]
                index = index * size + rank // math.prod(self.mesh[axis + 1 :]) % size
                count *= size
            return index, count

        cuts = [along(axes) for axes in self.axes] if any(self.axes) else [(0, 1)] * ndim
        if self.optimizer_parts:
            unused = [a for a in range(len(self.mesh)) if not any(a in used for used in self.axes)]
            replica, replicas = along(unused)
            parts = replicas if self.optimizer_parts < 0 else self.optimizer_parts
            cuts[0] = (cuts[0][0] * parts + replica % parts, cuts[0][1] * parts)
        return cuts


def is_strategy(file: CheckpointPath) -> bool:
    if _is_json(file):
        return b'"current_stage"' in file.head or b'"parallel_layout_item"' in file.head
    return bool(re.match(rb"\x08[\x00-\x7f][\x12\x1a][\x80-\xff]{0,4}[\x00-\x7f]\x0a", file.head))


def _is_json(file: CheckpointPath) -> bool:
    return file.head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def read_strategy(file: CheckpointPath) -> Iterator[tuple[str, int, Split]]:
    """Each parameter's name, pipeline stage and split."""
    stage, layouts = _from_json(file) if _is_json(file) else _from_protobuf(file)
    for name, layout in layouts.items():
        merged = re.fullmatch(r"(\d{1,6})-(.+)", name)  # as merge_pipeline_strategys spells it
        split = _split(file, layout)
        yield (merged[2], int(merged[1]), split) if merged else (name, stage, split)


def _split(file: CheckpointPath, layout: dict[str, Any]) -> Split:
    mesh = sizes(file, layout["dev_matrix"])
    # The tensor map counts mesh axes from the right, and has -1 for none.
    from_right = dict(enumerate(reversed(range(len(mesh)))))
    entries = (each if isinstance(each, list) else [each] for each in layout["tensor_map"])
    axes = tuple(tuple(from_right[axis] for axis in entry if axis != -1) for entry in entries)
    used = [axis for entry in axes for axis in entry]
    parts = int(layout.get("opt_weight_shard_size") or 0)
    if 0 in mesh or len(set(used)) < len(used) or not -1 <= parts <= math.prod(mesh):
        raise ValueError("a layout does not fit its device matrix")
    reordered = bool(layout.get("param_split_shape") or layout.get("field"))
    return Split(mesh, axes, parts if layout.get("opt_weight_shard_step") else 0, reordered)


def _from_json(file: CheckpointPath) -> tuple[int, dict[str, Any]]:
    strategy = read_json(file, 0, file.size)
    stages = [item["stage"] for item in (strategy.get("parallel_strategy_item") or {}).values()]
    return int(stages[0]) if stages else 0, strategy["parallel_layout_item"]


def _from_protobuf(file: CheckpointPath) -> tuple[int, dict[str, Any]]:
    """The same as the JSON holds."""
    reader = MessageReader(file)
    strategy = reader.fields(range(file.size))

    def lists(messages: list[Field]) -> list[list[int]]:
        return [reader.numbers(reader.fields(message)[1]) for message in messages]

    layouts = {}
    for item in map(reader.fields, strategy[3]):
        layout = reader.fields(item[2][0])
        maps = lists(layout[2])
        layouts[reader.text(item[1][0])] = {
            "dev_matrix": lists(layout[1])[0],
            "tensor_map": maps[0] if len(maps) == 1 else [each for each in maps if each],
            "param_split_shape": any(lists(layout[3])),
            "field": sum(reader.numbers(layout[5])),
            "opt_weight_shard_step": sum(reader.numbers(layout[6])),
            "opt_weight_shard_size": sum(reader.numbers(layout[7])),
        }
    stages = lists(reader.fields(strategy[2][0])[2]) if strategy[2] else []
    return sum(stages[0]) if stages else 0, layouts
