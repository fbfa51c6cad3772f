"""What the plugins for PaddleNLP and paddleformers share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hyperinit.checkpoint.stored.tensors import StoredTensor, chunking_of
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.layout.plans import segments_of


def library_names(model: Any, wanted: Mapping[str, TensorInfo]) -> dict[str, str]:
    """Each wanted name, by the library's. Its pipelines number their layers, and map them back."""
    if not hasattr(model, "_pipeline_name_mapping"):
        return {name: name for name in wanted}
    ours = {id(info.tensor): name for name, info in wanted.items()}
    state = model.state_dict()
    return {key: ours[id(tensor)] for key, tensor in state.items() if id(tensor) in ours}


def is_split_plainly(info: TensorInfo) -> bool:
    """Whether each rank holds one run of the tensor, as fleet's layers do.

    A fused weight must then be arranged rank by rank: gate and up of the first, then of the next.
    """
    return max(info.spec.dims_mapping, default=-1) >= 0 and not segments_of(info.spec)


def was_saved_in_shards(tensors: Mapping[str, StoredTensor]) -> bool:
    """Such a checkpoint has the layout of the model that saved it, which no rule is for."""
    return any(chunking_of(tensor)[1] for tensor in tensors.values())
