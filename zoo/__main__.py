"""Compare deferred models with plain construction. A sweep resumes where the last one stopped."""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import multiprocessing
import os
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import hyperinit
from zoo import results
from zoo.compare import MATCH
from zoo.isolation import compare_in_child

FRAMEWORKS = ("torch", "paddle", "mindspore")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    add = parser.add_argument
    add("frameworks", nargs="*", help=f"any of {FRAMEWORKS}; by default all that are installed")
    add("--family", nargs="+", default=["*"], metavar="GLOB", help="only these families")
    add("--model", nargs="+", default=["*"], metavar="GLOB", help="only these models")
    add("--again", choices=["failed", "all"], help="repeat what did not match, or everything")
    add("--report", action="store_true", help="only print the results so far")
    add("--results", type=Path, default=Path(".zoo"), metavar="FOLDER")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"unknown frameworks: {', '.join(unknown)}")
    # No configuration may reach for a network, and threads do not survive a fork.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    chosen = options.frameworks or list(filter(importlib.util.find_spec, FRAMEWORKS))
    complete = True
    for name in () if options.report else chosen:
        process = multiprocessing.get_context("fork").Process(target=sweep, args=(name, options))
        process.start()
        process.join()
        complete &= process.exitcode == 0
    return 0 if results.report(options.results) and complete else 1


def sweep(name: str, options: argparse.Namespace) -> None:
    framework = importlib.import_module(f"zoo.{name}_models").FRAMEWORK
    with hyperinit.init_empty_weights(backend=framework.backend):
        pass  # Import the adapter once, not in each child.
    for family, list_cases in framework.families.items():
        if not any(fnmatchcase(family, pattern) for pattern in options.family):
            continue
        try:
            cases = list_cases()
        except ImportError as error:
            print(f"{family} is skipped: {error}", flush=True)
            continue
        gc.freeze()  # A child's first collection would copy all of the parent's pages.
        known = {} if options.again == "all" else results.read(options.results, family)
        for case in cases:
            old = known.get(case.name)
            due = old is None or (options.again and old.verdict != MATCH)
            if due and any(fnmatchcase(case.name, pattern) for pattern in options.model):
                start = time.monotonic()
                result = compare_in_child(framework, case)
                results.append(options.results, family, case.name, result)
                seconds = time.monotonic() - start
                print(f"{family} {case.name}: {result.verdict} ({seconds:.1f} s)", flush=True)


if __name__ == "__main__":
    sys.exit(main())
