"""What the machine can do at best, and what needs no framework."""

import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

from benchmarks.llamas import matrix_shapes
from benchmarks.measure import MIB, clock, scratch

_PIECE = 8 * MIB


def _on_every_core(size, work):
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda at: work(view[at : at + _PIECE], at), range(0, size, _PIECE)))
    return memory


def write_once(itemsize):
    import numpy as np

    size = sum(map(math.prod, matrix_shapes())) * itemsize
    with clock():
        memory = _on_every_core(size, lambda piece, _: np.frombuffer(piece, np.uint8).fill(1))
    assert memory[-1] == 1


def prepare_cache(cache):
    """Read every file of the Llama's checkpoints once, or drop them from the page cache."""
    for path in filter(os.path.isfile, scratch().glob("llama*/*")):
        with path.open("rb", buffering=0) as file:
            if cache == "cold":
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(_PIECE):
                    pass


def read_once(cache):
    prepare_cache(cache)
    path = scratch() / "llama" / "model.safetensors"
    with path.open("rb") as file, clock():
        memory = _on_every_core(
            path.stat().st_size, lambda to, at: os.preadv(file.fileno(), [to], at)
        )
    assert memory[8:9] == b"{"


def run_import(statement):
    with clock():
        exec(statement, {})
