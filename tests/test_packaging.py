"""Builds the distributions, installs them away from the checkout, and compares their bits."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

JOB = """
import hashlib, warnings
import pytest

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import hyperinit, toy
    from hyperinit.core.random import kernel
    from hyperinit.plugins import Draw, Normal, Uniform

    toy.register(pytest.MonkeyPatch())
    draws = {"a": Normal(0, 0.02), "b": Uniform(-1, 1)}
    model = toy.Model({name: Draw((300, 70), "float32", each) for name, each in draws.items()})
    hyperinit.materialize(model, seed=0)

print(hyperinit.__file__)
print(kernel.variant is not None)
print(sum(each.category is hyperinit.HyperinitWarning for each in caught))
print(hashlib.sha256(model["a"].tobytes() + model["b"].tobytes()).hexdigest())
"""


def python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def run_job(site, folder):
    """Whether the kernel was compiled, the number of warnings, and a digest of the weights."""
    shutil.copy(ROOT / "tests" / "toy.py", folder)
    file, *report = python("-c", JOB, cwd=folder, PYTHONPATH=str(site))
    assert Path(file).parent.parent == site
    return report


def install(distribution, folder, **environment):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    site = folder / "site"
    python(
        "-m", "pip", "install", *options, "--target", site, distribution, cwd=folder, **environment
    )
    return site


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The source distribution, and a wheel built from it."""
    source = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / "hyperinit", source / "hyperinit", ignore=built)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", cwd=source)
    return source / "dist"


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    return run_job(ROOT, tmp_path_factory.mktemp("checkout"))[-1]


def test_the_wheel_is_complete_and_on_the_stable_abi(dist):
    [wheel] = dist.glob("*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("hyperinit/**/*.py")}
    assert modules | {"hyperinit/py.typed", "hyperinit/core/random/kernel/native.abi3.so"} <= names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_wheel_gives_the_checkouts_bits(dist, digest, tmp_path):
    site = install(*dist.glob("*.whl"), tmp_path)
    assert run_job(site, tmp_path) == ["True", "0", digest]
    assert python(site / "bin" / "hyperinit", "--help", cwd=tmp_path, PYTHONPATH=str(site))


def test_without_a_compiler_the_bits_are_the_same_with_one_warning(dist, digest, tmp_path):
    site = install(*dist.glob("*.tar.gz"), tmp_path, CC="false")
    assert run_job(site, tmp_path) == ["False", "1", digest]
