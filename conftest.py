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

# In import order: Paddle breaks a MindSpore that comes after it.
FRAMEWORKS = ("mindspore", "torch", "paddle")
PLATFORM_TESTS = Path(__file__).parent / "tests" / "platforms"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def chosen_backends():
    asked = os.environ.get("HYPERINIT_TEST_BACKENDS")
    if asked is None:
        return [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    names = set(asked.split(",")) - {"none"}
    if unknown := names - set(FRAMEWORKS):
        raise pytest.UsageError(f"HYPERINIT_TEST_BACKENDS names unknown backends: {unknown}")
    return [name for name in FRAMEWORKS if name in names]


BACKENDS = chosen_backends()


def pytest_sessionstart():
    for name in BACKENDS:
        importlib.import_module(name)


def pytest_report_header():
    return f"hyperinit backends: {', '.join(BACKENDS) or 'none'}"


def pytest_ignore_collect(collection_path):
    if collection_path.parent == PLATFORM_TESTS and collection_path.name in FRAMEWORKS:
        return collection_path.name not in BACKENDS or None
    return None


def pytest_collection_modifyitems(config, items):
    def runnable(item):
        return all(name in BACKENDS for mark in item.iter_markers("backend") for name in mark.args)

    config.hook.pytest_deselected(items=[item for item in items if not runnable(item)])
    items[:] = filter(runnable, items)
