import json
import os
import sys

import pytest

from hyperinit.api.queries import BackendStatus

FRAMEWORKS = {
    "chatty": """
import atexit, os
print("banner", end="")
os.write(1, b"\\xff from C")
atexit.register(print, "goodbye")
__version__ = "1.5"
""",
    "raising": "raise ImportError('libcuda.so is missing')",
    "crashing": "import os, sys; print('Illegal instruction', file=sys.stderr); os._exit(7)",
}
PLUGIN = f"""
from hyperinit.plugins import Backend, BackendRegistration, hookimpl
print("plugin loaded")

class Adapter(Backend):
    types = (range,)
    init_on_device = describe = install = read = write = None

@hookimpl
def hyperinit_backends():
    return [
        BackendRegistration(
            name=name, modules=[name], interface=1, load=lambda n=name: __import__(n) and Adapter()
        )
        for name in {[*FRAMEWORKS, "absent"]}
    ]
"""


def test_json_survives_frameworks_that_print_raise_and_crash(start, tmp_path):
    site = tmp_path / "site"
    (info := site / "fake-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: fake\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hyperinit]\nfake = fake\nbroken = no_such_module\n")
    for name, code in {**FRAMEWORKS, "fake": PLUGIN}.items():
        (site / f"{name}.py").write_text(code)
    hide = "import sys; sys.modules.update(torch=None, paddle=None, mindspore=None, keras=None)"
    env = {**os.environ, "PYTHONPATH": str(site)}
    process = start("backends", "--json", before=hide, env=env)
    out, _ = process.communicate(timeout=120)

    assert process.returncode == 0
    found = {entry.pop("name"): entry for entry in json.loads(out)["backends"]}
    assert found["chatty"] == {"usable": True, "version": "1.5", "reason": None}
    reasons = {name: entry["reason"] for name, entry in found.items() if not entry["usable"]}
    assert "libcuda.so is missing" in reasons["raising"]
    assert "status 7. Illegal instruction" in reasons["crashing"]
    assert "absent is not installed" in reasons["absent"]
    assert "torch is not installed" in reasons["torch"]
    assert "no_such_module" in reasons["broken"]


def test_the_table_has_one_line_for_each(cli, monkeypatch):
    why = "The backend 'paddle' cannot be used: libcuda.so is missing\n\x1b[2Jtry again"
    failed = BackendStatus("paddle", False, reason=why)
    monkeypatch.setattr(
        "hyperinit.cli.backends._probe",
        lambda known: failed if known.name == "paddle" else BackendStatus(known.name, True, "1.5"),
    )
    lines = [" ".join(line.split()) for line in cli("backends").out.splitlines()]
    assert lines[0] == "backend version usable why not"
    assert "torch 1.5 yes" in lines
    assert r"paddle no libcuda.so is missing \x1b[2Jtry again" in lines


@pytest.mark.backend("torch")
def test_a_real_framework():
    from hyperinit.cli.backends import _probe
    from hyperinit.plugins.registry import registry

    status = _probe(registry().backends["torch"])
    assert (status.usable, status.version) == (True, sys.modules["torch"].__version__)
