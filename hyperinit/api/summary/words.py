"""Recipes in words, such as ``normal(0, 0.02), row 3 = 0``."""

from __future__ import annotations

import dataclasses
from collections import Counter

from hyperinit.core import boxes
from hyperinit.core.boxes import Box, Shape
from hyperinit.core.dtypes import is_floating
from hyperinit.core.recipes import (
    Cast,
    Constant,
    Draw,
    Pointwise,
    Replay,
    Sampler,
    Unknown,
    Unwritten,
    Values,
)
from hyperinit.core.sources import Mosaic, Piece, Reshape, Source, View

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_DEPTH = 6  # A recipe is a graph, and written out in full it can be exponentially long.
_LISTED = 3  # the regions, or the inputs of a replay, that are written out
_LENGTH = 120


def in_words(recipe: Source) -> str:
    words = _words(recipe, _DEPTH)
    return words if len(words) <= _LENGTH else words[: _LENGTH - 3] + "..."


def _words(source: Source, depth: int) -> str:
    match source := _content(source):
        case Constant():
            number = _number(source)
            return {"0": "zeros", "1": "ones"}.get(number, f"constant({number})")
        case Draw(distribution=Sampler() as sampler):
            return sampler.name
        case Draw():
            numbers = ", ".join(map(_rounded, dataclasses.astuple(source.distribution)))
            return f"{str(source.distribution).partition('(')[0]}({numbers})"
        case Values():
            return "known values"
        case Unwritten():
            return "unwritten"
        case Unknown():
            return "no recipe"
        case _ if depth <= 0:
            return "..."
        case Pointwise():
            return _operation(source, depth - 1)
        case Replay():  # Its inputs say less than those of a portable operation.
            inputs = [_operand(each, depth - 2) for each in source.inputs[:_LISTED]]
            inputs += ["..."] * (len(source.inputs) > _LISTED)
            return f"{source.name}({', '.join(inputs)})" if inputs else source.name
        case Mosaic():
            return _regions(source, depth - 1)
        case View() | Reshape():
            return f"view({_words(source.base, depth - 1)})"
    return type(source).__name__.lower()


def _content(source: Source) -> Source:
    """Look through casts, and through views unless they would make row numbers misleading."""
    inner, moved = source, None
    while isinstance(inner, Cast | View | Reshape):
        if moved is None and not isinstance(inner, Cast):
            moved = inner
        inner = inner.base
    return moved if moved and _has_regions(inner, _DEPTH) else inner


def _has_regions(source: Source, depth: int) -> bool:
    if isinstance(source, Mosaic):
        return len(source.inputs) > 1
    return depth > 0 and any(_has_regions(each, depth - 1) for each in source.inputs[:_LISTED])


def _number(constant: Constant) -> str:
    return _rounded(float(constant.value)) if is_floating(constant.dtype) else str(constant.value)


def _rounded(number: float) -> str:
    return f"{number:.0f}" if 1000 <= abs(number) < 1e7 else f"{number:.4g}"


def _operand(source: Source, depth: int) -> str:
    source = _content(source)
    if isinstance(source, Constant):
        return _number(source)
    words = _words(source, depth)
    return f"({words})" if isinstance(source, Mosaic) and " = " in words else words


def _operation(source: Pointwise, depth: int) -> str:
    first, operation = _content(source.inputs[0]), source.operation
    if operation == "min" and isinstance(first, Pointwise) and first.operation == "max":
        operands = (*first.inputs, source.inputs[1])
        return f"clamp({', '.join(_operand(each, depth) for each in operands)})"
    if operation not in _SIGNS:
        return f"{operation}({', '.join(_operand(each, depth) for each in source.inputs)})"
    left, right = (_operand(each, depth) for each in source.inputs)
    if _binding(first) < _binding(source):
        left = f"({left})"
    if _binding(_content(source.inputs[1])) <= _binding(source):
        right = f"({right})"
    return f"{left} {_SIGNS[operation]} {right}"


def _binding(source: Source) -> int:
    operation = source.operation if isinstance(source, Pointwise) else ""
    return {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(operation, 2)


def _regions(mosaic: Mosaic, depth: int) -> str:
    """What fills most of the tensor, then the regions that differ from that."""
    # Deep down, a look at each of many pieces would multiply.
    depth = depth if len(mosaic.pieces) <= _LISTED or depth == _DEPTH - 1 else 0
    described = [(piece, _shown(piece)) for piece in mosaic.pieces]
    words = {source: _words(source, depth) for _, source in described}
    volumes = Counter[str]()
    for piece, source in described:
        volumes[words[source]] += boxes.volume(piece.box)
    background = max(volumes, key=volumes.__getitem__, default="empty")
    others = [(piece, source) for piece, source in described if words[source] != background]
    phrases = [
        f"{_region(piece.box, mosaic.shape)} = {_operand(source, depth)}"
        for piece, source in others[:_LISTED]
    ]
    if len(others) > _LISTED:
        phrases[-1] = f"and {len(others) - _LISTED + 1} more regions"
    return ", ".join([background, *phrases])


def _shown(piece: Piece) -> Source:
    return _content(piece.source.window(piece.inner))


def _region(box: Box, shape: Shape) -> str:
    indices = [_index(span, size) for span, size in zip(box, shape, strict=True)]
    cut = [dim for dim, index in enumerate(indices) if index != ":"]
    if (cut == [0] and len(shape) > 1) or (cut == [1] and len(shape) == 2):
        dim = cut[0]
        return f"{('row', 'column')[dim]}{'s' * (len(box[dim]) > 1)} {indices[dim]}"
    return f"[{', '.join(indices)}]"


def _index(span: range, size: int) -> str:
    if len(span) == size:
        return ":"
    if len(span) == 1:
        return str(span[0])
    return f"{span[0]}:{span[-1] + 1}" + (f":{span.step}" if span.step > 1 else "")
