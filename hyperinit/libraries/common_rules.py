"""Rules that several libraries have taken over from transformers."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import DType


def across_base_prefix(model: Any, name: str, names: Container[str]) -> str | None:
    """The files of a base model fit one with a head, and the reverse."""
    prefix = f"{model.base_model_prefix}."
    spellings = (name, name.removeprefix(prefix), prefix + name)
    return next((spelling for spelling in spellings if spelling in names), None)


def class_renamings(model: Any, families: Iterable[str]) -> Mapping[str, str]:
    """A class's own renamings are applied only to the named families of models."""
    classes = [kind.__name__.lower() for kind in type(model).__mro__]
    applies = any(family in name for family in families for name in classes)
    return model._checkpoint_conversion_mapping if applies else {}


def with_exceptions(
    model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, object]
) -> dict[str, StoredTensor | None]:
    """Drop the keys that the model's class ignores, and mark the names that it does without."""

    def listed(attribute: str, name: str) -> bool:
        return any(re.search(each, name) for each in getattr(type(model), attribute, None) or ())

    optional = {name: None for name in wanted if listed("_keys_to_ignore_on_load_missing", name)}
    return optional | {
        key: tensor
        for key, tensor in tensors.items()
        if key in wanted or not listed("_keys_to_ignore_on_load_unexpected", key)
    }


def in_float32_modules(model: Any, names: Iterable[str], dtype: DType) -> list[str]:
    modules = (model._keep_in_fp32_modules or ()) if dtype.itemsize < 4 else ()
    return within(modules, names)


def within(modules: Iterable[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(f".{module}." in f".{name}." for module in modules)]
