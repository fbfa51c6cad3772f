"""transformers 4's loading rules, which only rename."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from transformers import modeling_utils

from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import DType
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.libraries.common_rules import across_base_prefix, class_renamings, within
from hyperinit.libraries.transformers.sources import Source


def _renamings(model: Any) -> Mapping[str, str]:
    return class_renamings(model, modeling_utils.VLMS)


def sources(
    model: Any, keys: Collection[str], wanted: Collection[str], rules: Sequence[Any] | None = None
) -> dict[str, Source]:
    """By the name that each gives. Empty ``rules`` stand for none."""
    names = {key: key for key in keys}
    if rules is None:
        names = model._get_key_renaming_mapping(list(keys), _renamings(model))
    found: dict[str, Source] = {}
    for key, name in names.items():
        if own := across_base_prefix(model, name, wanted) or across_base_prefix(model, key, wanted):
            found.setdefault(own, Source(None, {key: None}))
    return found


def converted(
    model: Any,
    found: Mapping[str, Source],
    tensors: Mapping[str, StoredTensor],
    specs: Mapping[str, TensorSpec],
) -> Iterator[tuple[str, StoredTensor]]:
    return ((name, tensors[key]) for name, source in found.items() for key in source.patterns)


def reverted(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """``save_pretrained`` has no function for this: it uses each pattern as plain text."""

    def old_name(name: str) -> str:
        for old, new in _renamings(model).items():
            if re.search(new, name):
                return re.sub(new, re.sub(r"^\^|\(.*\)", "", old), name)
        return name

    return {old_name(name): tensor for name, tensor in tensors.items()}


def complaints(
    model: Any, missing: Collection[str], unexpected: Collection[str]
) -> tuple[Collection[str], Collection[str]]:
    """Those of the names and keys that the library does not ignore."""
    missing, unexpected = model._adjust_missing_and_unexpected_keys(missing, unexpected, False)
    return missing, unexpected


def kept_in_float32(model: Any, names: Sequence[str], dtype: DType) -> list[str]:
    strictly = list(model._keep_in_fp32_modules_strict or ())
    modules = {"float16": [*(model._keep_in_fp32_modules or ()), *strictly], "bfloat16": strictly}
    return within(modules.get(dtype.name, ()), names)
