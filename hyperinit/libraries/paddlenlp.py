"""PaddleNLP's loading rules: PyTorch's names, fused weights, and their tensor-parallel order."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paddlenlp.transformers.model_utils import PretrainedModel

from hyperinit.checkpoint.loading.library import Library, folder_of
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.tensors import StoredTensor, concat, saver_of, with_saver
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import MismatchError
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.libraries.common_rules import across_base_prefix, in_float32_modules, with_exceptions
from hyperinit.libraries.lazy_numpy import LazyArray
from hyperinit.libraries.paddle_models import is_split_plainly, library_names, was_saved_in_shards


class PaddleNLP(Library):
    def owns(self, layer: Any) -> bool:
        return isinstance(layer, PretrainedModel)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        if was_saved_in_shards(tensors):
            return tensors
        names = library_names(model, wanted)
        try:
            ours, foreign = _in_paddles_layout(model, tensors)
            state, _ = type(model).convert_fuse_and_split(model.config, ours)
            found = {across_base_prefix(model, key, names) or key: a for key, a in state.items()}
            result = {key: array.stored for key, array in found.items()}
            for key, action in _rearranging_splits(model, found.keys() & names.keys()).items():
                info = wanted[names[key]]
                if is_split_plainly(info) and result[key].shape == info.spec.shape:
                    shards = [shard.stored for shard in action(found[key])]
                    result[key] = concat(shards, -1 if action.keywords.get("is_column", 1) else 0)
        except (AssertionError, TypeError, ValueError) as error:
            raise MismatchError(
                f"PaddleNLP's rules for {type(model).__name__} cannot be applied to this "
                f"checkpoint: {error}. The model is unchanged."
            ) from error
        named = {names.get(key, key): tensor for key, tensor in (foreign | result).items()}
        return with_exceptions(model, named, wanted)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        return in_float32_modules(model, names, dtype)


def _in_paddles_layout(
    model: Any, tensors: Mapping[str, StoredTensor]
) -> tuple[dict[str, LazyArray], dict[str, StoredTensor]]:
    """The tensors whose layout is known to be Paddle's, and those of another framework."""
    ours, foreign = {}, {}
    for key, tensor in tensors.items():
        if saver_of(tensor) in (None, "paddle"):
            ours[key] = LazyArray(with_saver(tensor, "paddle"))
        else:
            foreign[key] = tensor
    from_torch = {key: t for key, t in foreign.items() if saver_of(t) == "torch"}
    for mapping in _name_mappings(model, from_torch):
        if (key := mapping.source_name) in from_torch:
            tensor = from_torch[key]
            ours[mapping.target_name] = mapping.run(
                {key: LazyArray(with_saver(tensor, "paddle"))}, key
            )
            foreign.pop(key, None)
    return ours, foreign


def _name_mappings(model: Any, tensors: Mapping[str, StoredTensor]) -> list[Any]:
    """They depend on the class that the files' configuration names."""
    if not tensors:
        return []
    config, saved = copy.copy(model.config), config_in(folder_of(tensors.values()))
    config.architectures = saved.get("architectures") or [type(model).__name__]
    try:
        return list(type(model)._get_name_mappings(config))
    except NotImplementedError:
        return []


def _rearranging_splits(model: Any, keys: Iterable[str]) -> dict[str, Any]:
    """Functions that give every rank's shard, for the weights whose shards are no plain runs."""
    if model.config.tensor_parallel_degree <= 1:
        return {}
    config = copy.copy(model.config)
    config.tensor_parallel_rank = None
    keys = set(keys)
    actions = type(model).get_tensor_parallel_convert_actions(config, keys, ignore_error=True)
    return {
        key: action
        for key, action in actions.items()
        if key in keys and any(v for name, v in action.keywords.items() if name != "is_column")
    }
