"""mindone's loading rules: those of transformers 4 and of diffusers, and MindSpore's names."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hyperinit.checkpoint.loading.library import Library
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import DType
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.libraries import common_rules


def _renamed(model: Any, home: Any) -> dict[str, str | None]:
    """MindSpore's name for each of PyTorch's that differs. ``None`` is for a tensor it lacks."""
    return {key: name for key, (name, _) in home._get_pt2ms_mappings(model).items()}


def _fitted(tensor: StoredTensor, info: TensorInfo | None) -> StoredTensor:
    """MindSpore's 1-D convolutions have an extra dimension, under weight normalisation too."""
    grown = (*tensor.shape[:-1], 1, *tensor.shape[-1:])
    return (
        tensor.reshape(grown) if info and len(grown) == 4 and info.spec.shape == grown else tensor
    )


class MindOneTransformers(Library):
    def __init__(self) -> None:
        self._home = sys.modules["mindone.transformers.modeling_utils"]

    def owns(self, layer: Any) -> bool:
        return isinstance(layer, self._home.PreTrainedModel)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        renamings = common_rules.class_renamings(model, self._home.VLMS)
        leaves = _renamed(model, self._home)
        known, result = wanted.keys() | leaves.keys(), {}
        for key, new in model._get_key_renaming_mapping(list(tensors), renamings).items():
            name = key if key in wanted else common_rules.across_base_prefix(model, new, known)
            if own := leaves.get(name, name) if name else key:
                result[own if own in wanted else key] = _fitted(tensors[key], wanted.get(own))
        return common_rules.with_exceptions(model, result, wanted)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        return common_rules.in_float32_modules(model, names, dtype)


class MindOneDiffusers(Library):
    def __init__(self) -> None:
        self._home = sys.modules["mindone.diffusers.models.modeling_utils"]

    def owns(self, layer: Any) -> bool:
        return isinstance(layer, self._home.ModelMixin)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        state, leaves, result = dict(tensors), _renamed(model, self._home), {}
        model._fix_state_dict_keys_on_load(state)
        for key, tensor in state.items():
            if own := key if key in wanted else leaves.get(key, key):
                result[own if own in wanted else key] = _fitted(tensor, wanted.get(own))
        return common_rules.with_exceptions(model, result, wanted)
