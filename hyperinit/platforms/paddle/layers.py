"""What a tensor is in Paddle's own layers: its role, and whether it is a running statistic."""

from __future__ import annotations

from typing import Any

from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.incubate.nn import FusedLinear

from hyperinit.platforms.paddle import internals

_LINEAR = (
    nn.Linear,
    FusedLinear,
    meta_parallel.ColumnParallelLinear,
    meta_parallel.RowParallelLinear,
    *internals.SEQUENCE_PARALLEL_LINEARS,
)
_LAYERS = {
    "linear": _LINEAR,
    "embedding": (nn.Embedding, meta_parallel.VocabParallelEmbedding),
    "conv1d": (nn.Conv1D,),
    "conv1d_transpose": (nn.Conv1DTranspose,),
    "batch_norm": (nn.BatchNorm, internals.BatchNormBase),
    "instance_norm": (internals.InstanceNormBase,),
    "layer_norm": (nn.LayerNorm,),
    "group_norm": (nn.GroupNorm,),
    "prelu": (nn.PReLU,),
}
_PARTS = {
    "weight": "weight",
    "weight_v": "weight",  # under weight norm
    "weight_orig": "weight",  # under spectral norm
    "_weight": "weight",
    "scale": "weight",
    "bias": "bias",
    "_mean": "running_mean",
    "_variance": "running_var",
}


def role_of(layer: Any, leaf: str) -> str | None:
    if leaf == "weight" and isinstance(layer, FusedLinear) and layer.transpose_weight:
        return None  # It is [out, in], as in other frameworks.
    kinds = (name for name, types in _LAYERS.items() if isinstance(layer, types))
    kind = next(kinds, None) if leaf in _PARTS else None
    return kind and f"{kind}.{_PARTS[leaf]}"


def is_running_statistic(layer: Any, leaf: str) -> bool:
    """Paddle keeps them as parameters."""
    return leaf in ("_mean", "_variance") and isinstance(layer, _LAYERS["batch_norm"])
