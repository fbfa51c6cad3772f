"""Every model in paddle.vision.models, and every layer with parameters in paddle.nn."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import paddle
from paddle import nn
from paddle.vision import models

from zoo.cases import Case, Framework, Tensor

WIDTH = 24

# Arguments by name, for whichever layer requires them.
REQUIRED: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(
        ("num_channels", "num_features", "normalized_shape", "embedding_dim", "in_features"),
        lambda: 32,
    ),
    **dict.fromkeys(("input_size", "in_channels", "feature_size", "in1_features"), lambda: 12),
    **dict.fromkeys(("embed_dim", "d_model", "hidden_size", "in2_features"), lambda: 16),
    **dict.fromkeys(("out_features", "out_channels", "dim_feedforward"), lambda: 24),
    **dict.fromkeys(("num_embeddings", "num_classes", "n_classes"), lambda: 20),
    **dict.fromkeys(("num_groups", "num_heads", "nhead", "num_layers"), lambda: 2),
    **dict.fromkeys(("cell", "cell_fw", "cell_bw"), lambda: nn.GRUCell(12, 16)),
    "kernel_size": lambda: 3,
    "weight_shape": lambda: [24, 12, 3],
    "cutoffs": lambda: [5, 12],
    "encoder_layer": lambda: nn.TransformerEncoderLayer(16, 2, 24),
    "decoder_layer": lambda: nn.TransformerDecoderLayer(16, 2, 24),
}


def _parameter() -> Any:
    return paddle.create_parameter([12, 8], "float32")


def _weight_norm(dim: int | None) -> Any:
    return nn.utils.weight_norm(nn.Conv2D(4, 6, 3), dim=dim)


def _weight_norm_removed() -> Any:
    return nn.utils.remove_weight_norm(_weight_norm(0))


# Containers, and options that change how a layer is filled.
VARIANTS: dict[str, Callable[[], Any]] = {
    "Transformer": partial(nn.Transformer, 16, 2, 2, 2, 24),
    "Sequential": lambda: nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1D(12)),
    "LayerList": lambda: nn.LayerList([nn.Linear(8, 12)] * 2),
    "LayerDict": lambda: nn.LayerDict({"a": nn.Linear(8, 12)}),
    "ParameterList": lambda: nn.ParameterList([_parameter(), _parameter()]),
    "ParameterDict": lambda: nn.ParameterDict({"a": _parameter()}),
    "Embedding-padding": partial(nn.Embedding, 20, 8, padding_idx=7),
    "Embedding-padding-last": partial(nn.Embedding, 20, 8, padding_idx=-1),
    "LSTM-bidirectional": partial(nn.LSTM, 12, 16, 2, "bidirect"),
    "LSTM-projected": partial(nn.LSTM, 12, 16, proj_size=8),
    "GRU-no-bias": partial(nn.GRU, 12, 16, bias_ih_attr=False, bias_hh_attr=False),
    "Conv2D-groups": partial(nn.Conv2D, 12, 24, 3, groups=4),
    "BatchNorm2D-no-bias": partial(nn.BatchNorm2D, 8, bias_attr=False),
    "PReLU-channels": partial(nn.PReLU, 8, 0.1),
    "MultiHeadAttention-kdim": partial(nn.MultiHeadAttention, 16, 2, kdim=8, vdim=12),
    "weight_norm": partial(_weight_norm, 0),
    "weight_norm-dim1": partial(_weight_norm, 1),
    "weight_norm-whole": partial(_weight_norm, None),
    "weight_norm-removed": _weight_norm_removed,
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(12, 8)),
    "compat.Linear": lambda: paddle.compat.nn.Linear(12, 8),
    "compat.MultiheadAttention": lambda: paddle.compat.nn.MultiheadAttention(16, 2),
}


def _construct(kind: type) -> Any:
    required = [
        each.name
        for each in inspect.signature(kind).parameters.values()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    return kind(**{name: REQUIRED[name]() for name in required})


def _may_have_parameters(kind: type) -> bool:
    try:
        return bool(_construct(kind).parameters())
    except (KeyError, TypeError, ValueError):
        # Then it is listed, and counts as one that does not build.
        bases = [base for base in kind.__mro__ if issubclass(base, nn.Layer)][:-1]
        return any("create_parameter" in inspect.getsource(base) for base in bases)


def layers() -> list[Case]:
    exported = (getattr(nn, name) for name in nn.__all__)
    kinds = {k.__name__: k for k in exported if inspect.isclass(k) and issubclass(k, nn.Layer)}
    builds = {
        name: partial(_construct, kind)
        for name, kind in kinds.items()
        if name not in VARIANTS and _may_have_parameters(kind)
    }
    return [Case(name, build) for name, build in sorted((builds | VARIANTS).items())]


def _narrow(build: Callable[[], Any]) -> Any:
    """Cap every dimension of every parameter. The model cannot run then, but it is built alike."""
    create = nn.Layer.create_parameter

    def capped(layer: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        narrow = [min(size, WIDTH + 4 * dim) for dim, size in enumerate(shape)]
        return create(layer, narrow, *args, **kwargs)

    with mock.patch.object(nn.Layer, "create_parameter", capped):
        return build()


def vision_models() -> list[Case]:
    """Each function, and each class that no function builds."""
    builds = {name: getattr(models, name) for name in models.__all__}
    chosen = {n: build for n, build in builds.items() if inspect.isfunction(build) or n == "LeNet"}
    return [Case(n, partial(_narrow, build), 3, full_size=build) for n, build in chosen.items()]


def _named_tensors(layer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, tensor in {**layer._parameters, **layer._buffers}.items():
        if tensor is not None and name != "_dropout_state":  # cuDNN's, which has no values yet.
            yield prefix + name, tensor
    for name, child in layer._sub_layers.items():
        yield from _named_tensors(child, f"{prefix}{name}.") if child is not None else ()


def tensors(model: Any) -> dict[str, Tensor]:
    return {
        name: Tensor(
            values=tensor.numpy() if tensor._is_initialized() else None,
            dtype=str(tensor.dtype),
            trainable=not tensor.stop_gradient,
            identity=id(tensor),
            kind=type(tensor).__name__,
        )
        for name, tensor in _named_tensors(model)
    }


FRAMEWORK = Framework(
    backend="paddle",
    seed=paddle.seed,
    tensors=tensors,
    families={"paddle.nn": layers, "paddle.vision": vision_models},
)
