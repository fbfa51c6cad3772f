"""Boxes: regions of a tensor, as one rising ``range`` of indices per dimension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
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


def slabs(shape: Shape, limit: int, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Cut a shape into boxes of at most ``limit`` elements.

    They are contiguous where dimensions lie in ``order``, slowest first. The default is row-major.
    """
    box, size = whole(shape), math.prod(shape)
    if size <= limit:
        if size:
            yield box
        return
    cuts: list[list[range]] = [[span] for span in box]
    for dim in order or range(len(shape)):
        size //= shape[dim]
        rows = max(limit // size, 1)
        cuts[dim] = [box[dim][start : start + rows] for start in range(0, shape[dim], rows)]
        if size <= limit:
            break
    yield from itertools.product(*cuts)


def positions(shape: Shape, box: Box) -> tuple[int, Shape]:
    """The row-major position of a box's first element, and the strides to its others."""
    first, stride, strides = 0, 1, []
    for size, span in zip(shape[::-1], box[::-1], strict=True):
        first += span.start * stride
        strides.append(span.step * stride)
        stride *= size
    return first, tuple(strides[::-1])


def halves(shape: Shape, dim: int | None = None) -> tuple[Box, Box]:
    """Cut a shape in two, by default along its first dimension that can be cut."""
    box = whole(shape)
    dim = next(dim for dim, size in enumerate(shape) if size > 1) if dim is None else dim
    before, span, after = box[:dim], box[dim], box[dim + 1 :]
    middle = len(span) // 2
    return (*before, span[:middle], *after), (*before, span[middle:], *after)


def of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes, in order, that hold the row-major positions from ``start`` to ``stop``."""
    if not shape:
        yield ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, inside = divmod(start, row_size)
        if not inside and (rows := (stop - start) // row_size):
            yield (range(row, row + rows), *whole(shape[1:]))
            start += rows * row_size
        else:
            end = min(row_size, inside + stop - start)
            yield from ((range(row, row + 1), *rest) for rest in of_run(shape[1:], inside, end))
            start += end - inside


def regrouped(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """For a reshape: the smallest groups of old and new dimensions that hold the same elements.

    Dimensions of size 1 are in no group, and an empty tensor has none.
    """
    if not math.prod(old):
        return []
    rest_old, rest_new = (iter([d for d, n in enumerate(s) if n > 1]) for s in (old, new))
    groups = []
    for first in rest_old:
        olds, news = [first], [next(rest_new)]
        while lead := math.prod(old[d] for d in olds) - math.prod(new[d] for d in news):
            if lead > 0:
                news.append(next(rest_new))
            else:
                olds.append(next(rest_old))
        groups.append((olds, news))
    return groups
