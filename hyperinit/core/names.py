"""Tensor names: renaming, and carrying a name from the model as built to the model as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from hyperinit.core.errors import UsageTypeError

Rename: TypeAlias = Callable[[str], str] | Mapping[str, str] | None


def renamed(name: str, rename: Rename) -> str:
    """Apply a function, or the longest matching prefix of a mapping."""
    if rename is None:
        return name
    if isinstance(rename, Mapping):
        segments = name.split(".")
        for length in range(len(segments), -1, -1):
            for prefix in (".".join(segments[:length]), ".".join([*segments[:length], ""])):
                if prefix in rename:
                    new = _checked(rename[prefix], name).rstrip(".")
                    return ".".join(filter(None, [new, *segments[length:]]))
        return name
    if not callable(rename):
        raise UsageTypeError(f"rename is a function or a mapping of prefixes, not {rename!r}.")
    return _checked(rename(name), name)


def _checked(new: object, name: str) -> str:
    if not isinstance(new, str):
        raise UsageTypeError(f"rename must give a string, but gave {new!r} for {name!r}.")
    return new


def carried(name: str, built: Sequence[str], current: Sequence[str]) -> str:
    """What a built ``name`` would be now, judging by a tensor's ``built`` and ``current`` names.

    The model may have been put inside another since, or be a part of the one that was built.
    """
    pairs = [_differing_prefixes(old, new) for old in built for new in current]
    old, new = min(pairs, key=lambda pair: (all(pair), len(pair[0]) + len(pair[1])))
    segments = name.split(".")
    return ".".join(new + segments[len(old) :]) if segments[: len(old)] == old else name


def _differing_prefixes(first: str, second: str) -> tuple[list[str], list[str]]:
    a, b = first.split("."), second.split(".")
    while a and b and a[-1] == b[-1]:
        del a[-1], b[-1]
    return a, b


def is_renumbered(built: Sequence[str], name: str) -> bool:
    """Whether a name has lost or changed the layer numbers that it was built with."""
    if name in built:
        return False
    numbers = _numbers(name)
    return not any(numbers[: len(old)] == old for old in map(_numbers, built))


def _numbers(name: str) -> list[str]:
    return [segment for segment in reversed(name.split(".")) if segment.isdigit()]
