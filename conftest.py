"""Chooses the backends under test.

``HYPERINIT_TEST_BACKENDS=torch,paddle`` (or ``none``) names them, and then one that cannot be
imported is a failure. Without it, whatever is installed is tested.
"""

import importlib
import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent

# What each backend needs installed, in import order: Paddle breaks a MindSpore that comes after it.
MODULES = {
    "mindspore": "mindspore",
    "torch": "torch",
    "paddle": "paddle",
    "keras": "hyperinit_keras",
    "flax": "hyperinit_flax",
}
FOLDERS = {ROOT / "tests" / "platforms" / name: name for name in MODULES}
FOLDERS |= {ROOT / "examples" / f"hyperinit-{name}" / "tests": name for name in ("keras", "flax")}
DEVICE_TESTS = ROOT / "tests" / "devices"
FOLDERS[DEVICE_TESTS] = "torch"

os.environ.setdefault("KERAS_BACKEND", "torch")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def chosen_backends():
    asked = os.environ.get("HYPERINIT_TEST_BACKENDS")
    if asked is None:
        return [name for name, module in MODULES.items() if importlib.util.find_spec(module)]
    names = set(asked.split(",")) - {"none"}
    if unknown := names - set(MODULES):
        raise pytest.UsageError(f"HYPERINIT_TEST_BACKENDS names unknown backends: {unknown}")
    return [name for name in MODULES if name in names]


BACKENDS = chosen_backends()


def pytest_sessionstart():
    for name in BACKENDS:
        try:
            importlib.import_module(MODULES[name])
        except ImportError as error:
            raise pytest.UsageError(f"The backend {name} cannot be imported: {error}") from error


def pytest_report_header():
    return f"hyperinit backends: {', '.join(BACKENDS) or 'none'}"


def pytest_ignore_collect(collection_path):
    if collection_path == DEVICE_TESTS:  # pytest does not ask this of a folder that it was given.
        return True
    return (collection_path in FOLDERS and FOLDERS[collection_path] not in BACKENDS) or None


def needed_backends(item):
    return {name for mark in item.iter_markers("backend") for name in mark.args}


def pytest_itemcollected(item):
    for folder in FOLDERS.keys() & set(item.path.parents):
        item.add_marker(pytest.mark.backend(FOLDERS[folder]))
    if item.get_closest_marker("published"):  # Many repositories have the weights in two formats.
        item.add_marker(pytest.mark.filterwarnings("ignore:.* holds more than one checkpoint"))
    needed = needed_backends(item)
    if unknown := needed - set(MODULES):
        raise pytest.UsageError(f"{item.nodeid} needs unknown backends: {unknown}")
    is_conformance = needed and item.path.name == "test_conformance.py"
    if len(needed) > 1 or "keras" in needed or is_conformance:
        item.add_marker(pytest.mark.together)


def pytest_collection_modifyitems(config, items):
    def runnable(item):
        return needed_backends(item) <= set(BACKENDS)

    config.hook.pytest_deselected(items=[item for item in items if not runnable(item)])
    items[:] = filter(runnable, items)
