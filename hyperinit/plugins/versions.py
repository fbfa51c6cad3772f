"""The check that each built-in adapter makes of its framework, before it is first used."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterable

from hyperinit.core.errors import BackendError, listing


def check_framework(
    title: str, version: str, *, oldest: str, newest: str, private_names: Iterable[str]
) -> None:
    """Refuse a version that is too old, or lacks one of the names, such as ``"torch:_C.x"``.

    ``newest`` is the last that was tested. A later one works if it has all the names.
    """
    works = f"hyperinit works with {title} {oldest} to {newest}"
    if (0, 0) < _minor(version) < _minor(oldest):  # A build from source may call itself 0.0.0.
        raise BackendError(f"{title} {version} is too old. {works}.")
    if lacking := [name.replace(":", ".") for name in private_names if not _exists(name)]:
        raise BackendError(
            f"{title} {version} lacks {listing(lacking)}, without which weights could be wrong. "
            f"{works}. Install one of those, or upgrade hyperinit."
        )


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
