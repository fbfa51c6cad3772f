"""How many threads a rank computes on, and how many reads it keeps in flight."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from hyperinit.core.errors import UsageError

_READS = 16
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# These set OMP_NUM_THREADS=1 where the user set nothing: torchrun, and Paddle's launch.
_LIMITING_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "PADDLE_LOCAL_SIZE")
# Where launchers tell the ranks on this node. One that srun or mpirun may start comes first.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "PADDLE_LOCAL_SIZE",
    "MS_WORKER_NUM",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_MSRUN_LOCAL_RANKS = 8  # Its default. msrun tells only the number on all nodes.


def thread_count() -> int:
    """``HYPERINIT_THREADS``, or else this rank's share of the cores, within the user's limit."""
    return _setting("HYPERINIT_THREADS") or int(max(1, min(_share_of_cores(), _users_limit())))


def reads_in_flight() -> int:
    """They wait more than they compute, so the number of cores does not matter."""
    return _setting("HYPERINIT_READS") or _READS


def _setting(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{name} is {text!r}. Set it to a whole number above 0, or unset it.")
    return int(text)


def _first_number(name: str) -> int | None:
    """OpenMP and Slurm give lists, such as ``4,2`` and ``8(x2),4``."""
    found = re.match(r"\s*(\d+)", os.environ.get(name, ""))
    return int(found[1]) if found else None


def _share_of_cores() -> float:
    """Ranks divide their launcher's cores. One that is bound to fewer has those to itself."""
    for name in _LOCAL_RANKS:
        if ranks := _first_number(name):
            if name == "MS_WORKER_NUM":
                ranks = min(ranks, _MSRUN_LOCAL_RANKS)
            return min(_cores(os.getpid()), min(_cores(_launcher(name)), _quota()) // ranks)
    return min(_cores(os.getpid()), _quota())


def _users_limit() -> float:
    limit = _first_number("OMP_NUM_THREADS")
    if limit == 1:
        # Importing Paddle sets it too. The user's own was there when the process started.
        starts = [_launcher(name) for name in _LIMITING_LAUNCHERS if name in os.environ]
        starts += [os.getpid()] * ("paddle" in sys.modules)
        if any(_started_with(process, "OMP_NUM_THREADS") is False for process in starts):
            return math.inf
    return math.inf if limit is None else limit


def _cores(process: int) -> int:
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _launcher(variable: str) -> int:
    """The process that set a variable of ours. A shell script may stand in between."""
    process = os.getpid()
    with suppress(OSError):
        while _started_with(process, variable):
            status = (_PROC / str(process) / "stat").read_bytes()
            if not (parent := int(status.rpartition(b")")[2].split()[1])):
                break
            process = parent
    return process


def _started_with(process: int, variable: str) -> bool | None:
    """Whether a process had a variable at its start. ``None`` where the system does not tell."""
    with suppress(OSError):
        return f"\0{variable}=".encode() in b"\0" + (_PROC / str(process) / "environ").read_bytes()
    return None


@functools.cache
def _quota() -> float:
    """The cores' worth of time that this process's control groups allow, as in a container."""
    limits = [sys.maxsize]
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                root, names = _CGROUPS, ["cpu.max"]
            elif "cpu" in controllers.split(","):  # cgroup v1
                root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            inner = Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                with suppress(OSError):
                    words = " ".join((root / folder / name).read_text() for name in names).split()
                    if words[0].isdecimal():  # No limit is "max" or -1.
                        limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits)
