"""Fills a rank's shards while the shared bytes go by, in the order of their files.

A rank holds the stripes that it has read ahead, a window of those that have arrived, and for real
tensors a batch of shards that wait to be written. Together that stays below 256 MiB.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import FileRange, Receiving
from hyperinit.checkpoint.loading.sharing.group import Group, message_for
from hyperinit.checkpoint.loading.sharing.received import (
    Arrived,
    Need,
    Received,
    halves,
    identity_of,
    needs_of,
)
from hyperinit.checkpoint.loading.sharing.stripes import STRIPE_BYTES, Run, Stripe, coarsened
from hyperinit.core.dtypes import Array
from hyperinit.core.filling import loop
from hyperinit.core.filling.backend import Backend, DeviceBuffer
from hyperinit.core.filling.loop import Job, Slab
from hyperinit.core.filling.workers import Workers
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import is_portable

_READ_AHEAD = 6  # stripes
_WINDOW_BYTES = 64 << 20  # how far back in a file a slab's bytes may lie
_BACKLOG = 3  # for how many stripes slabs may still be waiting for a thread
_BATCH_BYTES = 64 << 20  # of real tensors, by their global sizes, so that all ranks cut alike
_STATED_RUNS = 1 << 19  # by all ranks together


@dataclass
class _Work:
    """A slab, and the runs of one file that it hopes to be sent."""

    job: Job
    slab: Slab
    file: CheckpointPath | None
    runs: list[Run]


@dataclass
class _Shard:
    """A job that has begun."""

    memory: Array | DeviceBuffer
    replayed: dict[Recipe, Array] = field(default_factory=dict)


def stream(
    group: Group,
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    advance: Callable[[int], None],
    threads: int,
) -> int:
    """Do the jobs that need anything of a file, and return the bytes that this rank has read."""
    reads: list[int] = []
    with Workers(threads) as pool, Workers(_READ_AHEAD) as readers:
        for batch in _batches(jobs):
            work = [each for job in batch for each in _work_of(job)]
            _Stream(group, backend, keys, advance, reads, pool, readers).run(work)
    return sum(reads)


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """A deferred tensor is filled where it will stay, so any number can be under way."""
    if deferred := [job for job in jobs if job.recipe.external and not job.in_place]:
        yield deferred
    batch: list[Job] = []
    room = _BATCH_BYTES
    for job in (job for job in jobs if job.recipe.external and job.in_place):
        size = math.prod(job.target.spec.shape) * job.dtype.itemsize
        if batch and size > room:
            yield batch
            batch, room = [], _BATCH_BYTES
        batch.append(job)
        room -= size
    if batch:
        yield batch


def _work_of(job: Job) -> Iterator[_Work]:
    """Slabs that lie close together in their file: a column's is spread over much more."""
    stack = [(slab, needs_of(slab.recipe, slab.box)) for slab in loop.slabs_of(job)][::-1]
    while stack:
        slab, needs = stack.pop()
        main = _main(needs)
        if main and main.size > STRIPE_BYTES and boxes.volume(slab.box) > 1:
            parts = [slab.part(half) for half in halves(slab.recipe, slab.box)]
            smaller = [(part, needs_of(part.recipe, part.box)) for part in parts]
            if all(main not in each for _, each in smaller):  # Otherwise it is computed whole.
                stack += reversed(smaller)
                continue
        near = [n for n in needs if main and n.file is main.file and _is_in_window(n, main.stop)]
        yield _Work(job, slab, near[0].file if near else None, [(n.start, n.stop) for n in near])


def _main(needs: Sequence[Need]) -> Need | None:
    """The longest, and of equals the last: the others can be kept until it arrives."""
    return max(needs, key=lambda need: (need.size, need.stop), default=None)


def _is_in_window(need: Need, end: int) -> bool:
    return end - _WINDOW_BYTES <= need.start and need.stop <= end


