"""Boxes: regions of a tensor, as one rising ``range`` of indices per dimension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def index_of(box: Box) -> tuple[Any, ...]:
    """An index that picks the box from an array, as a view even if it has no dimensions."""
    return (*(slice(span.start, span.stop, span.step) for span in box), ...)


def row_major_strides(shape: Shape) -> Shape:
    """Strides, in elements, of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def compose(outer: Box, inner: Box) -> Box:
    """Where ``inner``, counted within ``outer``, lies in the tensor. Undoes `within`."""
    return tuple(o[i.start : i.stop : i.step] for o, i in zip(outer, inner, strict=True))


def within(outer: Box, part: Box) -> Box:
    """A non-empty part of ``outer``, counted from ``outer``'s own corner."""
    return tuple(
        range(o.index(p[0]), o.index(p[-1]) + 1, max(p.step // o.step, 1))
        for o, p in zip(outer, part, strict=True)
    )


def intersect(first: Box, second: Box) -> Box | None:
    common = []
    for a, b in zip(first, second, strict=True):
        span = _common_span(a, b)
        if not span:
            return None
        common.append(span)
    return tuple(common)


def _common_span(a: range, b: range) -> range:
    if a.step < b.step:
        a, b = b, a
    skipped = max(0, -((a.start - b.start) // a.step))
    for start in a[skipped : skipped + b.step]:
        if start in b:
            return range(start, min(a.stop, b.stop), math.lcm(a.step, b.step))
    return range(0)


def subtract(box: Box, part: Box) -> Iterator[Box]:
    """Disjoint boxes that cover what is left of ``box`` without a non-empty part of it."""
    for dim, (span, hole) in enumerate(zip(box, within(box, part), strict=True)):
        first, last = hole[0], hole[-1]
        between = range(1, hole.step) if last > first else ()
        gaps = (span[first + phase : last : hole.step] for phase in between)
        for rest in (span[:first], *gaps, span[last + 1 :]):
            if rest:
                yield (*part[:dim], rest, *box[dim + 1 :])


def slabs(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape, in row-major order, into contiguous boxes of at most ``limit`` elements."""
    box, size = whole(shape), math.prod(shape)
    if size <= limit:
        if size:
            yield box
        return
    dim, row = next(pair for pair in enumerate(row_major_strides(shape)) if pair[1] <= limit)
    rows = limit // row
    for leading in itertools.product(*box[:dim]):
        fixed = tuple(range(index, index + 1) for index in leading)
        for start in range(0, shape[dim], rows):
            yield (*fixed, box[dim][start : start + rows], *box[dim + 1 :])
