"""Bytes of a file that were fetched ahead, or sent by another rank, and wait in memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.core.dtypes import Array
from hyperinit.core.recipes.base import Context


class Arrived(NamedTuple):
    start: int
    data: Array

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


@dataclass(kw_only=True)
class Receiving(Context):
    """Some runs of one file are at hand. What they lack is read from the file itself."""

    file: CheckpointPath | None
    runs: Sequence[Arrived]  # in order

    def parts(self, start: int, stop: int) -> Iterator[Arrived]:
        """What is at hand between two offsets."""
        first = bisect.bisect(self.runs, start, key=lambda run: run.stop)
        last = bisect.bisect_left(self.runs, stop, key=lambda run: run.start)
        for run in self.runs[first:last]:
            begin = max(start, run.start)
            yield Arrived(begin, run.data[begin - run.start : stop - run.start])
