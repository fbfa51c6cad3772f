"""Makes a transformers configuration small, without losing any kind of layer."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

_DEPTH = re.compile(r"(layers?|depths?|blocks|repeats)($|_(enc|dec|per_))")
_PER_LAYER = re.compile(r"layer|types?$")
_FEW = re.compile(r"heads?$|experts$|num_(codebooks|quantizers|code_groups)")
_SIZE = re.compile(
    r"hidden|dim|intermediate|channel|width|embd|embed|d_(model|ff|kv|inner|head|ssm|proj)|rank"
    r"|ffn|inner|mlp|dff|(feature|head|state|projection|proj|fusion|codebook)_size|filters"
    r"|features|vocab|position|n_ctx|max_.*len|buckets|latents|_size$"
)
_PLENTY, _MOST = 1_000_000, 40_000_000  # elements
_FIRST_WIDTH = re.compile(r"num_filters|encoder_hidden_size|embed_dim|embeds_hidden_size")
_TOKEN = re.compile(r"(token_ids?|_idx|_index)$")


class _Change(NamedTuple):
    part: int
    name: str
    value: Any


def shrunk(model_class: type[PreTrainedModel], default: PreTrainedConfig) -> PreTrainedConfig:
    """The default with every change that leaves a model of the same kinds of layer.

    If possible, it is one that the library reads again once it is saved.
    """
    with suppress(Exception):
        if default.model_type and _saved_and_read(default):
            return _shrunk(model_class, default, can_be_saved=True)
    return _shrunk(model_class, default, can_be_saved=False)


def _shrunk(
    model_class: type[PreTrainedModel], default: PreTrainedConfig, can_be_saved: bool
) -> PreTrainedConfig:
    def measured(changes: list[_Change]) -> tuple[set[str], list[int]]:
        config = _changed(default, changes)
        if can_be_saved:
            _saved_and_read(config)
        with torch.device("meta"):
            model = model_class(config)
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

    kept = list(_small_timm_backbones(default))
    try:
        kinds, sizes = measured(kept)
    except Exception:
        kept, (kinds, sizes) = [], measured([])
    for depth in (2, 4, 8):  # A hybrid may need several layers to show all of its kinds.
        try_changes(list(_changes(_changed(default, kept), _DEPTH, depth)))
    shallow = _changed(default, kept)
    try_changes(
        [*_changes(default, _TOKEN, 7), *_changes(default, _FEW, 4), *_narrower(shallow, 32)]
    )
    for unit in (48, 128):  # for sizes that must be divisible by three, or by much
        if sum(sizes) > _PLENTY:
            try_changes(list(_narrower(_changed(default, kept), unit)))
    if sum(sizes) > _PLENTY:  # Some networks double their width at every stage.
        try_changes(list(_changes(_changed(default, kept), _FIRST_WIDTH, 8)))
    if sum(sizes) > _MOST:
        raise MemoryError(f"It could not be shrunk below {sum(sizes):,} elements.")
    return _changed(default, kept)


def _saved_and_read(config: PreTrainedConfig) -> PreTrainedConfig:
    """The library checks a configuration when it reads one."""
    return type(config).from_dict(json.loads(config.to_json_string(use_diff=False)))


def _has_tensors(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def _parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    inner = (each for each in vars(config).values() if isinstance(each, PreTrainedConfig))
    return [config, *(part for each in inner for part in _parts(each))]


def _changed(default: PreTrainedConfig, changes: list[_Change]) -> PreTrainedConfig:
    config = copy.deepcopy(default)
    parts = _parts(config)
    for part, name, value in changes:
        settings = vars(parts[part])
        for other, each in settings.items() if name == "num_hidden_layers" else ():
            if _PER_LAYER.search(other) and isinstance(each, list) and len(each) == settings[name]:
                settings[other] = each[:value]
        settings[name] = value
    return config


def _changes(
    config: PreTrainedConfig, names: re.Pattern[str], most: int | Callable[[int], int]
) -> Iterator[_Change]:
    """Limits the whole numbers in the named settings."""

    def limited(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(limited, value))
        return min(value, most(value) if callable(most) else most) if type(value) is int else value

    for number, part in enumerate(_parts(config)):
        for name, value in vars(part).items():
            if names.search(name) and limited(value) != value:
                yield _Change(number, name, limited(value))


def _small_timm_backbones(config: PreTrainedConfig) -> Iterator[_Change]:
    """A backbone from timm has no settings to shrink, and is swept with timm's other models."""
    for number, part in enumerate(_parts(config)):
        for name in ("backbone" if part.model_type == "timm_backbone" else None, "architecture"):
            if isinstance(vars(part).get(name), str):
                yield _Change(number, name, "test_resnet")
                yield _Change(number, "model_args", None)


def _narrower(config: PreTrainedConfig, unit: int) -> Iterator[_Change]:
    """Sizes far apart stay apart, so that a layer's two fans still differ."""
    return _changes(config, _SIZE, lambda size: unit * max(1, size.bit_length() // 2 - 4))
