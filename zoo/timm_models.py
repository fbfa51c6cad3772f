"""A small model from each of timm's architecture files, shrunk where its constructor allows."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from typing import Any

import torch

from zoo.cases import Case
from zoo.timm_import import import_timm

timm = import_timm()

# How the names of small variants go, from the smallest up.
_SMALL = ("test", "zepto", "atto", "femto", "pico", "nano", "xx", "xs", "tiny", "ti", "small")
_WIDTHS = (32, 48, 64, 96)
_OPTIONS = [
    ("depth", 2), ("depth", (1, 1, 1, 1)), ("depth", (1, 1, 1)), ("depths", (1, 1, 1, 1)),
    ("depths", (1, 1, 1)), ("layers", (1, 1, 1, 1)), ("num_blocks", 2),
    ("num_blocks", (1, 1, 1, 1)), ("embed_dim", 48), ("embed_dim", _WIDTHS),
    ("embed_dims", _WIDTHS), ("dims", _WIDTHS), ("mlp_ratio", 0.125),
]  # fmt: skip


def cases() -> list[Case]:
    return [case(module) for module in timm.list_modules()]


def case(module: str) -> Case:
    name = min(timm.list_models(module=module), key=_likely_size)
    create = functools.partial(timm.create_model, name)
    return Case(name, lambda: create(**_shrinking(name)), 3, create)


def _likely_size(name: str) -> tuple[object, ...]:
    words = name.split("_")
    numbers = [int(digits) for digits in re.findall(r"\d+", name)]
    return [not any(word.startswith(hint) for word in words) for hint in _SMALL], numbers, name


@functools.cache
def _shrinking(name: str) -> dict[str, Any]:
    """The options that make the model smaller, and cost it no kind of layer."""

    def measured(options: dict[str, Any]) -> tuple[set[str], int]:
        with torch.device("meta"):
            model = timm.create_model(name, **options)
        kinds = {type(each).__name__ for each in model.modules() if list(each.parameters())}
        return kinds, sum(parameter.numel() for parameter in model.parameters())

    kept = {"num_classes": 10}
    kinds, size = measured(kept)
    for key, value in _OPTIONS:
        with suppress(Exception):
            if key not in kept:
                found, smaller = measured({**kept, key: value})
                if found >= kinds and smaller < size:
                    kept[key], size = value, smaller
    return kept
