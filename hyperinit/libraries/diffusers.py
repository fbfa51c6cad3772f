"""diffusers' loading rules: old names of attention blocks, and keys to ignore."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin

from hyperinit.checkpoint.loading.library import Library
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.dtypes import DType
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.libraries.common_rules import in_float32_modules, with_exceptions
from hyperinit.libraries.lazy_torch import run_rule


class Diffusers(Library):
    def owns(self, layer: Any) -> bool:
        return isinstance(layer, ModelMixin)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        def renamed(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            model._fix_state_dict_keys_on_load(state)
            return state

        return with_exceptions(model, run_rule(renamed, tensors), wanted)

    def to_files(self, model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        return dict(tensors)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        return in_float32_modules(model, names, dtype)
