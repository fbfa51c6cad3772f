"""A progress bar over bytes, which stays out of the way of short jobs and of log files."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE = 1.0  # seconds


@contextmanager
def progress_bar(
    label: str, total: int, show: bool | None, rank: int | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished bytes. ``show=None`` waits for work to prove long."""
    at_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (show or (show is None and at_terminal and not rank)):
        yield lambda count: None
        return
    due = time.monotonic() + (0 if show else _PATIENCE)
    done, update = 0, None

    def advance(count: int) -> None:
        nonlocal done, update
        done += count
        if update is None and time.monotonic() >= due:
            update = stack.enter_context(_bar(label, total))
        if update:
            update(done)

    with ExitStack() as stack:
        advance(0)
        yield advance


@contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
