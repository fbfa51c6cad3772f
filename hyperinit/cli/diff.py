"""Compare two checkpoints of any format and sharding, tensor by tensor, by name.

Elements agree if |a - b| <= atol + rtol * |b|, or are both NaN, or the same infinity.
Dtypes may differ. The exit status is 0 if all agree, 1 if not, and 2 after an error.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from dataclasses import dataclass

from hyperinit.api.summary.text import aligned, counted, printable, shape_text
from hyperinit.checkpoint.formats.writing import nbytes
from hyperinit.cli import reading
from hyperinit.cli.comparison import Comparison, compare
from hyperinit.cli.output import Report, in_natural_order
from hyperinit.core.errors import warn
from hyperinit.core.filling.preparing import prepare_all
from hyperinit.core.filling.progress import progress_bar
from hyperinit.core.recipes.base import Recipe

PURPOSE = "compare two checkpoints"
EXAMPLES = """\
examples:
  hyperinit diff checkpoints/step-1000 llama
  hyperinit diff checkpoints/step-1000 llama-bf16 --rtol 0.01
  hyperinit diff a.pt b.pt --json | jq '.tensors[] | select(.status != "same").name'
"""

_AGREEING = ("same", "close")
_IN_WORDS = {
    "same": "the same",
    "close": "within tolerance",
    "different": "different",
    "different_shape": "of different shapes",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
}


@dataclass(frozen=True)
class _Pair:
    name: str
    a: Recipe | None
    b: Recipe | None
    found: Comparison | None  # None unless both are there, with one shape

    @property
    def status(self) -> str:
        if self.found:
            return (
                "different" if self.found.differing else "close" if self.found.largest else "same"
            )
        return "different_shape" if self.a and self.b else "only_in_a" if self.a else "only_in_b"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(failure=2)
    parser.add_argument("a", metavar="A", help=reading.CHECKPOINT)
    parser.add_argument("b", metavar="B", help="likewise")
    for option, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(
            option, type=_tolerance, default=0.0, help=f"the {kind} tolerance (default: 0)"
        )
    reading.add_split(parser)
    reading.add_all(parser)


def _tolerance(text: str) -> float:
    try:
        if 0 <= (tolerance := float(text)) < math.inf:
            return tolerance
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number from 0 up, not {text!r}")


def run(arguments: argparse.Namespace) -> Report:
    first, second = reading.select(arguments.a, arguments), reading.select(arguments.b, arguments)
    if first.saved_by and second.saved_by and first.saved_by != second.saved_by:
        warn(
            f"A was saved by {first.saved_by} and B by {second.saved_by}, which name and lay out "
            "some weights differently. They are compared as they are stored."
        )
    a, b = first.recipes, second.recipes
    common = [name for name in a if name in b and a[name].shape == b[name].shape]
    prepare_all(side[name] for side in (a, b) for name in common)
    with progress_bar("Comparing", sum(nbytes(a[n]) + nbytes(b[n]) for n in common), None) as bar:
        found = {n: compare(a[n], b[n], arguments.rtol, arguments.atol, bar) for n in common}
    pairs = [_Pair(n, a.get(n), b.get(n), found.get(n)) for n in in_natural_order({**a, **b})]
    agree = all(pair.status in _AGREEING for pair in pairs)
    data = {
        "equal": agree,
        "max_abs_diff": max((each.largest for each in found.values()), default=0.0),
        "tensors": list(map(_entry, pairs)),
    }
    return Report(data, lambda: _text(pairs), status=0 if agree else 1)


def _entry(pair: _Pair) -> dict[str, object]:
    a, b = (s and {"shape": s.shape, "dtype": s.dtype.name} for s in (pair.a, pair.b))
    return {
        "name": pair.name,
        "status": pair.status,
        "a": a,
        "b": b,
        "differing": pair.found and pair.found.differing,
        "non_finite": pair.found and pair.found.non_finite,
        "max_abs_diff": pair.found and pair.found.largest,
    }


def _text(pairs: list[_Pair]) -> str:
    rows = [_row(pair) for pair in pairs if pair.status not in _AGREEING]
    counts = Counter(pair.status for pair in pairs)
    tally = ", ".join(f"{counts[key]:,} {words}" for key, words in _IN_WORDS.items() if counts[key])
    lines = [f"{counted(len(pairs), 'tensor')}: {tally}."]
    largest = {pair.name: pair.found.largest for pair in pairs if pair.found and pair.found.largest}
    if largest:
        name = max(largest, key=largest.__getitem__)
        lines.append(f"The largest difference is {largest[name]:.6g}, in {name}.")
    dtypes = Counter((pair.a.dtype, pair.b.dtype) for pair in pairs if pair.a and pair.b)
    lines += [
        f"{in_a.name} in A is {in_b.name} in B, for {counted(count, 'tensor')}."
        for (in_a, in_b), count in dtypes.items()
        if in_a != in_b
    ]
    table = aligned(["tensor", "difference", "largest"], rows, right=["largest"])
    return "\n".join([table, "", *map(printable, lines)]).lstrip("\n")


def _row(pair: _Pair) -> list[str]:
    if not (pair.a and pair.b):
        return [pair.name, _IN_WORDS[pair.status], ""]
    if not pair.found:
        return [pair.name, f"{shape_text(pair.a.shape)} in A, {shape_text(pair.b.shape)} in B", ""]
    words = f"{pair.found.differing:,} of {counted(math.prod(pair.a.shape), 'element')}"
    if pair.found.non_finite:
        words += f", {pair.found.non_finite:,} by NaN or infinity"
    return [pair.name, words, f"{pair.found.largest:.6g}" if pair.found.largest else ""]
