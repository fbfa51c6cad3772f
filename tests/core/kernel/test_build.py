"""The extension is optional, and no compiler flag changes its bits."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hyperinit.core.random import kernel

ROOT = Path(__file__).parents[3]
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
SCRIPT = """
import hashlib, warnings
import numpy as np
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from hyperinit.core.random import kernel
    from hyperinit.core.random.stream import Normal, Uniform, derive_key
    assert not caught, "warned at import"
    out, hashes = np.empty(9999, np.float32), set()
    for kernel.variant in kernel.VARIANTS or [None]:
        hashed = hashlib.sha256()
        for distribution in Normal(0.1, 0.3), Normal(0, 1e-38), Uniform(-1.1, 1.3):
            kernel.draw(distribution, derive_key(0, "", 0), out, 0, (1,))
            hashed.update(out.tobytes() + kernel.erfinv(out).tobytes())
        hashes.add(hashed.hexdigest())
    kernel.advise_huge_pages(out)
assert np.float32(2e-38) * np.float32(0.25) > 0, "the process now flushes subnormals"
print(hashes, kernel.VARIANTS, *(warning.message for warning in caught), sep="\\n")
"""


def run(folder, *arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def build_and_draw(folder, **environment):
    pytest.importorskip("setuptools", minversion="77")
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "hyperinit", folder / "hyperinit", ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run(folder, "setup.py", "build_ext", "--inplace", **environment)
    # Without site's hooks, an editable install cannot supply the extension that this copy lacks.
    return run(folder, "-S", "-c", SCRIPT, PYTHONPATH=os.pathsep.join([str(folder), *sys.path]))


@pytest.fixture(scope="module")
def usual():
    return run(ROOT, "-c", SCRIPT)


@needs_compiler
def test_the_extension_was_built():
    assert kernel.VARIANTS[-1:] == ("portable",)
    assert kernel.variant == kernel.VARIANTS[0]


def test_without_a_compiler_numpy_serves_with_one_warning(tmp_path, usual):
    hashes, variants, warning = build_and_draw(tmp_path, CC="false")
    assert (hashes, variants) == (usual[0], "()")
    assert "C kernel is missing" in warning


@needs_compiler
def test_reckless_flags_change_nothing(tmp_path, usual):
    flags = "-Ofast -ffast-math -funsafe-math-optimizations -ffp-contract=fast"
    if platform.machine() == "x86_64":
        flags += " -march=native"
    assert build_and_draw(tmp_path, CFLAGS=flags, LDFLAGS=flags) == usual
