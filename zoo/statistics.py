"""Tells whether two stacks of builds could have come from the same code.

Each stack has one row for each build, and then the tensor's own dimensions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from statistics import NormalDist

import numpy as np

_QUANTILES = (0.001, 0.005, 0.02, 0.25, 0.75, 0.98, 0.995, 0.999)
_SAMPLE = 1 << 14  # values for each build, when only the shape of a distribution matters


def varying(stack: np.ndarray) -> np.ndarray:
    return (stack != stack[0]).any(axis=0)


def fixed_fault(plain: np.ndarray, ours: np.ndarray) -> str | None:
    """An element that always has one value on one side, and never that value on the other."""
    wrong = ~varying(plain) & (ours != plain[0]).all(axis=0)
    wrong |= ~varying(ours) & (plain != ours[0]).all(axis=0)
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    expected, found = (stack[(slice(2), *index)].tolist() for stack in (plain, ours))
    return f"{wrong.sum()} values differ: {list(index)} is {found} in two builds, not {expected}"


def distribution_fault(plain: np.ndarray, ours: np.ndarray, chance: float) -> str | None:
    """A region whose random elements differ in mean or spread, or a different shape overall.

    ``chance`` is that of a false alarm, for each feature and each size of region.
    """
    both = np.concatenate([plain, ours])
    random = varying(both)
    if not random.any():
        return None
    pooled = np.flatnonzero(random)
    sample = both.reshape(len(both), -1)[:, pooled[:: -(-len(pooled) // _SAMPLE)]]
    centre, scale = np.median(sample), sample.std(dtype=np.float64) or 1.0
    deviation = ((both - centre) * random / scale).astype(np.float32)
    for feature, values in (("mean", deviation), ("spread", np.abs(deviation))):
        for axis, width, sums, squares, counts in _regions(values, random):
            if (region := _outlier(sums, squares, counts, chance)) is not None:
                start = region * width
                return f"the {feature} differs in [{start}:{start + width}] of dimension {axis}"
    for quantile, edge in zip(_QUANTILES, np.quantile(sample, _QUANTILES), strict=True):
        below = (sample < edge).sum(axis=1, keepdims=True)
        if _outlier(below, below, np.array([sample.shape[1]]), chance) is not None:
            return f"the distribution differs at its {quantile} quantile"
    return None


def _regions(
    values: np.ndarray, random: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray, np.ndarray]]:
    """Sums for each build over runs of 1, 4, 16, ... indices of each dimension, up to all."""
    squares = np.square(values)
    for axis, size in enumerate(random.shape):
        others = tuple(dim - random.ndim for dim in range(random.ndim) if dim != axis)
        totals = [each.sum(others, dtype=np.float64) for each in (values, squares, random)]
        for width in (4**power for power in range((size - 1).bit_length() // 2 + 2)):
            starts = np.arange(0, size, width)
            yield axis, width, *(np.add.reduceat(each, starts, axis=-1) for each in totals)
            if width >= size:
                break


def _outlier(
    sums: np.ndarray, squares: np.ndarray, counts: np.ndarray, chance: float
) -> int | None:
    """The region in which the first half of the builds differs from the second, if any does.

    The variance of a build's mean is the larger of two estimates. The one from its elements is
    precise, but too low if they depend on each other. The one from the builds holds regardless.
    """
    counts = np.maximum(counts, 1)
    means, builds = sums / counts, len(sums) // 2
    plain, ours = means[:builds], means[builds:]
    from_elements = (squares.mean(axis=0) / counts - means.mean(axis=0) ** 2) / counts
    from_builds = (plain.var(axis=0, ddof=1) + ours.var(axis=0, ddof=1)) / 2
    error = np.sqrt(np.maximum(from_elements, from_builds) * 2 / builds) + 1e-6
    scores = np.abs(plain.mean(axis=0) - ours.mean(axis=0)) / error
    limit = -NormalDist().inv_cdf(chance / 2 / len(scores))
    return int(scores.argmax()) if scores.max() > limit else None


def twin_faults(stacks: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, str]:
    """Tensors whose random elements repeat others, anywhere in the model, on one side only."""
    names, prints = [], ([], [])
    for name, pair in stacks.items():
        # Values that often recur, as a coin's do, would be twins by chance.
        lively = [(each[1:] != each[:-1]).mean(axis=0) > 0.75 for each in pair]
        chosen = lively[0] & lively[1]
        names.append((name, int(chosen.sum())))
        for found, stack in zip(prints, pair, strict=True):
            weights = np.random.default_rng(0).uniform(1, 2, len(stack))
            found.append(sum(w * build for w, build in zip(weights, stack, strict=True))[chosen])
    if not names:
        return {}
    plain, ours = (np.concatenate(found) for found in prints)
    extra, lost = _repeat_only_in(ours, plain), _repeat_only_in(plain, ours)
    faults, start = {}, 0
    for name, size in names:
        if count := extra[start : start + size].sum():
            faults[name] = f"{count} random values repeat others, which they do not plainly"
        elif count := lost[start : start + size].sum():
            faults[name] = f"{count} random values do not repeat others, as they do plainly"
        start += size
    return faults


def _repeat_only_in(prints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where an element equals an earlier one, while on the other side the two are not even close.

    Rounding alone decides whether ``v * norm / norm`` equals ``v``.
    """
    if np.diff(np.sort(prints)).all():
        return np.zeros(len(prints), bool)
    _, first, inverse = np.unique(prints, return_index=True, return_inverse=True)
    return np.abs(others - others[first[inverse]]) > 1e-3 * np.abs(others)
