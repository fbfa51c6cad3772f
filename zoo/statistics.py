"""Tells whether two stacks of builds could have come from the same code.

Each stack has one row for each build, and then the tensor's own dimensions.
"""

from __future__ import annotations

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_QUANTILES = np.array([0.001, 0.005, 0.02, 0.25, 0.5, 0.75, 0.98, 0.995, 0.999])
_LEADING = 1 << 16  # elements of each tensor that are searched for repeats
_SAMPLE = 1 << 14  # values for each build, when only the shape of a distribution matters


def varying(stack: np.ndarray) -> np.ndarray:
    return (stack != stack[0]).any(axis=0)


def fixed_fault(plain: np.ndarray, ours: np.ndarray) -> str | None:
    """An element that always has one value on one side, and never that value on the other."""
    wrong = np.zeros(plain.shape[1:], bool)
    for one, other in ((plain, ours), (ours, plain)):
        if (fixed := ~varying(one)).any():
            wrong |= fixed & (other != one[0]).all(axis=0)
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    expected, found = (stack[(slice(2), *index)].tolist() for stack in (plain, ours))
    return f"{wrong.sum()} values differ: {list(index)} is {found} in two builds, not {expected}"


def distribution_fault(plain: np.ndarray, ours: np.ndarray, chance: float) -> str | None:
    """A region whose random elements differ in mean or spread, or a different shape overall.

    ``chance`` is that of a false alarm, for each feature and each size of region.
    """
    values = np.concatenate([plain, ours])
    random = varying(values)
    if not random.any():
        return None
    pooled = np.flatnonzero(random)
    sample = values.reshape(len(values), -1)[:, pooled[:: -(-len(pooled) // _SAMPLE)]]
    edges = np.sort(sample, axis=None)[(_QUANTILES * sample.size).astype(int)]
    values -= edges[len(edges) // 2]
    values *= random / values.dtype.type(sample.std(dtype=np.float64) or 1)

    regions = _regions(random.shape)
    counts = _sums(random[None].astype(np.float32), regions)[0]
    squares = _sums(np.square(values), regions)
    limits = np.concatenate(
        [np.full(len(r.starts), _limit(chance / len(r.starts))) for r in regions]
    )
    for feature, change in (("mean", np.asarray), ("spread", np.abs)):
        excess = _scores(_sums(change(values), regions), squares, counts) / limits
        if excess.max() > 1:
            places = [(each.axis, start, each.width) for each in regions for start in each.starts]
            axis, start, width = places[excess.argmax()]
            return f"the {feature} differs in [{start}:{start + width}] of dimension {axis}"

    below = np.stack([(sample < edge).sum(axis=1) for edge in edges], axis=1)
    scores = _scores(below, below, sample.shape[1])
    if scores.max() > _limit(chance):
        return f"the distribution differs at its {_QUANTILES[scores.argmax()]} quantile"
    return None


class _Regions(NamedTuple):
    """Runs of ``width`` indices that cover one dimension."""

    axis: int
    width: int
    starts: np.ndarray


def _regions(shape: tuple[int, ...]) -> list[_Regions]:
    """Runs of 1, 4, 16, ... indices of each dimension, up to the whole tensor."""
    return [
        _Regions(axis, 4**power, np.arange(0, size, 4**power))
        for axis, size in enumerate(shape)
        for power in range(((size - 1).bit_length() + 1) // 2 + (axis == 0))
    ]


def _sums(stack: np.ndarray, regions: list[_Regions]) -> np.ndarray:
    """Each build's sum in each region."""
    marginals, builds = [], len(stack)
    for size in stack.shape[1:]:
        stack = stack.reshape(builds, size, -1)
        marginals.append(stack.sum(axis=2).astype(np.float64))
        stack = stack.sum(axis=1)
    sums = [np.add.reduceat(marginals[each.axis], each.starts, axis=1) for each in regions]
    return np.concatenate(sums, axis=1)


def _scores(sums: np.ndarray, squares: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """By how many standard errors the first half of the builds differs from the second.

    The variance of a build's mean is the larger of two estimates. The one from its elements is
    precise, but too low if they depend on each other. The one from the builds holds regardless.
    """
    counts = np.maximum(counts, 1)
    means, builds = sums / counts, len(sums) // 2
    plain, ours = means[:builds], means[builds:]
    from_elements = (squares.mean(axis=0) / counts - means.mean(axis=0) ** 2) / counts
    from_builds = (plain.var(axis=0, ddof=1) + ours.var(axis=0, ddof=1)) / 2
    error = np.sqrt(np.maximum(from_elements, from_builds) * 2 / builds) + 1e-6
    return np.abs(plain.mean(axis=0) - ours.mean(axis=0)) / error


def _limit(chance: float) -> float:
    return -NormalDist().inv_cdf(chance / 2)


def twin_faults(stacks: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, str]:
    """Tensors whose random elements repeat others, anywhere in the model, on one side only."""
    names, prints = [], ([], [])
    weights = np.random.default_rng(0).uniform(1, 2, 64)
    for name, whole in stacks.items():
        pair = [each.reshape(len(each), -1)[:, :_LEADING] for each in whole]
        # Values that often recur, as a coin's do, would be twins by chance.
        lively = [(each[1:] == each[:-1]).sum(0, np.uint8) * 4 < len(each) - 1 for each in pair]
        chosen = lively[0] & lively[1]
        names.append((name, int(chosen.sum())))
        for found, stack in zip(prints, pair, strict=True):
            found.append(sum(w * build for w, build in zip(weights, stack, strict=False))[chosen])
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
