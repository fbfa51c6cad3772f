"""Warns when one ``dtype`` for all would narrow what the model's library keeps in float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from hyperinit.core.dtypes import as_dtype
from hyperinit.core.errors import listing, warn
from hyperinit.core.filling.targets import Target
from hyperinit.plugins.registry import KnownBackend


def warn_of_narrowing(
    known: KnownBackend, model: object, targets: Sequence[Target], dtype: object
) -> None:
    if dtype is None or isinstance(dtype, Mapping) or (narrow := as_dtype(dtype)).itemsize >= 4:
        return
    from hyperinit.api.library_rules import kept_in_float32

    kept = kept_in_float32(known, model, targets, narrow)
    cast = [target for target in kept if target.deferred and target.spec.dtype == narrow]
    if names := [target.info.name for target in cast]:
        others = [name for target in set(targets) - set(kept) for name in target.own_names]
        mapping = {**dict.fromkeys(_patterns(names, others), "float32"), "*": narrow.name}
        warn(
            f"dtype={narrow.name!r} also casts {listing(names, 3)}, which the model's library "
            f"keeps in float32. To keep them so, pass dtype={mapping}."
        )


def _patterns(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Few globs that match the names and none of the others: the shortest endings that will do."""
    patterns: list[str] = []
    for name in names:
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            segments = ["*" if each.isdigit() else each for each in name.split(".")]
            endings = (".".join(["*", *segments[-n:]]) for n in range(2, len(segments)))
            fitting = (
                glob
                for glob in (*endings, ".".join(segments))
                if not any(fnmatchcase(other, glob) for other in others)
            )
            patterns.append(next(fitting, name))
    return patterns
