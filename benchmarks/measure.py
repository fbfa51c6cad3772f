"""Runs one contender in a fresh process. Linux only: it reads memory from /proc."""

import gc
import importlib
import json
import mmap
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MIB = 2**20
_RECYCLED = 4096 * MIB
_SETTLING_SECONDS = 4
_STARTED = time.monotonic()
_figures = {}


@dataclass(frozen=True)
class Contender:
    """A function of a module here, which sets up, and then works inside ``with clock():``."""

    label: str
    function: str
    arguments: tuple = ()
    environment: tuple = ()  # pairs of a variable and its value

    def run(self, folder, recycled=False):
        command = [sys.executable, "-m", __name__, self.function, json.dumps(self.arguments)]
        done = subprocess.run(
            [*command, folder, "recycled" if recycled else "idle"],
            env={**os.environ, **dict(self.environment)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{self.label} failed:\n{done.stderr}")
        return json.loads(re.search("^FIGURES (.*)", done.stdout, re.MULTILINE)[1])


def _memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextmanager
def clock():
    """Measure seconds, and how far resident memory peaks above where it stood."""
    gc.collect()
    if sys.argv[4] == "recycled":
        _recycle_memory()
    else:  # A contender with few imports must not inherit what the one before has just freed.
        time.sleep(max(0, _SETTLING_SECONDS - (time.monotonic() - _STARTED)))
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _memory("VmRSS"), time.perf_counter()
    yield
    note(seconds=time.perf_counter() - start, peak=_memory("VmHWM") - before)


def _recycle_memory():
    """A hypervisor may take free pages back, and then the next fault on each is its own."""
    with mmap.mmap(-1, _RECYCLED, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(_RECYCLED // 4096)


def note(**figures):
    _figures.update(figures)


def scratch():
    """The folder that all contenders of a run share."""
    return Path(sys.argv[3])


if __name__ == "__main__":
    from benchmarks import measure  # The contenders' copy of this module holds the figures.

    module, function = sys.argv[1].split(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), function)(*json.loads(sys.argv[2]))
    print("\nFIGURES", json.dumps(measure._figures))
