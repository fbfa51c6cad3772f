"""Keeps each result as it arrives, so that a sweep can resume, and prints the totals."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from zoo.compare import FAILED, MATCH, VERDICTS, WRONG, Result


def read(folder: Path, family: str) -> dict[str, Result]:
    """A family's results by case. A later line replaces an earlier one."""
    path = folder / f"{family}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: Result(**fields) for name, fields in map(json.loads, lines)}


def append(folder: Path, family: str, name: str, result: Result) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{family}.jsonl").open("a") as file:
        file.write(json.dumps([name, asdict(result)]) + "\n")


def report(folder: Path) -> bool:
    """Print every exception and a table of totals, and say whether all is well."""
    families = {path.stem: read(folder, path.stem) for path in sorted(folder.glob("*.jsonl"))}
    for family, results in families.items():
        for name, result in results.items():
            if result.verdict != MATCH:
                print(f"{family} {name}: {result.verdict}: {result.details[0]}")
    everything = [result for results in families.values() for result in results.values()]
    print(f"\n| family | models | {' | '.join(VERDICTS)} | portable bytes | counted at full size |")
    print("|---" + "|--:" * (len(VERDICTS) + 3) + "|")
    for family, results in families.items():
        print(_row(family, list(results.values())))
    print(_row("all", everything))
    return not any(result.verdict in (WRONG, FAILED) for result in everything)


def _row(label: str, results: list[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    size = sum(result.bytes for result in results)
    replayed = sum(sum(result.replayed.values()) for result in results)
    share = f"{1 - replayed / size:.4%}" if size else ""
    cells = [len(results), *(counts[verdict] for verdict in VERDICTS), share]
    return f"| {label} | {' | '.join(map(str, cells))} | {sum(r.full_size for r in results)} |"
