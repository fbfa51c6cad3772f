"""Finds a model's layers and tensors, and their names, kinds and roles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel

from hyperinit.platforms.paddle import internals, records

_LINEAR = (
    nn.Linear,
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


class Member(NamedTuple):
    """A tensor under one of its names, and the layer that holds it as ``leaf``."""

    name: str
    tensor: Any
    kind: Literal["parameter", "buffer", "attribute"]
    layer: Any
    leaf: str

    @property
    def persistent(self) -> bool:
        return self.kind != "attribute" and internals.is_persistent(self.layer, self.leaf)


def role_of(layer: Any, leaf: str) -> str | None:
    kinds = (name for name, types in _LAYERS.items() if isinstance(layer, types))
    kind = next(kinds, None) if leaf in _PARTS else None
    return kind and f"{kind}.{_PARTS[leaf]}"


def is_running_statistic(layer: Any, leaf: str) -> bool:
    """Paddle keeps them as parameters."""
    return leaf in ("_mean", "_variance") and isinstance(layer, _LAYERS["batch_norm"])


def sublayers(layer: Any) -> list[Any]:
    return [child for child in internals.own_sublayers(layer).values() if child is not None]


def layers_in(
    model: Any, prefix: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Every layer under every prefix that it has. Paddle's own walk visits a shared one once."""
    yield prefix, model
    above = (*above, id(model))
    wrapped = next((n for kind, n in internals.WRAPPERS.items() if isinstance(model, kind)), None)
    for name, child in internals.own_sublayers(model).items():
        if child is not None and id(child) not in above:
            yield from layers_in(child, prefix if name == wrapped else f"{prefix}{name}.", above)


def members(model: Any) -> list[Member]:
    """The parameters and buffers, and then the deferred tensors that only containers hold."""
    layers = list(layers_in(model))
    found = [member for prefix, layer in layers for member in _registered(prefix, layer)]
    seen = {id(member.tensor) for member in found} | {id(layer) for _, layer in layers}
    for prefix, layer in layers:
        for leaf, value in internals.other_attributes(layer):
            for name, tensor in _contained(prefix + leaf, value, seen):
                found.append(Member(name, tensor, "attribute", layer, leaf))
    return found


def _registered(prefix: str, layer: Any) -> Iterator[Member]:
    for leaf, tensor in internals.own_parameters(layer).items():
        if tensor is not None and is_running_statistic(layer, leaf):
            yield Member(prefix + leaf, tensor, "buffer", layer, leaf)
        elif tensor is not None:
            yield Member(prefix + leaf, tensor, "parameter", layer, leaf)
    for leaf, tensor in internals.own_buffers(layer).items():
        if tensor is not None:
            yield Member(prefix + leaf, tensor, "buffer", layer, leaf)


def _contained(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, paddle.Tensor | nn.Layer | list | tuple | dict) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, paddle.Tensor):
        if internals.init_function(value) is not None or records.FILLED in vars(value):
            yield name, value
        return
    if isinstance(value, nn.Layer):
        tables = (internals.own_parameters, internals.own_buffers, internals.own_sublayers)
        items = [item for table in tables for item in table(value).items()]
        items += internals.other_attributes(value)
    else:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))  # type: ignore[arg-type]
    for key, item in items:
        yield from _contained(f"{name}.{key}", item, seen)
