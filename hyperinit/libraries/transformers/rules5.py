"""transformers 5's loading rules: renamings, and converters that stack, split or permute."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from transformers import conversion_mapping
from transformers import core_model_loading as core
from transformers.utils.loading_report import LoadStateDictInfo

from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import MismatchError, listing
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.libraries.lazy_torch import run_plainly, run_rule, shape_only
from hyperinit.libraries.stand_ins import as_built, stand_in
from hyperinit.libraries.transformers.sources import Source
from hyperinit.platforms.torch.arrays import torch_dtype


def sources(
    model: Any, keys: Collection[str], wanted: Collection[str], rules: Sequence[Any] | None = None
) -> dict[str, Source]:
    """By the first name that each gives. ``rules`` default to the library's for the model."""
    if rules is None:
        rules = conversion_mapping.get_model_conversion_mapping(as_built(model))
    renamings, converters = _by_kind(rules)
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    within = model.base_model_prefix, dict.fromkeys(wanted, True)
    found: dict[str, Source] = {}
    for key in _in_the_librarys_order(keys):
        name, pattern = core.rename_source_key(key, renamings, converters, *within)
        if name not in wanted and key in wanted:
            name, pattern = core.rename_source_key(key, [], [], *within)
        if name in wanted:
            source = found.get(name) or found.setdefault(name, Source(by_pattern.get(pattern)))
            if not source.patterns or (source.converter and pattern):
                source.patterns[key] = pattern
    return found


def _by_kind(rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, core.WeightConverter)]


def _in_the_librarys_order(keys: Collection[str]) -> list[str]:
    """It compares keys segment by segment, and a mixture of experts has few distinct ones."""
    of_segment = cache(core.dot_natural_key)
    return sorted(keys, key=lambda key: list(map(of_segment, key.split("."))))


def converted(
    model: Any,
    found: Mapping[str, Source],
    tensors: Mapping[str, StoredTensor],
    specs: Mapping[str, TensorSpec],
) -> Iterator[tuple[str, StoredTensor]]:
    whole_model = _WholeModel(model.config, specs)
    for name, source in found.items():
        stored = {key: tensors[key] for key in source.patterns}
        if source.converter is None:
            yield name, next(iter(stored.values()))
            continue
        try:
            yield from run_rule(partial(_convert, whole_model, name, source), stored).items()
        except Exception as error:
            raise MismatchError(
                f"transformers makes {name!r} out of {listing(stored, 3)} by "
                f"{source.converter.operations}, which fails: {error}. Some of its parts may be "
                "missing, or of another shape. The model is unchanged."
            ) from error


@dataclass
class _WholeModel:
    """All that converters ask of a model, answered as before it was sharded or cut in stages."""

    config: Any
    specs: Mapping[str, TensorSpec]

    def get_parameter(self, name: str) -> torch.Tensor:
        return shape_only(self.specs[name].shape, self.specs[name].dtype)


def _convert(
    model: Any, name: str, source: Source, tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(source.converter)  # It collects its tensors.
    for key, pattern in source.patterns.items():
        converter.add_tensor(name, key, pattern, tensors[key])
    results = converter.convert(name, model=model, config=model.config)
    return {each: value[0] if isinstance(value, list) else value for each, value in results.items()}


def reverted(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """One converter's tensors at a time, so that one that needs values does not read the rest."""
    rules = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    rules = [rule for rule in rules if not isinstance(rule, core.PrefixChange)]
    backwards = [rule.reverse_transform() for rule in reversed(rules)]
    converters = [rule for rule in backwards if isinstance(rule, core.WeightConverter)]
    groups: dict[str | None, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        first, pattern = core.rename_source_key(name, [], converters)
        groups.setdefault(first if pattern else None, {})[name] = tensor
    unloaded = stand_in(model, _weight_conversions=rules or None)
    revert = partial(core.revert_weight_conversion, unloaded)
    saved = {key: each for part in groups.values() for key, each in run_rule(revert, part).items()}
    shapes = {name: shape_only(each.shape, each.dtype) for name, each in tensors.items()}
    return {key: saved[key] for key in run_plainly(revert, shapes)}  # in the library's order


def findings(missing: Collection[str] = (), unexpected: Collection[str] = ()) -> Any:
    """What ``from_pretrained`` keeps of a load, for its report."""
    empty: dict[str, Any] = {name: set() for name in LoadStateDictInfo.__dataclass_fields__}
    given = {"missing_keys": set(missing), "unexpected_keys": set(unexpected)}
    return LoadStateDictInfo(**empty | given | {"error_msgs": [], "conversion_errors": {}})


def note_unused(model: Any, keys: Collection[str], rules: Sequence[Any], found: Any) -> None:
    """Under their new names. Those of the library's other pipeline stages are not unexpected."""
    kinds = _by_kind(rules)
    for name in {core.rename_source_key(key, *kinds)[0] for key in keys}:
        if hasattr(core, "_add_unmatched_checkpoint_key"):
            core._add_unmatched_checkpoint_key(name, model, found)
        else:
            found.unexpected_keys.add(name)


def complaints(
    model: Any, missing: Collection[str], unexpected: Collection[str]
) -> tuple[Collection[str], Collection[str]]:
    """Those of the names and keys that the library does not ignore."""
    model._adjust_missing_and_unexpected_keys(found := findings(missing, unexpected))
    return found.missing_keys, found.unexpected_keys


def kept_in_float32(model: Any, names: Sequence[str], dtype: DType) -> list[str]:
    return planned(model._get_dtype_plan(torch_dtype(dtype)), names)


def planned(dtype_plan: Mapping[str, Any] | None, names: Collection[str]) -> list[str]:
    if not dtype_plan:
        return []
    pattern, _, _ = core.build_glob_alternation(list(dtype_plan))
    return list(filter(pattern.search, names))
