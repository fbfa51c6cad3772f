"""What importing hyperinit costs and exposes."""

import subprocess
import sys

import pytest

import hyperinit
import hyperinit.plugins
import hyperinit.testing

FRAMEWORKS = {"keras", "mindspore", "paddle", "torch", "triton"}
HEAVY = {"fsspec", "huggingface_hub", "pytest", "rich", "safetensors", "scipy"}

# Sees every attempt, so the test means the same whether or not a package is installed.
WATCHER = """
import sys

class Watcher:
    def find_spec(self, name, path, target=None):
        print(name.partition(".")[0])

sys.meta_path.insert(0, Watcher())
"""


def packages_sought_by(code):
    return set(subprocess.check_output([sys.executable, "-c", WATCHER + code], text=True).split())


def test_importing_hyperinit_and_finding_its_plugins_imports_no_framework():
    sought = packages_sought_by(
        "import hyperinit, hyperinit.plugins.registry as plugins\n"
        "assert plugins.registry().backends and not plugins.registry().failures"
    )
    assert "numpy" in sought
    assert not sought & (FRAMEWORKS | HEAVY)


def test_the_conformance_suite_imports_no_framework():
    assert not packages_sought_by("import hyperinit.testing") & FRAMEWORKS


@pytest.mark.parametrize("package", [hyperinit, hyperinit.plugins, hyperinit.testing])
def test_every_public_name_exists(package):
    assert [name for name in package.__all__ if not hasattr(package, name)] == []
