"""transformers 4.57 and 5. Modules whose names end in a number serve that version only."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType


def for_version(stem: str) -> ModuleType:
    """Of two modules such as ``rules4`` and ``rules5``, the one for the imported transformers."""
    major = 4 if sys.modules["transformers"].__version__.startswith("4.") else 5
    return importlib.import_module(f"{__name__}.{stem}{major}")
