"""The sweep survives any model, and resumes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from zoo import results
from zoo.cases import Case, Framework
from zoo.compare import MATCH, UNBUILT, WRONG, Result

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sweep forks and reads /proc.")


def spin():
    while True:
        pass


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("build", "cause"),
    [(spin, "time"), (lambda: os._exit(3), "crashed"), (lambda: bytearray(1 << 30), "Memory")],
    ids=["endless", "crash", "huge"],
)
def test_a_model_cannot_stop_the_sweep(monkeypatch, build, cause):
    from zoo import isolation

    monkeypatch.setattr(isolation, "SECONDS", 1)
    monkeypatch.setattr(isolation, "BYTES", 1 << 28)
    result = isolation.compare_in_child(Framework("", abs, dict, {}), Case("", build))
    assert result.verdict == UNBUILT
    assert cause in result.details[0]


def test_the_last_result_counts(tmp_path, capsys):
    results.append(tmp_path, "family", "a", Result(WRONG, ["weight: is missing"]))
    assert not results.report(tmp_path)
    results.append(tmp_path, "family", "a", Result(MATCH, [], 1000, {"weight": 10}))
    assert results.report(tmp_path)
    assert "| all | 1 | 1 | 0 | 0 | 0 | 0 | 99.0000% | 0 |" in capsys.readouterr().out


@pytest.mark.backend("torch")
def test_a_sweep_resumes(tmp_path):
    results.append(tmp_path, "torch.nn", "Linear", Result(MATCH))
    command = [sys.executable, "-m", "zoo", "torch", "--family", "torch.nn", "--results", tmp_path]
    root = Path(__file__).parents[2]
    subprocess.run([*command, "--model", "Linear", "GRU"], cwd=root, check=True, timeout=300)
    found = results.read(tmp_path, "torch.nn")
    assert {name: result.bytes > 0 for name, result in found.items()} == {
        "Linear": False,
        "GRU": True,
    }
