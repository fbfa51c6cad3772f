"""Runs the jobs of a `materialize` or a `load`, and says how far it came if one fails."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.loop import Job, fill, install
from hyperinit.core.filling.overflow import warn_of_overflow
from hyperinit.core.filling.preparing import prepare_all
from hyperinit.core.filling.progress import progress_bar
from hyperinit.core.random.stream import Key
from hyperinit.core.recipes.base import Recipe

_log = logging.getLogger(__name__)


class Reader(NamedTuple):
    """``fill`` takes the loop's place where files are read, and is told whether any is remote."""

    fill: Callable[[Backend, Sequence[Job], Mapping[int, Key], Callable[[int], None], bool], int]
    has_other_ranks: bool = False


def run(
    backend: Backend,
    jobs: Sequence[Job],
    keys: Mapping[int, Key],
    *,
    label: str,
    progress: bool | None,
    mapped: Callable[[Recipe, DType], Array | None] | None = None,
    reader: Reader | None = None,
) -> int:
    """Fill every shard, or take it from ``mapped``. Return the bytes read from files."""
    started = time.perf_counter()
    is_alone = not (reader and reader.has_other_ranks)
    externals = prepare_all((job.recipe for job in jobs), announce=is_alone)
    try:
        for job in (job for job in jobs if not job.in_place and job.target.device == "cpu"):
            if mapped and (pages := mapped(job.recipe, job.dtype)) is not None:
                install(backend, job, pages)
        rest = [job for job in jobs if not job.done]
        total = sum(job.nbytes for job in rest)
        with progress_bar(label, total, progress, backend.rank()) as advance:
            if reader and externals:
                remote = any(external.remote for external in externals)
                read = reader.fill(backend, rest, keys, advance, remote)
            else:
                read = fill(backend, rest, keys, advance)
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
        backend._threads(),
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
