"""Every layer with parameters in mindspore.nn and mindspore.mint.nn."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import mindspore
from mindspore import mint, nn, ops

from zoo.cases import Case, Framework, Tensor

# Arguments by name, for whichever layer requires them.
REQUIRED: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(
        ("num_channels", "num_features", "embedding_size", "embedding_dim"), lambda: 32
    ),
    **dict.fromkeys(("input_size", "in_channels", "in1_channels", "in_features"), lambda: 12),
    **dict.fromkeys(("embed_dim", "d_model", "hidden_size", "in2_channels"), lambda: 16),
    **dict.fromkeys(("out_features", "out_channels"), lambda: 24),
    **dict.fromkeys(("num_embeddings", "vocab_size"), lambda: 20),
    **dict.fromkeys(("num_groups", "num_heads", "nhead", "num_layers", "field_size"), lambda: 2),
    "kernel_size": lambda: 3,
    "normalized_shape": lambda: (4, 8),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(16, 2, 24),
    "decoder_layer": lambda: nn.TransformerDecoderLayer(16, 2, 24),
}


def _ramp(*shape: int) -> Any:
    return ops.arange(12 * 24 * 3, dtype=mindspore.float32).reshape(shape)


# Containers, layers whose signature hides their arguments, and options that change the filling.
VARIANTS: dict[ModuleType, dict[str, Callable[[], Any]]] = {
    nn: {
        **{kind.__name__: partial(kind, 12, 16) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
        "Transformer": partial(nn.Transformer, 16, 2, 2, 2, 24),
        "TransformerEncoderLayer": REQUIRED["encoder_layer"],
        "TransformerDecoderLayer": REQUIRED["decoder_layer"],
        "SequentialCell": lambda: nn.SequentialCell(nn.Dense(8, 12), nn.BatchNorm1d(12)),
        "CellList": lambda: nn.CellList([nn.Dense(8, 12)] * 2),
        "CellDict": lambda: nn.CellDict({"a": nn.Dense(8, 12)}),
        "LSTM-bidirectional": partial(nn.LSTM, 12, 16, 2, bidirectional=True),
        "GRU-no-bias": partial(nn.GRU, 12, 16, has_bias=False),
        "RNN-float16": partial(nn.RNN, 12, 16, dtype=mindspore.float16),
        "Embedding-padding": partial(nn.Embedding, 20, 8, padding_idx=7),
        "Embedding-uniform": partial(nn.Embedding, 20, 8, embedding_table="uniform"),
        "Embedding-given": lambda: nn.Embedding(24, 36, False, _ramp(24, 36), padding_idx=0),
        "Conv1d-given": lambda: nn.Conv1d(12, 24, 3, weight_init=_ramp(24, 12, 3)),
        "Conv2d-groups-bias": partial(nn.Conv2d, 12, 24, 3, group=4, has_bias=True),
        "Conv2d-dirac": partial(nn.Conv2d, 12, 24, 3, weight_init="dirac"),
        "Conv2dBnAct-norm": partial(nn.Conv2dBnAct, 12, 24, 3, has_bn=True, activation="prelu"),
        "Dense-orthogonal": partial(nn.Dense, 12, 24, "orthogonal", "ones"),
        "Dense-float16": partial(nn.Dense, 12, 24, dtype=mindspore.float16),
        "BatchNorm2d-frozen": partial(nn.BatchNorm2d, 8, affine=False),
        "BatchNorm2d-random": partial(nn.BatchNorm2d, 32, moving_mean_init="normal"),
        "PReLU-channels": partial(nn.PReLU, 3, [0.1, 0.2, 0.3]),
        "MultiheadAttention-kdim": partial(nn.MultiheadAttention, 16, 2, kdim=8, vdim=12),
        "MultiheadAttention-bias-kv": partial(nn.MultiheadAttention, 16, 2, add_bias_kv=True),
    },
    mint.nn: {
        "Embedding-padding": partial(mint.nn.Embedding, 20, 8, padding_idx=-1),
        "Embedding-given": lambda: mint.nn.Embedding(24, 36, _weight=_ramp(24, 36), _freeze=True),
        "Conv2d-groups": partial(mint.nn.Conv2d, 12, 24, 3, groups=4),
        "BatchNorm2d-frozen": partial(mint.nn.BatchNorm2d, 8, affine=False),
        "LayerNorm-no-bias": partial(mint.nn.LayerNorm, 8, bias=False),
    },
}


def _required(kind: type) -> list[str]:
    arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [argument.name for argument in arguments if argument.default is argument.empty]


def _build(kind: type) -> Any:
    return kind(**{name: REQUIRED[name]() for name in _required(kind)})


def _has_parameters(kind: type) -> bool:
    """Judged by its code, so that a layer that cannot be built here is still listed."""
    bases = [base for base in kind.__mro__ if issubclass(base, nn.Cell) and base is not nn.Cell]
    code = "".join(inspect.getsource(base.__init__) for base in bases)
    return bool(re.search(r"\b(Parameter|Dense|Conv2d|BatchNorm2d|Transformer\w+Layer)\(", code))


def layers(module: ModuleType) -> list[Case]:
    builds = {
        name: partial(_build, kind)
        for name, kind in sorted(vars(module).items())
        if isinstance(kind, type) and issubclass(kind, nn.Cell)
        if kind.__module__.startswith(("mindspore.nn.layer", "mindspore.mint"))
        if _has_parameters(kind)
    }
    return [Case(name, build) for name, build in (builds | VARIANTS[module]).items()]


def _walk(cell: Any, prefix: str) -> Iterator[tuple[str, Any, str]]:
    for kind, found in (("parameter", cell._params), ("buffer", cell._buffers)):
        yield from ((prefix + name, tensor, kind) for name, tensor in found.items())
    # An embedding's init_tensor only repeats its table.
    held = {name: value for name, value in vars(cell).items() if name != "init_tensor"}
    yield from ((prefix + name, value, "attribute") for name, value in held.items())
    for name, child in cell._cells.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def tensors(model: Any) -> dict[str, Tensor]:
    return {
        name: Tensor(
            None if tensor.has_init else tensor.asnumpy().copy(),
            str(tensor.dtype),
            getattr(tensor, "requires_grad", False),
            id(tensor),
            f"{kind} {type(tensor).__name__} {getattr(tensor, 'name', '')}",
        )
        for name, tensor, kind in _walk(model, "")
        if isinstance(tensor, mindspore.Tensor)
    }


def _seed(seed: int) -> None:
    mindspore.set_seed(seed)
    with suppress(SystemError):  # With NumPy 2, a process's first operator raises this once.
        ops.mul(mindspore.Tensor([1.0]), 2)


FRAMEWORK = Framework(
    "mindspore",
    _seed,
    tensors,
    {"mindspore.nn": partial(layers, nn), "mindspore.mint.nn": partial(layers, mint.nn)},
)
