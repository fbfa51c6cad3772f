"""MindSpore's part in honouring a cell's load hooks, its own loader and its extra state."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hyperinit.core.recipes.base import Context
from hyperinit.platforms.mindspore.arrays import to_array, to_tensor
from hyperinit.platforms.mindspore.host import HOST
from hyperinit.platforms.mindspore.innermost import outside_blocks
from hyperinit.plugins import Recipe
from hyperinit.recording.load_hooks import LoadHooks


class MindSporeLoadHooks(LoadHooks):
    host = HOST

    def is_harmless(self, function: Any) -> bool:
        return (getattr(function, "__module__", None) or "").startswith("mindspore.")

    def outside_blocks(self) -> AbstractContextManager[object]:
        return outside_blocks()

    def tensor_of(self, recipe: Recipe, *, lazy: bool) -> Any:
        with outside_blocks():
            return to_tensor(recipe.compute(Context()))

    def copy_of(self, tensor: Any) -> Any:
        with outside_blocks():
            return to_tensor(np.array(to_array(tensor)))
