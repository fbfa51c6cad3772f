"""Glob patterns over tensor names, as plans, policies and dtypes take them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


class Patterns:
    """Exact names are looked up, so that one pattern for each tensor of a model stays cheap."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._positions = {pattern: position for position, pattern in enumerate(patterns)}
        self._globs = [pattern for pattern in self._positions if _is_glob(pattern)]

    def matching(self, names: Sequence[str]) -> list[str]:
        """The patterns that match any of a tensor's names, in their order."""
        found = {name for name in names if name in self._positions and not _is_glob(name)}
        found.update(glob for glob in self._globs if any(fnmatchcase(n, glob) for n in names))
        return sorted(found, key=self._positions.__getitem__)


def _is_glob(pattern: str) -> bool:
    return any(sign in pattern for sign in "*?[")
