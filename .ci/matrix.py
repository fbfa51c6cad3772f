"""Runs an adapter's suite on each supported version of its framework, one environment at a time.

Python and PyTorch's CPU builds come from conda-forge, through micromamba. The rest is from PyPI.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parent.parent
ROWS = tomllib.loads(Path(__file__).with_name("versions.toml").read_text())
SHARED_TESTS = ["tests/conformance", "tests/programs", "tests/test_stored_seeds.py"]
# What the adapters' own tests import, beside the group "matrix" of pyproject.toml.
LIBRARIES = {"torch": ["accelerate", "peft", "transformers>=5.20"]}


def install(name, folder):
    row, libraries = ROWS[name], LIBRARIES.get(name.partition("-")[0], [])
    python = folder / "bin" / "python"
    packages = [f"python={row['python']}", "pip", *row.get("conda", [])]
    create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "-p", folder, *packages], check=True)
    pip = [python, "-m", "pip", "install", "-qq", "--no-compile", "--root-user-action=ignore"]
    wanted = [ROOT, "--group", "matrix", *row.get("pip", []), *libraries]
    subprocess.run([*pip, *wanted], check=True, cwd=ROOT)
    return python


def run(name, python, pytest_arguments):
    """Whether the suite passed, and a row for the table in docs/versions.md."""
    backend = name.partition("-")[0]
    tests = [f"tests/platforms/{backend}", *SHARED_TESTS, "-m", "backend"]
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, *pytest_arguments],
        env={**os.environ, "HYPERINIT_TEST_BACKENDS": backend},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        print(done.stdout)
    asking = [python, "-c", f"import {backend}; print({backend}.__version__)"]
    version = subprocess.check_output(asking, text=True).split()[-1]
    counts = done.stdout.splitlines()[-1].partition(" in ")[0].split(", ")
    result = ", ".join(each for each in counts if not each.endswith(("ected", "ning", "nings")))
    return not done.returncode, f"| {backend} | {version} | {ROWS[name]['python']} | {result} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default: all"
    )
    parser.add_argument("--newest", action="store_true", help="default to the newest releases")
    parser.add_argument("--list", action="store_true", help="only print the rows, as JSON")
    arguments, for_pytest = parser.parse_known_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    rows = arguments.rows or [name for name in ROWS if name.endswith("newest") == arguments.newest]
    if arguments.list:
        print(json.dumps(rows))
        return
    if not shutil.which("micromamba"):
        parser.error("micromamba is not on the PATH")
    print("| Framework | Version | Python | Tests |\n|---|---|---|---|", flush=True)
    failed = []
    for name in rows:
        with tempfile.TemporaryDirectory(prefix=".venv-", dir=ROOT) as folder:
            try:
                passed, line = run(name, install(name, Path(folder, "env")), for_pytest)
            except subprocess.CalledProcessError:  # It has said why, and the other rows may work.
                passed, line = False, f"| {name} | | | could not be installed or imported |"
        print(line, flush=True)
        failed += [] if passed else [name]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
