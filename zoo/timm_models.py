"""The smallest model of each of timm's architectures, which have no common way to shrink."""

from __future__ import annotations

import functools
import re

import torch

from zoo.cases import Case
from zoo.timm_import import import_timm

timm = import_timm()

# Parts of names, from the smallest models up. They only choose which variants are measured.
_SMALL = ("test", "zepto", "atto", "femto", "pico", "nano", "xx", "xs", "tiny", "ti", "small")
_MEASURED = 3


def cases() -> list[Case]:
    return [case(module) for module in timm.list_modules()]


def case(module: str) -> Case:
    @functools.cache
    def smallest() -> str:
        return min(sorted(timm.list_models(module=module), key=_likely_size)[:_MEASURED], key=_size)

    return Case(module, lambda: timm.create_model(smallest(), num_classes=10), builds=3)


def _likely_size(name: str) -> tuple[object, ...]:
    words = name.split("_")
    numbers = [int(digits) for digits in re.findall(r"\d+", name)]
    return [not any(word.startswith(hint) for word in words) for hint in _SMALL], numbers


def _size(name: str) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
