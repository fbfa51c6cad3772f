"""Runs one comparison in a forked child, with limits on its time and memory."""

from __future__ import annotations

import multiprocessing
import os
import resource
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from zoo.cases import Case, Framework
from zoo.compare import FAILED, MATCH, UNBUILT, WARNED, Result, compare, count_bytes, deferred

SECONDS = 120  # of processor time, so that a busy machine changes no verdict
BYTES = 6 << 30  # beyond what the parent has mapped

Report = Callable[[Result], None]
DIED = Result(FAILED, ["It crashed or ran out of time."])


def compare_in_child(framework: Framework, case: Case) -> Result:
    return in_child(partial(_compare, framework, case))


def in_child(work: Callable[[Report], None]) -> Result:
    """The child reports as it goes what the result would be if it died next. The last counts."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_limited, args=(work, writer.send))
    child.start()
    writer.close()
    result = Result(UNBUILT, ["It crashed or ran out of time."])
    try:
        while reader.poll(10 * SECONDS):
            result = reader.recv()
    except EOFError:
        pass
    finally:
        child.kill()
        child.join()
        reader.close()
    return result


def _limited(work: Callable[[Report], None], report: Report) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + BYTES, mapped + BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    work(report)


def _compare(framework: Framework, case: Case, report: Report) -> None:
    result = compare(framework, case, on_built=lambda: report(DIED))
    if case.full_size and result.verdict in (MATCH, WARNED):
        report(replace(result, details=[*result.details, "At full size it ran out of time."]))
        try:
            counted = count_bytes(deferred(framework, case.full_size, 0))
            result = replace(result, bytes=counted.bytes, replayed=counted.replayed, full_size=True)
        except Exception as error:
            result.details.append(f"At full size: {error!r}"[:400])
    report(result)