class _Stream:
    """One batch's exchange."""

    def __init__(
        self,
        group: Group,
        backend: Backend,
        keys: Mapping[int, Key],
        advance: Callable[[int], None],
        reads: list[int],
        pool: Workers,
        readers: Workers,
    ) -> None:
        self._group, self._backend, self._keys, self._advance = group, backend, keys, advance
        self._reads, self._pool, self._readers = reads, pool, readers
        self._identity = functools.cache(identity_of)
        self._shards: dict[int, _Shard] = {}  # by the job's id
        self._left: Counter[int] = Counter()  # each job's slabs
        self._running: deque[tuple[int, Job, Future[int]]] = deque()  # with the stripe's number

    def run(self, work: Sequence[_Work]) -> None:
        self._left.update(id(each.job) for each in work)
        files: dict[str, CheckpointPath] = {}
        needs: dict[str, list[Run]] = {}
        for each in work:
            if each.file:
                files[self._identity(each.file)] = each.file
                needs.setdefault(self._identity(each.file), []).extend(each.runs)
        stripes = self._group.agree(coarsened(needs, max(_STATED_RUNS // self._group.size, 256)))
        due = self._schedule(work, stripes)
        own = (each for each in stripes if each.reader == self._group.rank)
        reading = (self._readers.submit(self._read, files[each.file], each) for each in own)
        ahead = deque(itertools.islice(reading, _READ_AHEAD))
        window: deque[Arrived] = deque()
        for number, stripe in enumerate(stripes):
            is_ours = stripe.reader == self._group.rank
            data = self._group.exchange(ahead.popleft().result() if is_ours else None)
            ahead.extend(itertools.islice(reading, is_ours))
            if stripes[number - 1].file != stripe.file:
                window.clear()
            while (
                window and window[0].start + len(window[0].data) < stripe.runs[0][0] - _WINDOW_BYTES
            ):
                window.popleft()
            for start, stop in stripe.runs:
                window.append(Arrived(start, data[: stop - start]))
                data = data[stop - start :]
            self._start(due.pop(number, []), number, list(window))
            self._complete(number - _BACKLOG)
        self._start(due.pop(None, []), len(stripes), [])
        self._complete(len(stripes))

    def _schedule(
        self, work: Sequence[_Work], stripes: Sequence[Stripe]
    ) -> dict[int | None, list[_Work]]:
        """Each slab under the last stripe that has bytes for it, or under ``None``."""
        sent: dict[str, list[tuple[int, int, int]]] = {}
        for number, stripe in enumerate(stripes):
            sent.setdefault(stripe.file, []).extend((*run, number) for run in stripe.runs)
        due: dict[int | None, list[_Work]] = {}
        for each in work:
            runs = sent.get(self._identity(each.file), []) if each.file else []
            before = bisect.bisect(runs, (max((stop for _, stop in each.runs), default=0),))
            is_sent = before and runs[before - 1][1] > min(each.runs)[0]
            due.setdefault(runs[before - 1][2] if is_sent else None, []).append(each)
        return due

    def _read(self, file: CheckpointPath, stripe: Stripe) -> Array:
        rest = message = message_for(stripe)
        for start, stop in stripe.runs:
            file._read_into(start, rest[: stop - start].data)
            rest = rest[stop - start :]
        self._reads.append(stripe.size)
        return message

    def _start(self, work: Sequence[_Work], number: int, window: Sequence[Arrived]) -> None:
        received = Received(window, self._reads)
        for each in work:
            job = each.job
            if id(job) not in self._shards:
                self._shards[id(job)] = _Shard(loop.allocate(self._backend, job))
            shard, supply = (
                self._shards[id(job)],
                functools.partial(self._supply, each.file, received),
            )
            context = Receiving(self._keys, shard.replayed, reads=self._reads, supply=supply)
            task = functools.partial(loop.fill_slab, job, shard.memory, each.slab, context)
            if is_portable(each.slab.recipe):
                self._running.append((number, job, self._pool.submit(task)))
            else:  # A framework replays on the caller's thread.
                self._count(job, task())

    def _supply(
        self,
        file: CheckpointPath | None,
        received: Received,
        place: FileRange,
        box: Box,
        out: Array,
    ) -> bool:
        return place.file is file and received.fill(place, box, out)

    def _complete(self, up_to: int) -> None:
        while self._running and self._running[0][0] <= up_to:
            _, job, future = self._running.popleft()
            self._count(job, future.result())

    def _count(self, job: Job, filled: int) -> None:
        self._advance(filled)
        self._left[id(job)] -= 1
        if not self._left[id(job)]:
            loop.install(self._backend, job, self._shards.pop(id(job)).memory)
