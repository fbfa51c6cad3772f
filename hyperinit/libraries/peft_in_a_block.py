"""PEFT's code that a block must not defer."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hyperinit.platforms.torch.blocks import defers, suspended
from hyperinit.plugins import patched


def patches() -> AbstractContextManager[object]:
    """AdaMSS seeds PyTorch's generator itself, and groups a weight's rows by the result.

    The groups are not saved. A deferred draw would give other ones than the adapter was trained on.
    """
    home = sys.modules.get("peft.tuners.adamss.layer")
    original = getattr(home, "slice_pca", None)
    if original is None:
        return nullcontext()

    def decompose(weight: torch.Tensor, rank: int, device: Any, *args: Any, **kwargs: Any) -> Any:
        if not defers():
            return original(weight, rank, device, *args, **kwargs)
        values = weight.detach().clone().numpy()
        with suspended():
            return original(torch.tensor(values), rank, torch.device("cpu"), *args, **kwargs)

    return patched(home, "slice_pca", decompose)
