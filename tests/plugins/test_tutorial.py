"""The toy plugin works once pip has installed it, and docs/plugins.md shows what is tested."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from hyperinit import plugins
from hyperinit.checkpoint.loading import conventions
from hyperinit.testing import ConformanceSuite, promises
from hyperinit.testing.framework import Framework

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")


def test_the_toy_fills_and_loads_a_shard(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "hyperinit-toy", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    script = shutil.copy(source / "try_it.py", tmp_path)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}"}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert printed == "<LoadReport: 2 loaded, 128 bytes read>\n"
    assert printed.strip() in PAGE


def test_all_of_the_pages_code_is_included_from_files():
    pieces = re.findall(r"(?ms)^```(?:py|python|toml)\n(.*?)^```", PAGE)
    assert len(pieces) >= 6
    assert [code for code in pieces if not re.fullmatch(r"--8<--\n\S+\n--8<--\n", code)] == []


def test_the_page_names_the_whole_interface_and_every_role():
    classes = (plugins.Backend, plugins.Library, plugins.CheckpointFormat, Framework)
    members = [name for each in classes for name in vars(each) if name[0] != "_"]
    roles = re.findall(r"``(\w+)``", conventions.__doc__)
    assert "conv2d" in roles
    names = [*plugins.__all__, *members, *roles]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGE)] == []


def test_the_page_states_every_promise_of_the_kit():
    made = [each for each in vars(promises).values() if isinstance(each, promises.Promise)]
    section = PAGE.partition("# What a backend promises\n")[2]
    assert promises.DOCS.endswith("#what-a-backend-promises")
    assert re.findall(r"(?m)^\| (\w[\w ]*) \| (.+\.) \|$", section.partition("\n#")[0]) == [
        (promise.name, promise.text) for promise in made
    ]


def test_every_test_of_the_kit_checks_a_promise():
    tests = [name for name in dir(ConformanceSuite) if name.startswith("test_")]
    assert len(tests) > 40
    assert [n for n in tests if not hasattr(getattr(ConformanceSuite, n), "__wrapped__")] == []
