"""Folds the names and recipes of repeated layers into one line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from hyperinit.api.summary.text import number_ranges

_LAYER_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,17})(?![^.])")
_NUMBER = re.compile(r"(?<![\w.])(-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")


def name_pattern(name: str) -> tuple[str, ...]:
    """What a name has in common with its counterparts in other layers."""
    return tuple(_LAYER_NUMBER.split(name)[::2])


def fold_names(names: Iterable[str]) -> list[str]:
    """Few names such as ``layers.{0-31}.weight``, which stand for exactly the given ones."""
    by_pattern: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        parts = _LAYER_NUMBER.split(name)
        by_pattern.setdefault(tuple(parts[::2]), []).append(parts)
    folded: list[str] = []
    for alike in by_pattern.values():
        for at in reversed(range(1, len(alike[0]), 2)):
            numbers: dict[tuple[str, ...], list[int]] = {}
            for parts in alike:
                numbers.setdefault((*parts[:at], *parts[at + 1 :]), []).append(int(parts[at]))
            alike = [[*rest[:at], _braced(each), *rest[at:]] for rest, each in numbers.items()]
        folded += map("".join, alike)
    return folded


def _braced(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    return "{" + ",".join(number_ranges(numbers)) + "}"


def recipe_pattern(words: str) -> tuple[str, ...]:
    """A recipe without its numbers."""
    return tuple(_NUMBER.split(words)[::2])


def fold_recipes(recipes: Sequence[str]) -> str:
    """Recipes of one pattern, with a range for each number that varies: ``normal(0, 0.1..0.2)``."""
    return "".join(
        parts[0] if len(set(parts)) == 1 else f"{min(parts, key=float)}..{max(parts, key=float)}"
        for parts in zip(*map(_NUMBER.split, recipes), strict=True)
    )
