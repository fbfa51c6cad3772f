"""Walks a model: its modules under their names, and the tensors that each holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from hyperinit.platforms.torch import internals

_MACHINERY = frozenset(vars(nn.Module()))
_HOLDERS = (torch.Tensor, list, tuple, dict)
_NESTING = 3  # how deep in lists and dictionaries a module's tensors are looked for

# The wrappers whose children have ordinary names: (Python module, class, children).
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", {"module"}),
    ("torch.nn.parallel", "DataParallel", {"module"}),
    ("peft.peft_model", "PeftModel", {"base_model"}),
    ("peft.mixed_model", "PeftMixedModel", {"base_model"}),
    ("peft.tuners.tuners_utils", "BaseTuner", {"model"}),
    ("peft.tuners.tuners_utils", "BaseTunerLayer", {"base_layer"}),
    ("peft.utils.other", "AuxiliaryTrainingWrapper", {"original_module"}),
)
_WRAPPED = {child for *_, children in _WRAPPERS for child in children}


class Place(NamedTuple):
    """A module, and the prefixes of its tensors' names without and with wrappers' segments."""

    module: nn.Module
    prefix: str
    raw_prefix: str


class Slot(NamedTuple):
    name: str
    tensor: torch.Tensor
    kind: Literal["parameter", "buffer", "attribute"]


def places(model: nn.Module) -> Iterator[Place]:
    """Every module under each of its paths, in the order of ``state_dict``."""
    stack: list[tuple[Place, tuple[int, ...]]] = [(Place(model, "", ""), ())]
    while stack:
        place, above = stack.pop()
        yield place
        (module, prefix, raw), above = place, (*above, id(place.module))
        for name, child in reversed(internals.own_children(module).items()):
            if id(child) not in above:
                own = prefix if _is_wrapped(module, name) else f"{prefix}{name}."
                stack.append((Place(child, own, f"{raw}{name}."), above))


def _is_wrapped(module: nn.Module, child: str) -> bool:
    return child in internals.WRAPPED_CHILDREN or (
        child in _WRAPPED
        and any(
            child in children and isinstance(module, getattr(sys.modules.get(home), name, ()))
            for home, name, children in _WRAPPERS
        )
    )


def slots(module: nn.Module, *, loose: bool = True) -> list[Slot]:
    """A module's own parameters and buffers, and the other tensors it holds that are deferred."""
    found = []
    for name, tensor in internals.own_parameters(module).items():
        if tensor is not None and not nn.parameter.is_lazy(tensor):
            found.append(Slot(name, tensor, "parameter"))
    for name, tensor in internals.own_buffers(module).items():
        if tensor is not None and not nn.parameter.is_lazy(tensor):
            found.append(Slot(name, tensor, "buffer"))
    attributes = vars(module)
    for name in sorted(attributes.keys() - _MACHINERY) if loose else ():
        if isinstance(value := attributes[name], _HOLDERS):
            inside = _meta_tensors(name, value, _NESTING)
            found += [slot for slot in inside if all(slot.tensor is not each[1] for each in found)]
    return found


def _meta_tensors(name: str, value: object, depth: int) -> Iterator[Slot]:
    if isinstance(value, torch.Tensor):
        if value.is_meta and not nn.parameter.is_lazy(value):
            yield Slot(name, value, "attribute")
    elif depth and isinstance(value, list | tuple | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, _HOLDERS):
                yield from _meta_tensors(f"{name}.{key}", each, depth - 1)
