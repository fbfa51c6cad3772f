"""Imports timm, with a STAND-IN for torchvision where that cannot be imported.

torchvision from PyPI does not import beside the CPU build of torch. timm's models only name its
transforms, data sets and frozen batch norm, and build none of them.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from unittest.mock import MagicMock

from torch import nn

_NAMED = ("datasets", "models", "models.feature_extraction", "ops", "ops.misc", "transforms")


def import_timm() -> ModuleType:
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError):
        return _with_stand_in()
    return importlib.import_module("timm")


def _with_stand_in() -> ModuleType:
    names = ["torchvision", *(f"torchvision.{name}" for name in (*_NAMED, "transforms.functional"))]
    stand_in = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (nn.Module,), {}))
    sys.modules.update(dict.fromkeys(names, stand_in))
    try:
        return importlib.import_module("timm")
    finally:  # transformers must not take it for the real one.
        for name in names:
            del sys.modules[name]
