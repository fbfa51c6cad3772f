"""A module's own tensors, and the wrappers whose children have ordinary names."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import internals
from hyperinit.recording.host import Kind

LAZY = nn.parameter.UninitializedTensorMixin
_MACHINERY = {*vars(nn.Module()), internals.CONVERTER}

# (Python module, class, child). Names decide seeds, so this cannot depend on any plugin.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch.optim.swa_utils", "AveragedModel", "module"),
    ("peft.peft_model", "PeftModel", "base_model"),
    ("peft.mixed_model", "PeftMixedModel", "base_model"),
    ("peft.tuners.tuners_utils", "BaseTuner", "model"),
    ("peft.tuners.tuners_utils", "BaseTunerLayer", "base_layer"),
    ("peft.utils.other", "AuxiliaryTrainingWrapper", "original_module"),
)
_WRAPPED = {child for *_, child in _WRAPPERS}


def is_wrapped(module: nn.Module, child: str) -> bool:
    return child in internals.WRAPPED_CHILDREN or (
        child in _WRAPPED
        and any(
            child == wrapped and isinstance(module, getattr(sys.modules.get(home), name, ()))
            for home, name, wrapped in _WRAPPERS
        )
    )


def registered(module: nn.Module) -> list[tuple[str, torch.Tensor, Kind]]:
    """A module's own parameters and buffers, without those that a lazy layer has yet to make."""
    found: list[tuple[str, torch.Tensor, Kind]] = []
    for name, tensor in internals.own_parameters(module).items():
        if tensor is not None and not isinstance(tensor, LAZY):
            found.append((name, tensor, "parameter"))
    for name, tensor in internals.own_buffers(module).items():
        if tensor is not None and not isinstance(tensor, LAZY):
            found.append((name, tensor, "buffer"))
    return found


def attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """What the model's code has set, in the order of the names."""
    everything = module.__dict__
    return [(name, everything[name]) for name in sorted(everything.keys() - _MACHINERY)]
