"""Runs the jobs of a `materialize` or a `load`, and says how far it came if one fails."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.loop import Job, fill, install
from hyperinit.core.filling.overflow import warn_of_overflow
from hyperinit.core.filling.progress import progress_bar
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.external import REMOTE_THREADS, prepare_all

_log = logging.getLogger(__name__)

# Does those of the jobs that it can do together with other ranks, and returns the bytes read.
Sharing: TypeAlias = Callable[
    [Backend, Sequence[Job], Mapping[int, Key], Callable[[int], None], int], int
]


def run(
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    *,
    label: str,
    progress: bool | None,
    mapped: Callable[[Recipe, DType], Array | None] | None = None,
    shared: Sharing | None = None,
) -> int:
    """Fill every shard, or take it from ``mapped``. Return the bytes read from files."""
    started = time.perf_counter()
    externals = prepare_all((job.recipe for job in jobs), announce=shared is None)
    threads = REMOTE_THREADS if any(external.remote for external in externals) else None
    try:
        for job in (job for job in jobs if not job.in_place and job.target.device == "cpu"):
            if mapped and (pages := mapped(job.recipe, job.dtype)) is not None:
                install(backend, job, pages)
        rest = [job for job in jobs if not job.done]
        total, read = sum(job.nbytes for job in rest), 0
        with progress_bar(label, total, progress, backend.rank()) as advance:
            if shared:
                read += shared(backend, rest, keys, advance, threads or backend._threads())
            read += fill(backend, [job for job in rest if not job.done], keys, advance, threads)
    except BaseException as error:
        if isinstance(error, OSError) and (externals or isinstance(error, CheckpointError)):
            kind = (
                CheckpointNotFoundError if isinstance(error, FileNotFoundError) else CheckpointError
            )
            raise kind(f"{error}\n{label} {_outcome(jobs)}") from error
        if sys.version_info >= (3, 11):
            error.add_note(f"{label} {_outcome(jobs)}")
        raise
    _log.debug(
        "%s: filled %d tensors of %d bytes and mapped %d, read %d bytes, on %d threads in %.3f s.",
        label,
        len(rest),
        total,
        len(jobs) - len(rest),
        read,
        threads or backend._threads(),
        time.perf_counter() - started,
    )
    warn_of_overflow([job.target for job in jobs if job.overflowed])
    return read


def _outcome(jobs: Sequence[Job]) -> str:
    complete = [name for job in jobs if job.done for name in job.target.own_names]
    if not complete:
        return "stopped before any tensor was changed."
    return (
        "stopped midway. These tensors are complete, and all others are as they were: "
        f"{listing(complete, len(complete))}."
    )
