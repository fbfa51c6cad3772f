"""Cuts jobs into work that can be done while the stripes go by, and says when. It reads nothing."""

from __future__ import annotations

import bisect
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from hyperinit.checkpoint.io.needs import Need, Run, needs_of
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import REQUEST_GAP_BYTES, FileRange
from hyperinit.checkpoint.loading.sharing.stripes import (
    GAP_BYTES,
    STRIPE_BYTES,
    Stripe,
    merged,
    stripes_alone,
)
from hyperinit.core.filling import loop
from hyperinit.core.filling.loop import Job, Slab
from hyperinit.core.layout import boxes

Names: TypeAlias = Mapping[CheckpointPath, str]  # what stripes call each file

WINDOW_BYTES = 64 << 20  # of stripes that are kept for work that is not yet due
_BATCH_BYTES = 64 << 20  # of shards that wait to be written into real tensors
_SMALL_NEED = 64 << 10  # Scales, say. Their stripe is kept however far they lie from their values.
_LONG_READ = 1 << 20


@dataclass
class Work:
    """A slab, and the runs of one file that it waits for."""

    job: Job
    slab: Slab
    file: CheckpointPath | None
    runs: list[Run]
    reads_more: bool  # than those runs

    @property
    def nbytes(self) -> int:
        return boxes.volume(self.slab.box) * self.job.dtype.itemsize

    @property
    def is_one_long_read(self) -> bool:
        """Whether it can go from a local file straight into its shard, with no stripe between."""
        recipe, size = self.slab.recipe, self.nbytes
        return (
            size >= _LONG_READ
            and isinstance(recipe, FileRange)
            and not recipe.remote
            and recipe.dtype == self.job.dtype
            and recipe.order == tuple(range(len(recipe.shape)))
            and [stop - start for start, stop in self.runs] == [size]
        )


class Schedule(NamedTuple):
    due: dict[int, list[Work]]  # under the last stripe that has bytes for it
    kept_until: dict[int, int]  # for each stripe that is of use here
    unserved: list[Work]


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """A deferred tensor is filled where it will stay, so any number can be under way."""
    if deferred := [job for job in jobs if not job.in_place]:
        yield deferred
    batch: list[Job] = []
    room = _BATCH_BYTES
    for job in (job for job in jobs if job.in_place):
        # By the first shard, which is the largest, so that all ranks cut alike.
        spec = job.target.spec
        first = spec.local_shape(spec.mesh.ranks[0]) if spec.mesh else spec.shape
        size = max(math.prod(first) * job.dtype.itemsize, job.nbytes)
        if batch and size > room:
            yield batch
            batch, room = [], _BATCH_BYTES
        batch.append(job)
        room -= size
    if batch:
        yield batch


def work_of(job: Job) -> Iterator[Work]:
    for whole in loop.slabs_of(job):
        for slab, needs in _close_together(whole):
            main = _main(needs)
            awaited = [need for need in needs if main and _is_kept_for(main, need)]
            runs = [run for need in awaited for run in need.runs]
            file = awaited[0].file if awaited else None
            yield Work(job, slab, file, runs, not needs or len(awaited) < len(needs))


def _close_together(slab: Slab) -> list[tuple[Slab, list[Need]]]:
    """Parts that each span about a stripe of their file: a slab of columns spans much more."""
    needs = needs_of(slab.recipe, slab.box)
    if (main := _main(needs)) and main.size > STRIPE_BYTES:
        limit = max(boxes.volume(slab.box) * STRIPE_BYTES // main.size, 1)
        inner = boxes.slabs(boxes.shape_of(slab.box), limit, slab.recipe.order)
        parts = ((part, needs_of(part.recipe, part.box)) for part in map(slab.part, inner))
        if main not in (first := next(parts))[1]:  # Otherwise it is computed whole.
            return [first, *parts]
    return [(slab, needs)]


def _main(needs: Sequence[Need]) -> Need | None:
    """The longest, and of equals the last: the others can be kept until it arrives."""
    return max(needs, key=lambda need: (need.size, need.stop), default=None)


def _is_kept_for(main: Need, need: Need) -> bool:
    is_before = need.file is main.file and need.stop <= main.stop
    return is_before and (main.stop - need.start <= WINDOW_BYTES or need.size <= _SMALL_NEED)


def runs_by_file(work: Iterable[Work]) -> dict[CheckpointPath, list[Run]]:
    runs: dict[CheckpointPath, list[Run]] = {}
    for each in work:
        if each.file:
            runs.setdefault(each.file, []).extend(each.runs)
    return runs


def identity_of(file: CheckpointPath) -> str:
    """Equal on two ranks only if they have opened one version of one file."""
    return hashlib.sha256(ascii((str(file), file.size, file._version)).encode()).hexdigest()[:32]


def own_stripes(work: Iterable[Work], names: Names) -> list[Stripe]:
    """What a rank reads for itself. A request to a server costs more than a short gap."""
    needs = {
        names[file]: merged(runs, GAP_BYTES if file._local else REQUEST_GAP_BYTES)
        for file, runs in runs_by_file(work).items()
    }
    return stripes_alone(needs)


def schedule(work: Iterable[Work], stripes: Sequence[Stripe], names: Names) -> Schedule:
    sent: dict[str, list[tuple[int, int, int]]] = {}
    for number, stripe in enumerate(stripes):
        sent.setdefault(stripe.file, []).extend((*run, number) for run in stripe.runs)
    result = Schedule({}, {}, [])
    for each in work:
        runs = sent.get(names[each.file], []) if each.file else []
        used = {
            number
            for start, stop in each.runs
            for _, end, number in runs[
                max(bisect.bisect(runs, (start,)) - 1, 0) : bisect.bisect(runs, (stop,))
            ]
            if end > start
        }
        if not used:
            result.unserved.append(each)
            continue
        result.due.setdefault(last := max(used), []).append(each)
        for number in used:
            result.kept_until[number] = max(last, result.kept_until.get(number, 0))
    return result
