"""The Keras plugin of release 0.1.0 passes its own tests, with not a byte of either changed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = "00da8de29cd00a8cde12de275db7d3513978b65f:examples/hyperinit-keras"


@pytest.mark.backend("keras")
def test_the_released_keras_plugin_passes_its_released_tests(tmp_path):
    git = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if git.returncode:
        pytest.skip(f"This needs a clone with its history: {git.stderr.decode()}")
    subprocess.run(["tar", "x"], input=git.stdout, cwd=tmp_path, check=True)

    # The installed example's entry point names the package, which is now found here first.
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    where = [sys.executable, "-c", "import hyperinit_keras as k; print(k.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(tmp_path))
    subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, check=True)
