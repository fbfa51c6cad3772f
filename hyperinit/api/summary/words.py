"""Recipes in words, such as ``normal(0, 0.02), row 3 = 0``."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter

from hyperinit.core.dtypes import is_floating
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.recipes.base import Mosaic, Piece, Recipe, Reshape, View, walk
from hyperinit.core.recipes.external import externals_in
from hyperinit.core.recipes.kinds import (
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

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_DEPTH = 6  # A recipe is a graph, and written out in full it can be exponentially long.
_LISTED = 3  # the regions, or the inputs of a replay, that are written out
_LENGTH = 120


def in_words(recipe: Recipe) -> str:
    words = _words(recipe, _DEPTH)
    return words if len(words) <= _LENGTH else words[: _LENGTH - 3] + "..."


def _words(recipe: Recipe, depth: int) -> str:
    match recipe := _content(recipe):
        case Constant():
            number = _number(recipe)
            return {"0": "zeros", "1": "ones"}.get(number, f"constant({number})")
        case Draw(distribution=Sampler() as sampler):
            return sampler.name
        case Draw():
            numbers = ", ".join(map(_rounded, dataclasses.astuple(recipe.distribution)))
            return f"{str(recipe.distribution).partition('(')[0]}({numbers})"
        case Values():
            return "known values"
        case Unwritten():
            return "unwritten"
        case Unknown():
            return "no recipe"
        case _ if recipe.external and all(map(_only_reads, walk(recipe))):
            return ", ".join(sorted({os.path.basename(e.source) for e in externals_in(recipe)}))
        case _ if depth <= 0:
            return "..."
        case Pointwise():
            return _operation(recipe, depth - 1)
        case Replay():  # Its inputs say less than those of a portable operation.
            inputs = [_operand(each, depth - 2) for each in recipe.inputs[:_LISTED]]
            inputs += ["..."] * (len(recipe.inputs) > _LISTED)
            return f"{recipe.name}({', '.join(inputs)})" if inputs else recipe.name
        case Mosaic():
            return _regions(recipe, depth - 1)
        case View() | Reshape():
            return f"view({_words(recipe.base, depth - 1)})"
    return type(recipe).__name__.lower()


def _only_reads(step: Recipe) -> bool:
    """Stacked, reshaped and dequantised tensors still go by the names of their files."""
    return step.external and not isinstance(step, Pointwise | Replay)


def _content(recipe: Recipe) -> Recipe:
    """Look through casts, and through views unless they would make row numbers misleading."""
    inner, moved = recipe, None
    while isinstance(inner, Cast | View | Reshape):
        if moved is None and not isinstance(inner, Cast):
            moved = inner
        inner = inner.base
    return moved if moved and _has_regions(inner, _DEPTH) else inner


def _has_regions(recipe: Recipe, depth: int) -> bool:
    if isinstance(recipe, Mosaic):
        return len(recipe.inputs) > 1
    return depth > 0 and any(_has_regions(each, depth - 1) for each in recipe.inputs[:_LISTED])


def _number(constant: Constant) -> str:
    return _rounded(float(constant.value)) if is_floating(constant.dtype) else str(constant.value)


def _rounded(number: float) -> str:
    return f"{number:.0f}" if 1000 <= abs(number) < 1e7 else f"{number:.4g}"


def _operand(recipe: Recipe, depth: int) -> str:
    recipe = _content(recipe)
    if isinstance(recipe, Constant):
        return _number(recipe)
    words = _words(recipe, depth)
    return f"({words})" if isinstance(recipe, Mosaic) and " = " in words else words


def _operation(recipe: Pointwise, depth: int) -> str:
    first, operation = _content(recipe.inputs[0]), recipe.operation
    if operation == "min" and isinstance(first, Pointwise) and first.operation == "max":
        operands = (*first.inputs, recipe.inputs[1])
        return f"clamp({', '.join(_operand(each, depth) for each in operands)})"
    if operation not in _SIGNS:
        return f"{operation}({', '.join(_operand(each, depth) for each in recipe.inputs)})"
    left, right = (_operand(each, depth) for each in recipe.inputs)
    if _binding(first) < _binding(recipe):
        left = f"({left})"
    if _binding(_content(recipe.inputs[1])) <= _binding(recipe):
        right = f"({right})"
    return f"{left} {_SIGNS[operation]} {right}"


def _binding(recipe: Recipe) -> int:
    operation = recipe.operation if isinstance(recipe, Pointwise) else ""
    return {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(operation, 2)


def _regions(mosaic: Mosaic, depth: int) -> str:
    """What fills most of the tensor, then the regions that differ from that."""
    # Deep down, a look at each of many pieces would multiply.
    depth = depth if len(mosaic.pieces) <= _LISTED or depth == _DEPTH - 1 else 0
    described = [(piece, _shown(piece)) for piece in mosaic.pieces]
    words = {recipe: _words(recipe, depth) for _, recipe in described}
    volumes = Counter[str]()
    for piece, recipe in described:
        volumes[words[recipe]] += boxes.volume(piece.box)
    background = max(volumes, key=volumes.__getitem__, default="empty")
    others = [(piece, recipe) for piece, recipe in described if words[recipe] != background]
    phrases = [
        f"{_region(piece.box, mosaic.shape)} = {_operand(recipe, depth)}"
        for piece, recipe in others[:_LISTED]
    ]
    if len(others) > _LISTED:
        phrases[-1] = f"and {len(others) - _LISTED + 1} more regions"
    return ", ".join([background, *phrases])


def _shown(piece: Piece) -> Recipe:
    return _content(piece.recipe.window(piece.inner))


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
