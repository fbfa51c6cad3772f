"""Puts a recipe together from parts: of several tensors, or a rank's parts of one."""

from __future__ import annotations

import itertools
import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from hyperinit.core.dtypes import DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box
from hyperinit.core.recipes.base import Mosaic, Piece, Recipe

Spans: TypeAlias = Sequence[Sequence[range]]


def fit_together(parts: Sequence[Recipe], dim: int) -> bool:
    """Whether the parts have the dimension ``dim``, and agree in all others."""
    dims = len(parts[0].shape)
    if not -dims <= dim < dims:
        return False
    dim %= dims
    return len({(len(p.shape), p.shape[:dim], p.shape[dim + 1 :]) for p in parts}) == 1


class _Concatenation(Mosaic):
    """Its pieces are in order along one dimension, so they need no index."""

    def __init__(self, parts: Sequence[Recipe], dim: int, dtype: DType) -> None:
        self._dim = dim
        self._ends = list(itertools.accumulate(part.shape[dim] for part in parts))
        pieces = []
        for part, end in zip(parts, self._ends, strict=True):
            inner = boxes.whole(part.shape)
            span = range(end - part.shape[dim], end)
            pieces.append(Piece((*inner[:dim], span, *inner[dim + 1 :]), part, inner))
        first = parts[0].shape
        super().__init__((*first[:dim], self._ends[-1], *first[dim + 1 :]), dtype, pieces)

    def _near(self, box: Box) -> Sequence[Piece]:
        if not (span := box[self._dim]):
            return []
        return self.pieces[bisect(self._ends, span[0]) : bisect(self._ends, span[-1]) + 1]


def concatenated(parts: Sequence[Recipe], dim: int, dtype: DType) -> Recipe:
    """Parts that `fit_together`, one after the other along a dimension."""
    return _Concatenation(parts, dim % len(parts[0].shape), dtype) if parts[1:] else parts[0]


def concatenated_if_alike(parts: Sequence[Recipe], dim: int) -> Recipe | None:
    """``None`` unless the parts fit and have one dtype: a framework has its own rules for those."""
    dtype = parts[0].dtype
    alike = fit_together(parts, dim) and all(part.dtype == dtype for part in parts)
    return concatenated(parts, dim, dtype) if alike else None


def joined(spans: Spans) -> Iterator[tuple[Box, Box]]:
    """Each box that runs of indices form, and its place once each dimension's runs are joined."""
    places = [
        [range(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *map(len, runs)]))]
        for runs in spans
    ]
    return zip(itertools.product(*spans), itertools.product(*places), strict=True)


def cut(recipe: Recipe, spans: Spans) -> Recipe:
    """The shard that holds the given runs of indices along each dimension."""
    shape = tuple(sum(map(len, runs)) for runs in spans)
    if shape == recipe.shape:
        return recipe
    if math.prod(map(len, spans)) == 1:
        return recipe.window(tuple(runs[0] for runs in spans))
    return Mosaic(shape, recipe.dtype, [Piece(place, recipe, box) for box, place in joined(spans)])
