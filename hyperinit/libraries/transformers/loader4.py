"""The steps of transformers 4.57's ``from_pretrained`` that differ in a block."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import transformers
from transformers import modeling_utils

from hyperinit.libraries.transformers.deferring import Wrapper, make_recipes
from hyperinit.libraries.transformers.files import WeightsFile, stored_in
from hyperinit.platforms.torch.blocks import defers

NEED_VALUES = ("tp_plan", "distributed_config")


def wrappers() -> list[tuple[Any, str, Wrapper]]:
    if not transformers.__version__.startswith("4.57."):
        raise ImportError("Earlier versions pass other arguments to load_shard_file.")
    return [
        (modeling_utils, "init_empty_weights", _left_to_the_block),
        (modeling_utils, "safe_open", _taken_for_pytorchs),
        (modeling_utils, "load_shard_file", _as_recipes),
    ]


def _left_to_the_block(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: nullcontext() if defers() else original(*args, **kwargs)


def _taken_for_pytorchs(original: Callable[..., Any]) -> Callable[..., Any]:
    """The library opens a file to ask which framework saved it. Its tensors tell us that."""

    def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, WeightsFile):
            return original(file, *args, **kwargs)
        return nullcontext(SimpleNamespace(metadata=lambda: {"format": "pt"}))

    return open_file


def _as_recipes(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(arguments: tuple[Any, ...]) -> Any:
        file, names, model = arguments[0], arguments[6], arguments[8]
        if not isinstance(file, WeightsFile):
            return original(arguments)
        stored = stored_in([file])  # The first shard stands for all.
        make_recipes(model, {names[key]: each for key, each in stored.items() if key in names})
        return [], None

    return load
