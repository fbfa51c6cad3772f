"""Fills a rank's shards while the stripes go by, in the order of their files.

A rank holds the stripes that it has read ahead, a window of those that have arrived, and for real
tensors a batch of shards that wait to be written. Together that stays below 256 MiB.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from hyperinit.checkpoint.io.needs import are_cached
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.received import Arrived, Receiving
from hyperinit.checkpoint.loading.sharing import scheduling
from hyperinit.checkpoint.loading.sharing.group import Group, message_for
from hyperinit.checkpoint.loading.sharing.scheduling import Names, Work
from hyperinit.checkpoint.loading.sharing.stripes import Stripe
from hyperinit.core.dtypes import Array
from hyperinit.core.filling import loop
from hyperinit.core.filling.backend import Backend, DeviceBuffer
from hyperinit.core.filling.loop import Job
from hyperinit.core.filling.threads import reads_in_flight
from hyperinit.core.filling.workers import Workers, result_of
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import is_portable

_BACKLOG = 6  # for how many stripes work may still be waiting for a thread


@dataclass
class _Shard:
    """A job that has begun."""

    memory: Array | DeviceBuffer
    replayed: dict[Recipe, Array] = field(default_factory=dict)


def fill_from_files(
    group: Group | None,
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    advance: Callable[[int], None],
    remote: bool,
) -> int:
    """Do the jobs, and return the bytes that this rank has read.

    Stripes would only add a copy to what the system has in memory, so that is left to the loop.
    """
    reading = [job for job in jobs if job.recipe.external and job.nbytes]
    recipes, sizes = [job.recipe for job in reading], [job.nbytes for job in reading]
    if not group and not remote and are_cached(recipes, sizes):
        return loop.fill(backend, jobs, keys, advance)
    others = [job for job in jobs if not (job.recipe.external and job.nbytes)]
    loop.fill(backend, others, keys, advance)
    with Workers(backend._threads()) as pool, Workers(reads_in_flight()) as readers:
        stream = _Stream(backend, keys, advance, pool, readers)
        for batch in scheduling.batches(reading):
            stream.run([each for job in batch for each in scheduling.work_of(job)], group)
    return sum(stream.reads)


class _Stream:
    """``pool`` computes, and ``readers`` wait for the storage."""

    def __init__(
        self,
        backend: Backend,
        keys: Mapping[int, Key],
        advance: Callable[[int], None],
        pool: Workers,
        readers: Workers,
    ) -> None:
        self._backend, self._keys, self._advance = backend, keys, advance
        self._pool, self._readers = pool, readers
        self.reads: list[int] = []
        self._shards: dict[int, _Shard] = {}  # by the job's id
        self._left: Counter[int] = Counter()  # each job's slabs
        self._running: deque[tuple[int, Job, Future[int]]] = deque()  # with the step that began it
        self._step = 0

    def run(self, work: list[Work], group: Group | None) -> None:
        """First what ranks share, then this rank's own stripes, and then what reads by itself."""
        self._left.update(id(each.job) for each in work)
        if group:
            work = self._share(work, group)
        names = {file: f"{n:09}" for n, file in enumerate(scheduling.runs_by_file(work))}
        direct = [each for each in work if each.is_one_long_read]
        direct.sort(key=lambda each: (each.file and names[each.file], each.runs))
        work = [each for each in work if not each.is_one_long_read]
        stripes = scheduling.own_stripes(work, names)
        messages = self._read_ahead(stripes, names, reads_in_flight(), for_itself=True)
        for each in (*self._serve(work, stripes, names, messages), *direct):
            self._start(each, [])
        self._complete(self._step)

    def _share(self, work: Sequence[Work], group: Group) -> list[Work]:
        """Return the work for which nothing was sent."""
        runs = scheduling.runs_by_file(work)
        names = {file: scheduling.identity_of(file) for file in runs}
        stripes = group.agree((names[file], each) for file, each in runs.items())
        ours = [each for each in stripes if each.reader == group.rank]
        # In several waves: reads that begin together end together, and none is sent until then.
        own = self._read_ahead(ours, names, min(max(len(ours) // 4, 4), reads_in_flight()))
        sent = (group.exchange(next(own) if s.reader == group.rank else None) for s in stripes)
        return self._serve(work, stripes, names, sent)

    def _read_ahead(
        self, stripes: Iterable[Stripe], names: Names, depth: int, for_itself: bool = False
    ) -> Iterator[Array]:
        """Each stripe's message. The reads of the first have begun when this returns."""
        files = {name: file for file, name in names.items()}

        def begin(stripe: Stripe) -> tuple[Array, list[Future[None]]]:
            read, message = partial(self._read, files[stripe.file], for_itself), message_for(stripe)
            return message, [self._readers.submit(read, *each) for each in _runs(stripe, message)]

        def messages() -> Iterator[Array]:
            while ahead:
                message, reads = ahead.popleft()
                for read in reads:
                    result_of(read)
                ahead.extend(itertools.islice(following, 1))
                yield message

        following = map(begin, stripes)
        ahead = deque(itertools.islice(following, depth))
        return messages()

    def _read(self, file: CheckpointPath, for_itself: bool, start: int, out: Array) -> None:
        if for_itself:
            file._will_read(len(out), now=True)
        file._read_into(start, out.data)
        self.reads.append(len(out))

    def _serve(
        self,
        work: Iterable[Work],
        stripes: Sequence[Stripe],
        names: Names,
        messages: Iterable[Array],
    ) -> list[Work]:
        """Start each piece of work as its bytes arrive, and return those for which none do."""
        due, kept_until, unserved = scheduling.schedule(work, stripes, names)
        window: dict[int, list[Arrived]] = {}
        for number, (stripe, message) in enumerate(zip(stripes, messages, strict=True)):
            window[number] = _runs(stripe, message)
            at_hand = [run for runs in window.values() for run in runs]
            self._step += 1
            for each in due.pop(number, ()):
                self._start(each, at_hand)
            window = {n: runs for n, runs in window.items() if kept_until.get(n, 0) > number}
            while sum(stripes[n].size for n in window) > scheduling.WINDOW_BYTES:
                del window[next(iter(window))]
            self._complete(self._step - _BACKLOG)
        return unserved

    def _start(self, work: Work, at_hand: Sequence[Arrived]) -> None:
        job = work.job
        if id(job) not in self._shards:
            self._shards[id(job)] = _Shard(loop.allocate(self._backend, job))
        shard = self._shards[id(job)]
        context = Receiving(
            self._keys, shard.replayed, reads=self.reads, file=work.file, runs=at_hand
        )
        task = partial(loop.fill_slab, job, shard.memory, work.slab, context)
        waits = work.reads_more or not at_hand
        # A framework replays on the caller's thread.
        if (work.nbytes < loop.INLINE_BYTES and not waits) or not is_portable(work.slab.recipe):
            self._count(job, task())
        else:
            pool = self._readers if waits else self._pool
            self._running.append((self._step, job, pool.submit(task)))

    def _complete(self, up_to: int) -> None:
        while self._running and self._running[0][0] <= up_to:
            _, job, future = self._running.popleft()
            self._count(job, result_of(future))

    def _count(self, job: Job, filled: int) -> None:
        self._advance(filled)
        self._left[id(job)] -= 1
        if not self._left[id(job)]:
            loop.install(self._backend, job, self._shards.pop(id(job)).memory)


def _runs(stripe: Stripe, message: Array) -> list[Arrived]:
    """Where each run lies in the stripe's message."""
    runs, at = [], 0
    for start, stop in stripe.runs:
        runs.append(Arrived(start, message[at : at + stop - start]))
        at += stop - start
    return runs
