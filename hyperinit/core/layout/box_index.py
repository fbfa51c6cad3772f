"""Finds the boxes near a given one, among thousands, without looking at them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

from hyperinit.core.layout.boxes import Box

_Cell: TypeAlias = tuple[int, ...]


class BoxIndex:
    """Numbered, non-empty boxes. Each lies in a grid whose cells are about as large as it is."""

    def __init__(self) -> None:
        # By the binary logarithms of the cells' sizes, and then by the cell of a box's corner.
        self._grids: dict[_Cell, dict[_Cell, dict[int, Box]]] = {}

    def add(self, number: int, box: Box) -> None:
        scales, cell = _place(box)
        self._grids.setdefault(scales, {}).setdefault(cell, {})[number] = box

    def remove(self, number: int, box: Box) -> None:
        scales, cell = _place(box)
        grid = self._grids[scales]
        del grid[cell][number]
        if not grid[cell]:
            del grid[cell]
        if not grid:
            del self._grids[scales]

    def near(self, box: Box) -> Iterator[dict[int, Box]]:
        """Groups that hold all boxes which meet this one, each in the order of `add`."""
        if not all(box):
            return
        for scales, grid in self._grids.items():
            # A box reaches at most into the cell after its corner's.
            reach = [
                range(max((span[0] >> scale) - 1, 0), (span[-1] >> scale) + 1)
                for span, scale in zip(box, scales, strict=True)
            ]
            if math.prod(map(len, reach)) < len(grid):
                yield from filter(None, map(grid.get, itertools.product(*reach)))
            else:
                yield from (grid[c] for c in grid if all(map(range.__contains__, reach, c)))


def _place(box: Box) -> tuple[_Cell, _Cell]:
    scales = tuple((span[-1] - span[0]).bit_length() for span in box)
    return scales, tuple(span[0] >> scale for span, scale in zip(box, scales, strict=True))
