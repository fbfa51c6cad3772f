"""Compares the weights that two commits give for fresh programs. Exits with 1 if any differ."""

import argparse
import importlib
import multiprocessing
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.programs.shrinking import shrunk

ROOT = Path(__file__).parents[2]
BACKENDS = ["torch", "paddle", "mindspore"]


def install(commit, folder):
    """pip builds each commit's own kernel and entry points, wherever that commit keeps them."""
    archive, target = folder / "source.tar", folder / "installed"
    folder.mkdir()
    subprocess.run(
        ["git", "archive", "--prefix=source/", "-o", archive, commit], cwd=ROOT, check=True
    )
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, archive], check=True)
    return target


def import_from(target):
    sys.path.insert(0, str(target))
    assert target in Path(importlib.import_module("hyperinit").__file__).parents


def outcome(program, backend):
    # These import hyperinit, so they must wait for import_from.
    from tests.programs.dialects import dialect
    from tests.programs.running import weights_digest

    words = dialect(backend)
    try:
        return weights_digest(program, words)
    except Exception as error:
        return type(error).__name__


def differences(targets, backend, programs):
    """Each program on which the installed commits differ, cut down, with what each gives."""
    spawn = multiprocessing.get_context("spawn")
    old, new = (ProcessPoolExecutor(1, spawn, import_from, [target]) for target in targets)

    def outcomes(program):
        return [
            job.result() for job in [each.submit(outcome, program, backend) for each in (old, new)]
        ]

    def differs(program):
        return len(set(outcomes(program))) > 1

    with old, new:
        for seed, program in programs.items():
            if differs(program):
                yield seed, (shortest := shrunk(program, differs)), outcomes(shortest)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.compare", description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--backend", choices=BACKENDS, action="append", help="default: all")
    parser.add_argument("--family", choices=["generator", "wider", "views"], default="generator")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--start", type=int, default=random.randrange(10**9), help="the first seed")
    options = parser.parse_args()

    family = importlib.import_module(f"tests.programs.{options.family}")
    programs = {
        seed: family.program(seed) for seed in range(options.start, options.start + options.count)
    }
    commits, differing = (options.old, options.new), 0
    with tempfile.TemporaryDirectory() as folder:
        targets = [install(commit, Path(folder, str(n))) for n, commit in enumerate(commits)]
        for backend in options.backend or BACKENDS:
            for seed, program, (old, new) in differences(targets, backend, programs):
                differing += 1
                print(f"# {backend}, seed {seed}: {old} became {new}\n{program}\n", flush=True)
    print(f"{differing} differences in {options.count} programs from --start {options.start}.")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
