"""The fill loop: allocate a shard, fill it from its recipe on several threads, install it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from hyperinit.core.dtypes import FLOAT32, Array, DType, is_floating
from hyperinit.core.errors import RecipeError
from hyperinit.core.filling.backend import Backend, DeviceBuffer
from hyperinit.core.filling.memory import HUGE_PAGE, host_array
from hyperinit.core.filling.overflow import overflowed
from hyperinit.core.filling.targets import Target, remember_layout
from hyperinit.core.filling.workers import Workers, result_of
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Context, Mosaic, Recipe, View, viewed_box
from hyperinit.core.recipes.external import External
from hyperinit.core.recipes.kinds import Cast, Draw, Sampler, is_portable

_SLAB_BYTES = 8 << 20  # one thread's task
INLINE_BYTES = 128 << 10  # Less than this is not worth handing to a thread.
_STAGED_BYTES = 64 << 20  # of extra memory, for tensors that are written in place
# Allocating this far ahead keeps the threads busy, and lets neighbours share huge pages.
_AHEAD_BYTES = 1 << 30


@dataclass
class Job:
    """Fill a target from a recipe that has its local shape."""

    target: Target
    recipe: Recipe
    in_place: bool = False  # Write into a real tensor, once all of its values are at hand.
    done: bool = False
    overflowed: bool = False

    def __post_init__(self) -> None:
        self.dtype: DType = self.target.final_dtype
        self.nbytes: int = math.prod(self.recipe.shape) * self.dtype.itemsize


class Slab(NamedTuple):
    """A ``box`` of a recipe, and its ``place`` in a shard."""

    recipe: Recipe
    box: Box
    place: Box

    def part(self, inner: Box) -> Slab:
        return Slab(self.recipe, boxes.compose(self.box, inner), boxes.compose(self.place, inner))


class _Started(NamedTuple):
    job: Job
    memory: Array | DeviceBuffer
    slabs: list[Future[int]]


def fill(
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    advance: Callable[[int], None],
) -> int:
    """Run the jobs, and return the bytes that they read from files.

    Whatever goes wrong, each tensor is either done or as it was.
    ``advance`` is told of finished bytes.
    """
    threads = backend._threads()
    pool = Workers(threads)
    running: deque[_Started] = deque()
    reads: list[int] = []
    ahead = 0

    def complete_oldest() -> None:
        nonlocal ahead
        oldest = running.popleft()
        for slab in oldest.slabs:
            advance(result_of(slab))
        install(backend, oldest.job, oldest.memory)
        ahead -= oldest.job.nbytes

    try:
        for job in jobs:
            limit = _STAGED_BYTES - job.nbytes if job.in_place else _AHEAD_BYTES
            while running and ahead > limit:
                complete_oldest()
            memory, context = allocate(backend, job), Context(keys, reads=reads)
            # Small slabs keep their results, since each row may come from the one before.
            remembering = Context(keys, context.replayed, recent={}, reads=reads)
            # A framework replays on the caller's thread, and one tensor at a time.
            inline = threads == 1 or not is_portable(job.recipe)
            slabs = []
            for part in _parts_of(job):
                if isinstance(memory, DeviceBuffer) and _draw_on(memory, *part, context):
                    advance(boxes.volume(part.box) * job.dtype.itemsize)
                    continue
                for slab in _cut(job, part):
                    if boxes.volume(slab.box) * job.dtype.itemsize < INLINE_BYTES:
                        advance(fill_slab(job, memory, slab, remembering))
                    elif inline:
                        advance(fill_slab(job, memory, slab, context))
                    else:
                        slabs.append(pool.submit(fill_slab, job, memory, slab, context))
            if slabs:
                running.append(_Started(job, memory, slabs))
                ahead += job.nbytes
            else:
                install(backend, job, memory)
        while running:
            complete_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
    return sum(reads)


def install(backend: Backend, job: Job, memory: Array | DeviceBuffer) -> None:
    """Hand a filled shard to its framework."""
    target = job.target
    if isinstance(memory, DeviceBuffer):
        memory.finish()
    if job.in_place and not isinstance(memory, DeviceBuffer):
        backend.write(target.info.tensor, memory)
    else:
        backend.install(target.info, memory, target.device)
    if target.planned:
        remember_layout(backend, target)
    job.done = True


def allocate(backend: Backend, job: Job) -> Array | DeviceBuffer:
    try:
        if job.in_place:
            memory: Array | DeviceBuffer = host_array(job.recipe.shape, job.dtype)
        else:
            memory = backend.allocate(job.recipe.shape, job.dtype, job.target.device)
    except (MemoryError, OSError, RuntimeError) as error:
        # It keeps its type, since programs catch their framework's own for lack of memory.
        wanted = f"Allocating {job.nbytes:,} bytes for {job.target.info.name!r} failed."
        if isinstance(error, RuntimeError):
            error.args = (f"{wanted} {error}",)
            raise
        raise MemoryError(f"{wanted} {error}") from error
    if job.nbytes >= HUGE_PAGE // 4 and not isinstance(memory, DeviceBuffer):
        kernel.advise_huge_pages(memory)
    return memory


def slabs_of(job: Job) -> Iterator[Slab]:
    for part in _parts_of(job):
        yield from _cut(job, part)


def _cut(job: Job, part: Slab) -> Iterable[Slab]:
    if job.nbytes <= _SLAB_BYTES:
        return [part]
    limit = _SLAB_BYTES // job.dtype.itemsize
    return map(part.part, boxes.slabs(boxes.shape_of(part.box), limit, part.recipe.order))


def fill_slab(job: Job, memory: Array | DeviceBuffer, slab: Slab, context: Context) -> int:
    """Return its bytes."""
    recipe, box, place = slab

    def produce(out: Array) -> None:
        try:
            recipe.fill(box, out, context)
        except MemoryError as error:
            raise MemoryError(f"Filling {job.target.info.name!r} failed. {error}") from error
        except RecursionError:
            raise RecipeError(
                f"Tensor {job.target.info.name!r} comes from a chain of hundreds of steps, too "
                "deep for Python to follow. Compute it inside init_on_device('cpu'), or after "
                "the fill."
            ) from None
        if not job.overflowed and overflowed(recipe, box, out, context):
            job.overflowed = True

    size = boxes.volume(box) * job.dtype.itemsize
    if isinstance(memory, DeviceBuffer):
        memory.fill(place, produce)
    else:
        produce(memory if size == job.nbytes else memory[boxes.index_of(place)])
    return size


def _parts_of(job: Job) -> Iterator[Slab]:
    """Open mosaics and plain windows, so that each part is filled in the way that suits it."""
    everything = boxes.whole(job.recipe.shape)
    # Without recursion, since a loop of joins nests as deep as it is long.
    stack = [Slab(job.recipe, everything, everything)]
    while stack:
        recipe, box, place = slab = stack.pop()
        if not all(box):
            continue
        if isinstance(recipe, Mosaic):
            for piece in reversed(list(recipe.pieces_in(box))):
                stack.append(Slab(piece.recipe, piece.inner, boxes.compose(place, piece.box)))
        elif isinstance(recipe, View) and [a.dim for a in recipe.axes] == list(range(len(box))):
            stack.append(Slab(recipe.base, viewed_box(recipe.axes, box), place))
        elif isinstance(recipe, Cast) and not _rounds_apart(recipe, job.dtype):
            stack.append(Slab(recipe.base, box, place))
        else:
            yield slab


def _rounds_apart(cast: Cast, dtype: DType) -> bool:
    """Whether a cast changes values in a way that the last one, to ``dtype``, would not."""
    widens = cast.dtype == FLOAT32 and is_floating(cast.base.dtype) and cast.base.dtype.itemsize < 4
    return cast.rounds and cast.dtype != dtype and not (widens and isinstance(cast.base, External))


def _draw_on(memory: DeviceBuffer, recipe: Recipe, box: Box, place: Box, context: Context) -> bool:
    if not isinstance(recipe, Draw) or isinstance(recipe.distribution, Sampler):
        return False
    offset, strides = boxes.positions(recipe.shape, box)
    return memory.draw(place, recipe.distribution, recipe.key(context), offset, strides)
