"""Runs the benchmarks: each sample in a fresh process, with the contenders taking turns."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.jobs import JOBS
from benchmarks.measure import Contender

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default: all")
parser.add_argument("--rounds", type=int, default=5, help="samples per contender")
parser.add_argument("--out", type=Path, default=Path("build/bench"), help="folder for the results")
arguments = parser.parse_args()
if unknown := set(arguments.jobs) - set(JOBS):
    parser.error(f"unknown jobs: {', '.join(unknown)}")

results, prepared = {}, set()
arguments.out.mkdir(parents=True, exist_ok=True)
# Not in /tmp, which may be memory and so cannot be evicted from the page cache.
with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
    for name in arguments.jobs or JOBS:
        contenders = JOBS[name].contenders
        if (prepare := JOBS[name].prepare) and prepare not in prepared:
            Contender("writing the files", prepare).run(folder)
            prepared.add(prepare)
        results[name] = {contender.label: [] for contender in contenders}
        for turn in range(arguments.rounds):
            print(f"{JOBS[name].title}: round {turn + 1}", file=sys.stderr)
            first = turn % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                results[name][contender.label].append(contender.run(folder, JOBS[name].recycled))
        (arguments.out / "samples.json").write_text(json.dumps(results, indent=1))

print(report.targets_table(results), report.times_table(results), sep="\n\n")
report.draw_chart(results, arguments.out / "performance.svg")
