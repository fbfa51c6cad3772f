"""Compare with plain construction, and with libraries' own loaders. A sweep resumes."""

from __future__ import annotations

import argparse
import gc
import importlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import hyperinit
from zoo import results
from zoo.compare import MATCH, UNBUILT, Result
from zoo.isolation import DIED, Report, compare_in_child, in_child

FRAMEWORKS = ("torch", "paddle", "mindspore")
PRETRAINED = "pretrained"
PARTS = (*FRAMEWORKS, PRETRAINED)

Runs = dict[str, Callable[[], Result]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {PARTS}; by default all that are installed")
    add("--family", nargs="+", default=["*"], metavar="GLOB", help="only these families")
    add("--model", nargs="+", default=["*"], metavar="GLOB", help="only these models")
    add("--again", choices=["failed", "all"], help="repeat what did not match, or everything")
    add("--report", action="store_true", help="only print the results so far")
    add("--results", type=Path, default=Path(".zoo"), metavar="FOLDER")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    # No configuration may reach for a network, and threads do not survive a fork.
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    os.environ[results.FOLDER_VARIABLE] = str(options.results)
    installed = list(filter(importlib.util.find_spec, FRAMEWORKS))
    chosen = options.parts or installed + [PRETRAINED] * ("torch" in installed)
    complete = True
    for name in () if options.report else chosen:
        process = multiprocessing.get_context("fork").Process(target=sweep, args=(name, options))
        process.start()
        process.join()
        complete &= process.exitcode == 0
    well = [results.report(folder) for folder in (options.results, options.results / PRETRAINED)]
    return 0 if all(well) and complete else 1


def sweep(part: str, options: argparse.Namespace) -> None:
    saved = part == PRETRAINED
    folder = options.results / PRETRAINED if saved else options.results
    for family, list_cases in (_saved_families() if saved else _built_families(part)).items():
        if not any(fnmatchcase(family, pattern) for pattern in options.family):
            continue
        try:
            cases = list_cases()
        except ImportError as error:
            print(f"{family} is skipped: {error}", flush=True)
            continue
        with hyperinit.init_empty_weights(backend="torch" if saved else part):
            pass  # Import the adapter once, not in each child.
        gc.freeze()  # A child's first collection would copy all of the parent's pages.
        known = {} if options.again == "all" else results.read(folder, family)
        for name, run in cases.items():
            old = known.get(name)
            due = old is None or (options.again and old.verdict not in (MATCH, UNBUILT))
            if due and any(fnmatchcase(name, pattern) for pattern in options.model):
                start = time.monotonic()
                results.append(folder, family, name, result := run())
                seconds = time.monotonic() - start
                print(f"{family} {name}: {result.verdict} ({seconds:.1f} s)", flush=True)


def _built_families(name: str) -> dict[str, Callable[[], Runs]]:
    framework = importlib.import_module(f"zoo.{name}_models").FRAMEWORK

    def runs(family: str) -> Runs:
        cases = framework.families[family]()
        return {case.name: partial(compare_in_child, framework, case) for case in cases}

    return {family: partial(runs, family) for family in framework.families}


def _saved_families() -> dict[str, Callable[[], Runs]]:
    from zoo.pretrained import FAMILIES
    from zoo.pretrained.compare import Saved, compare, warm_up

    def work(case: Saved, report: Report) -> None:
        report(compare(case, on_built=lambda: report(DIED)))

    def runs(module: str) -> Runs:
        cases = importlib.import_module(module).cases()
        warm_up()
        return {name: partial(in_child, partial(work, case)) for name, case in cases.items()}

    return {family: partial(runs, module) for family, module in FAMILIES.items()}


if __name__ == "__main__":
    sys.exit(main())
