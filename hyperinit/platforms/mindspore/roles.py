"""What a parameter is for, so that other frameworks' checkpoints can be matched to it."""

from __future__ import annotations

from typing import Any

from mindspore import mint, nn

from hyperinit.platforms.mindspore import internals

_LAYERS: dict[str, Any] = {
    "linear": (nn.Dense, nn.Linear),
    "embedding": (nn.Embedding, mint.nn.Embedding),
    "conv1d": nn.Conv1d,  # mint's has PyTorch's shape, and so needs no role.
    "conv1d_transpose": nn.Conv1dTranspose,
    "batch_norm": internals.BATCH_NORMS,
    "instance_norm": internals.INSTANCE_NORMS,
    "layer_norm": (nn.LayerNorm, mint.nn.LayerNorm),
    "group_norm": (nn.GroupNorm, mint.nn.GroupNorm),
    "prelu": (nn.PReLU, mint.nn.PReLU),
}
_STATISTICS = {
    "moving_mean": "running_mean",
    "running_mean": "running_mean",
    "moving_variance": "running_var",
    "running_var": "running_var",
    "num_batches_tracked": "num_batches_tracked",
}
_PARTS = {
    **dict.fromkeys(("weight", "gamma", "embedding_table", "w"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    **_STATISTICS,
}


def role_of(layer: Any, leaf: str) -> str | None:
    if leaf not in _PARTS or leaf not in internals.parameters(layer):
        return None
    names = (name for name, kinds in _LAYERS.items() if isinstance(layer, kinds))
    return next((f"{name}.{_PARTS[leaf]}" for name in names), None)


def is_running_statistic(leaf: str, parameter: Any) -> bool:
    """MindSpore keeps these as parameters, where other frameworks have buffers."""
    return leaf in _STATISTICS and parameter is not None and not parameter.requires_grad
