"""List each backend, its framework's version, whether it is usable, and if not, why.

This imports the frameworks that are installed, which takes some seconds.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import subprocess
import sys

from hyperinit.api.queries import BackendStatus, status_of
from hyperinit.api.summary.text import aligned
from hyperinit.cli.output import Report
from hyperinit.plugins.registry import KnownBackend, registry

PURPOSE = "list the frameworks that hyperinit can use here"
EXAMPLES = """\
examples:
  hyperinit backends
  hyperinit backends --json | jq -r '.backends[] | select(.usable).name'
"""

_PROBE = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as b; b.answer(sys.argv[1])"
_ANSWER = "hyperinit status: "


def add_to(parser: argparse.ArgumentParser) -> None:
    """There is nothing to choose."""


def run(arguments: argparse.Namespace) -> Report:
    known = registry()
    statuses = [_probe(known.backends[name]) for name in sorted(known.backends)]
    statuses += [BackendStatus(name, False, reason=why) for name, why in known.failures.items()]
    data = {"backends": [dataclasses.asdict(status) for status in statuses]}
    return Report(data, lambda: _table(statuses))


def _probe(known: KnownBackend) -> BackendStatus:
    """Import a framework in a process of its own: it may print, crash, or break another."""
    if not known.installed:
        return status_of(known)
    child = subprocess.run(
        [sys.executable, "-c", _PROBE, known.name, *sys.path],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if _ANSWER in child.stdout:
        return BackendStatus(**json.loads(child.stdout.partition(_ANSWER)[2].splitlines()[0]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
    last_words = child.stderr.strip().rpartition("\n")[2]
    reason = f"Importing it ended the process with {ending}. {last_words}"
    return BackendStatus(known.name, False, reason=reason.strip())


def answer(name: str) -> None:
    """The child's part."""
    status = status_of(registry().backends[name])
    os.write(1, f"{_ANSWER}{json.dumps(dataclasses.asdict(status))}\n".encode())
    os._exit(0)  # A framework's shutdown is slow, and can hang.


def _table(statuses: list[BackendStatus]) -> str:
    def line(status: BackendStatus) -> list[str]:
        reason = " ".join((status.reason or "").split())
        reason = reason.removeprefix(f"The backend {status.name!r} cannot be used: ")
        return [status.name, status.version or "", "yes" if status.usable else "no", reason]

    return aligned(["backend", "version", "usable", "why not"], map(line, statuses), right=())
