"""Keeps each result as it arrives, so that a sweep can resume, and prints the totals."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from zoo.compare import ALTERED, FAILED, MATCH, VERDICTS, WRONG, Result

FOLDER_VARIABLE = "HYPERINIT_ZOO"  # names the results' folder, where families may keep more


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
    verdicts = [*VERDICTS, *{result.verdict for result in everything} & {ALTERED}]
    rows = [
        ["family", "models", *verdicts, "portable bytes", "counted at full size"],
        ["---", *["--:"] * (len(verdicts) + 3)],
        *(_row(family, list(results.values()), verdicts) for family, results in families.items()),
        _row("all", everything, verdicts),
    ]
    counted = any(result.bytes for result in everything)
    if everything:
        print("", *(f"| {' | '.join(row if counted else row[:-2])} |" for row in rows), sep="\n")
    return not any(result.verdict in (WRONG, FAILED) for result in everything)


def _row(label: str, results: list[Result], verdicts: list[str]) -> list[str]:
    counts = Counter(result.verdict for result in results)
    size = sum(result.bytes for result in results)
    replayed = sum(sum(result.replayed.values()) for result in results)
    share = f"{1 - replayed / size:.4%}" if size else ""
    cells = [len(results), *(counts[verdict] for verdict in verdicts), share]
    return [label, *map(str, cells), str(sum(result.full_size for result in results))]
