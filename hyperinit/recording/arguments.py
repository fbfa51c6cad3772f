"""The values in an operator's arguments or results, however these are nested."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists, tuples, dictionaries and slices around changed values."""
    if isinstance(tree, list | tuple):
        branches = [map_leaves(branch, change) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, dict):
        return {key: map_leaves(branch, change) for key, branch in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), change))
    return change(tree)


def leaves(tree: Any, kind: type = object) -> list[Any]:
    """The values of one class, in the order in which `map_leaves` meets them."""
    found: list[Any] = []
    map_leaves(tree, found.append)
    return [leaf for leaf in found if isinstance(leaf, kind)]
