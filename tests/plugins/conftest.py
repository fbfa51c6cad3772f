"""Plugins as pip leaves them: a module, and a dist-info folder that names it as an entry point."""

import importlib
import sys

import pytest

from hyperinit.plugins.registry import Registry, registry

FRAMEWORK = """
__version__ = "1.2"
entered = []

class Model: ...

class Device:
    def __str__(self):
        return "CPU:0"
"""

PLUGIN = """
from contextlib import nullcontext
from hyperinit.plugins import Backend, BackendRegistration, hookimpl

def load():
    import {name}_framework as framework

    class Adapter(Backend):
        types = (framework.Model, framework.Device)
        install = read = write = None

        def init_on_device(self, device, include_buffers):
            return nullcontext(framework.entered.append(device))

        def describe(self, model):
            framework.entered.append("described")
            return []

        def devices(self):
            return {devices}

    return Adapter()

@hookimpl
def hyperinit_backends():
    return [
        BackendRegistration(
            name="{backend}", modules=["{name}_framework"], interface={interface}, load=load
        )
    ]
"""


class Site:
    """A folder of installed packages, whose plugins become the only ones that hyperinit knows."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch

    def add_entry_point(self, name, module):
        info = self.folder / f"{name}_plugin-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-plugin\nVersion: 1.0")
        (info / "entry_points.txt").write_text(f"[hyperinit]\n{name} = {module}\n")

    def add(
        self, name, *, framework=FRAMEWORK, then="", backend=None, interface=1, devices=("cpu",)
    ):
        """A plugin with ``then`` as its last lines, and its framework unless that is ``None``."""
        code = PLUGIN.format(
            name=name, backend=backend or name, interface=interface, devices=devices
        )
        (self.folder / f"{name}_plugin.py").write_text(code + then)
        if framework is not None:
            (self.folder / f"{name}_framework.py").write_text(framework)
        self.add_entry_point(name, f"{name}_plugin")

    def discover(self):
        importlib.invalidate_caches()
        with self.monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(self.folder)])
            found = Registry()
        self.monkeypatch.setattr(registry(), "__dict__", vars(found))

    def import_framework(self, name):
        return importlib.import_module(f"{name}_framework")


@pytest.fixture
def site(tmp_path, monkeypatch):
    registry()  # The real one must be made before the folder is on the path.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("HYPERINIT_BACKEND", raising=False)
    yield Site(tmp_path, monkeypatch)
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)
