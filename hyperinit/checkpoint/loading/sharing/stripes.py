"""Decides who reads which bytes. Every rank computes the same from what all of them need."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from hyperinit.checkpoint.io.needs import Run
from hyperinit.checkpoint.io.ranges import REQUEST_BYTES
from hyperinit.core.dtypes import Array

Needs: TypeAlias = Mapping[str, Array]  # one rank's runs, merged, by file

STRIPE_BYTES = REQUEST_BYTES
_SMALLEST_STRIPE = 1 << 20
# What only one rank needs is shared too, if all ranks together receive less than this for each
# request that is saved.
_WORTH_A_REQUEST = 8 << 20
GAP_BYTES = 4 << 10  # A format's headers and padding between two tensors are read along.
_ENOUGH_STRIPES = 128  # With fewer, connections stand idle while the last ones arrive.
_STATED_RUNS = 1 << 20  # by all ranks together


class Stripe(NamedTuple):
    """Runs of one file that a rank reads and, if they are shared, sends as one message."""

    file: str
    runs: list[Run]
    reader: int

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.runs)


def merged(runs: Iterable[Run], gap: int = GAP_BYTES) -> list[Run]:
    """The runs in order, joined where no more than ``gap`` bytes lie between them."""
    result: list[Run] = []
    for start, stop in sorted(runs):
        if result and start <= result[-1][1] + gap:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def stated(needs: Iterable[tuple[str, Iterable[Run]]], ranks: int) -> dict[str, list[Run]]:
    """What a rank tells the others. The narrowest gaps are closed until the message is short."""
    limit = max(_STATED_RUNS // ranks, 1)
    exact: dict[str, list[Run]] = {}
    for file, runs in needs:
        exact[file] = merged([*exact.get(file, ()), *runs])
    gaps = [b[0] - a[1] for runs in exact.values() for a, b in itertools.pairwise(runs)]
    if len(gaps) <= limit:
        return exact
    widest_closed = sorted(gaps)[-limit - 1]
    return {file: merged(runs, widest_closed) for file, runs in exact.items()}


def stripes_for(everyones: Sequence[Needs]) -> list[Stripe]:
    """In the order of the files. A long run that only one rank needs is left to that rank."""
    users: dict[str, list[int]] = {}
    for rank, needs in enumerate(everyones):
        for file in needs:
            users.setdefault(file, []).append(rank)
    short = min(_WORTH_A_REQUEST // len(everyones), _SMALLEST_STRIPE)
    shared = {
        file: _shared(np.concatenate([everyones[rank][file] for rank in ranks]), short)
        for file, ranks in users.items()
        if len(ranks) > 1
    }
    size = _stripe_size(shared)
    stripes, loads = [], np.zeros(len(everyones), np.int64)
    for file, runs in shared.items():
        readers = np.array(users[file])  # No other rank has opened the file.
        for part in _cut(runs, size):
            stripes.append(stripe := Stripe(file, part, int(readers[loads[readers].argmin()])))
            loads[stripe.reader] += stripe.size
    return stripes


def stripes_alone(needs: Mapping[str, list[Run]]) -> list[Stripe]:
    size = _stripe_size(needs)
    return [Stripe(file, part, 0) for file, runs in needs.items() for part in _cut(runs, size)]


def _stripe_size(needs: Mapping[str, list[Run]]) -> int:
    total = sum(stop - start for runs in needs.values() for start, stop in runs)
    return min(max(total // _ENOUGH_STRIPES, _SMALLEST_STRIPE), STRIPE_BYTES)


def _shared(runs: Array, short: int) -> list[Run]:
    starts, stops = runs.T
    weights = np.where(stops - starts < short, 2, 1)
    edges, places = np.unique(np.concatenate([starts, stops]), return_inverse=True)
    depth = np.bincount(places, np.concatenate([weights, -weights])).cumsum()
    [deep] = np.nonzero(depth >= 2)
    return merged(zip(edges[deep].tolist(), edges[deep + 1].tolist(), strict=True))


def _cut(runs: Iterable[Run], size: int) -> Iterator[list[Run]]:
    part: list[Run] = []
    room = size
    for start, stop in runs:
        while start < stop:
            part.append((start, start + min(stop - start, room)))
            room, start = room - (part[-1][1] - start), part[-1][1]
            if not room:
                yield part
                part, room = [], size
    if part:
        yield part
