"""Mutates a checkpoint's files, in a process without any framework and with capped resources.

Opening and reading each mutant must succeed or raise one of our errors. For a longer run than
CI's, set ``HYPERINIT_FUZZ_ROUNDS``.
"""

import contextlib
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import hyperinit
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats.checksums import check_all
from hyperinit.checkpoint.formats.plain_values import plain_values
from hyperinit.checkpoint.stored.contents import Checkpoint

ROUNDS = int(os.environ.get("HYPERINIT_FUZZ_ROUNDS", "150"))
MEMORY_BYTES = 1 << 30
CPU_SECONDS = 3  # for each mutant
EXTREMES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 8, b"9" * 9, b"-"]
ZIP_CHECKSUM = re.compile(rb"(PK\x01\x02.{12}).{4}", re.S)


def fuzz(*paths, split=None, without_checksums=False):
    """Each path is a file or a folder that holds a good checkpoint.

    Without the checksums of its zip archives, mutations reach their pickles.
    """
    for path in paths if without_checksums else ():
        for file in files_in(path):
            file.write_bytes(ZIP_CHECKSUM.sub(rb"\1\0\0\0\0", file.read_bytes()))
    command = [sys.executable, __file__, json.dumps(split or {}), *map(str, paths)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def files_in(path):
    return sorted(f for f in path.rglob("*") if f.is_file()) if path.is_dir() else [path]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other = chance.randrange(len(data) or 1), chance.randrange(len(data) or 1)
        length = chance.choice([1, 2, 4, 8, 40])
        extreme = chance.choice(EXTREMES)
        nudged = bytes((byte + chance.choice([-1, 1])) % 256 for byte in data[at : at + 1])
        replaced, patch = chance.choice(
            [
                (1, chance.randbytes(1)),
                (1, nudged),
                (1, nudged),
                (len(extreme), extreme),
                (length, data[other : other + length]),
                (0, data[other : other + length]),
                (length, b""),
            ]
        )
        data[at : at + replaced] = patch
    return data[: chance.randrange(len(data) + 1)] if chance.random() < 0.05 else data


def read_all(path, split):
    contents = open_contents(path)
    arrays = [np.asarray(tensor) for tensor in Checkpoint(contents, split).values()]
    for read in plain_values(contents).values():
        with contextlib.suppress(hyperinit.HyperinitError):  # Some objects are no plain values.
            read()
    check_all(contents)
    return arrays


class TooSlow(BaseException):
    """No parser's ``except Exception`` may swallow this."""


def too_slow(*_):
    raise TooSlow


def run_mutants(path, split):
    assert read_all(path, split)
    files = files_in(path)
    refused = 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        file = chance.choice(files)
        good = file.read_bytes()
        file.chmod(0o600)
        file.write_bytes(mutated(good, chance))
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            read_all(path, split)
        except hyperinit.HyperinitError:
            refused += 1
        except BaseException:
            print(f"The mutant with seed {seed} is left in {file}")
            raise
        file.write_bytes(good)
    print(f"{path.name}: {refused} of {ROUNDS} mutants were refused")
    assert refused > ROUNDS // 20


if __name__ == "__main__":
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, too_slow)
    warnings.simplefilter("ignore", hyperinit.HyperinitWarning)
    for argument in sys.argv[2:]:
        run_mutants(Path(argument), json.loads(sys.argv[1]))
    assert not {"torch", "paddle", "mindspore", "google.protobuf"} & set(sys.modules)
