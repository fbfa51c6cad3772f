"""What a command prints: its report on standard output, and all else on standard error."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from hyperinit.api.summary.text import printable


@dataclass(frozen=True)
class Report:
    """A command's result. The keys of ``data`` are permanent, and docs/cli.md lists them."""

    data: Mapping[str, object]
    text: Callable[[], str]
    status: int = 0


def show(report: Report, *, as_json: bool) -> None:
    text = json.dumps(report.data, indent=2, allow_nan=False) if as_json else report.text()
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(message: str) -> None:
    """Later lines are indented, so that a name in a file cannot pass for a message of ours."""
    lines = map(printable, message.rstrip().split("\n"))
    print("hyperinit: " + "\n  ".join(lines), file=sys.stderr)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted, with layer 2 before layer 10."""
    return sorted(names, key=lambda name: re.sub("[0-9]+", lambda n: n[0].zfill(20), name))
