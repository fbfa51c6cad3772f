"""Makes a transformers configuration small, without losing any kind of layer."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

_DEPTH = re.compile(r"(layers?|depths?|blocks|repeats)($|_(enc|dec|per_))")
_FEW = re.compile(r"heads?$|experts$|num_(codebooks|quantizers|code_groups)")
_SIZE = re.compile(
    r"hidden|dim|intermediate|channel|width|embd|embed|d_(model|ff|kv|inner|head|ssm|proj)|rank"
    r"|ffn|inner|mlp|dff|(feature|head|state|projection|proj|fusion|codebook)_size|filters"
    r"|features|vocab|position|n_ctx|max_.*len|buckets|_size$"
)
_MOST = 12_000_000  # elements
_TOKEN = re.compile(r"(token_ids?|_idx|_index)$")


class _Change(NamedTuple):
    part: int
    name: str
    value: Any


def shrunk(model_class: type[PreTrainedModel], default: PreTrainedConfig) -> PreTrainedConfig:
    """The default with every change that leaves a model of the same kinds of layer."""

    def measured(changes: list[_Change]) -> tuple[set[str], list[int]]:
        with torch.device("meta"):
            model = model_class(_changed(default, changes))
        kinds = {type(module).__name__ for module in model.modules() if _has_tensors(module)}
        return kinds, [tensor.numel() for tensor in (*model.parameters(), *model.buffers())]

    def try_changes(changes: list[_Change]) -> None:
        nonlocal sizes
        with suppress(Exception):
            found, smaller = measured(kept + changes) if changes else (kinds, sizes)
            if found >= kinds and smaller.count(0) <= sizes.count(0):
                kept.extend(changes)
                sizes = smaller
                return
        if half := len(changes) // 2:
            try_changes(changes[:half])
            try_changes(changes[half:])

    kept: list[_Change] = []
    kinds, sizes = measured([])
    for depth in (2, 4, 8):  # A hybrid may need several layers to show all of its kinds.
        try_changes(list(_shallower(_changed(default, kept), depth)))
    try_changes(list(_narrower(default)))
    if sum(sizes) > _MOST:
        raise MemoryError(f"It could not be shrunk below {sum(sizes):,} elements.")
    return _changed(default, kept)


def _has_tensors(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def _parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    inner = (each for each in vars(config).values() if isinstance(each, PreTrainedConfig))
    return [config, *(part for each in inner for part in _parts(each))]


def _changed(default: PreTrainedConfig, changes: list[_Change]) -> PreTrainedConfig:
    config = copy.deepcopy(default)
    parts = _parts(config)
    for part, name, value in changes:
        vars(parts[part])[name] = value
    return config


def _changes(config: PreTrainedConfig, names: re.Pattern[str], rule: Any) -> Iterator[_Change]:
    def applied(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(applied, value))
        return rule(value) if type(value) is int else value

    for number, part in enumerate(_parts(config)):
        for name, value in vars(part).items():
            if names.search(name) and applied(value) != value:
                yield _Change(number, name, applied(value))


def _shallower(config: PreTrainedConfig, depth: int) -> Iterator[_Change]:
    return _changes(config, _DEPTH, lambda layers: min(layers, depth))


def _narrower(config: PreTrainedConfig) -> Iterator[_Change]:
    """Sizes keep their order, so that a layer's two fans still differ."""
    yield from _changes(config, _TOKEN, lambda token: min(token, 7))
    yield from _changes(config, _FEW, lambda count: min(count, 4))
    yield from _changes(
        config, _SIZE, lambda size: size if size <= 64 else 32 * max(1, size.bit_length() // 2 - 4)
    )
