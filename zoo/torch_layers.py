"""Every layer in torch.nn that holds tensors, every initialiser, and every parametrisation."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from zoo.cases import Case

# Values for required arguments, by name.
_ARGUMENTS = {
    "in_features": 24, "in1_features": 6, "in2_features": 8, "out_features": 40,
    "in_channels": 8, "out_channels": 12, "kernel_size": 3, "num_features": 16, "num_groups": 2,
    "num_channels": 8, "normalized_shape": 16, "num_embeddings": 40, "embedding_dim": 24,
    "input_size": 12, "hidden_size": 16, "embed_dim": 16, "num_heads": 2, "d_model": 16,
    "nhead": 2, "n_classes": 40, "num_classes": 40, "cutoffs": [10, 20], "num_layers": 2,
    "val": 0.3, "sparsity": 0.3,
}  # fmt: skip
_RECURRENT = {"input_size": 12, "hidden_size": 16, "num_layers": 2, "bidirectional": True}
_SMALL = {"d_model": 16, "nhead": 2, "dim_feedforward": 24}

# Layers whose required arguments are not numbers, and options that change the tensors.
_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "RNN": lambda: nn.RNN(**_RECURRENT),
    "GRU": lambda: nn.GRU(**_RECURRENT),
    "LSTM": lambda: nn.LSTM(**_RECURRENT, proj_size=8),
    "Transformer": lambda: nn.Transformer(**_SMALL, num_encoder_layers=2, num_decoder_layers=2),
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(**_SMALL),
    "TransformerDecoderLayer": lambda: nn.TransformerDecoderLayer(**_SMALL),
    "TransformerEncoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(**_SMALL), 2),
    "TransformerDecoder": lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(**_SMALL), 2),
    "ParameterList": lambda: nn.ParameterList([torch.randn(8, 8), torch.ones(3)]),
    "ParameterDict": lambda: nn.ParameterDict({"a": torch.rand(8, 8), "b": torch.eye(3)}),
    "Embedding with padding": lambda: nn.Embedding(40, 24, padding_idx=-3),
    "EmbeddingBag with padding": lambda: nn.EmbeddingBag(40, 24, padding_idx=3),
    "Embedding.from_pretrained": lambda: nn.Embedding.from_pretrained(torch.randn(40, 24)),
    "MultiheadAttention with kdim": lambda: nn.MultiheadAttention(16, 2, add_bias_kv=True, kdim=8),
    "InstanceNorm2d with state": lambda: nn.InstanceNorm2d(8, 1e-5, 0.1, True, True),
    "CrossEntropyLoss with weights": lambda: nn.CrossEntropyLoss(torch.arange(4.0)),
    "Conv2d channels last": lambda: nn.Conv2d(8, 12, 3).to(memory_format=torch.channels_last),
    **{
        f"Linear {dtype}": partial(nn.Linear, 24, 40, dtype=dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64)
    },
}


class _Symmetric(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.triu() + weight.triu(1).T

    def right_inverse(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.triu()


_WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "remove_weight_norm": lambda layer: nn.utils.remove_weight_norm(nn.utils.weight_norm(layer)),
    "parametrizations.weight_norm": parametrizations.weight_norm,
    "parametrizations.spectral_norm": parametrizations.spectral_norm,
    **{
        f"parametrizations.orthogonal {name}": partial(
            parametrizations.orthogonal, orthogonal_map=name
        )
        for name in ("matrix_exp", "cayley", "householder")
    },
    "register_parametrization": lambda layer: parametrize.register_parametrization(
        layer, "weight", _Symmetric()
    ),
    "remove_parametrizations": lambda layer: parametrize.remove_parametrizations(
        parametrizations.weight_norm(layer), "weight"
    ),
    "prune.l1_unstructured": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "prune.random_unstructured": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    "prune.ln_structured": lambda layer: prune.ln_structured(layer, "weight", 0.5, 2, 0),
}


def cases() -> list[Case]:
    builders = dict(_LAYERS)
    for name, layer in vars(nn).items():
        if inspect.isclass(layer) and issubclass(layer, nn.Module) and name not in builders:
            if issubclass(layer, nn.modules.lazy.LazyModuleMixin):
                builders[name] = partial(_after_first_call, layer)
            elif _holds_tensors(layer):
                builders[name] = partial(_called, layer)
    for name, function in vars(nn.init).items():
        if inspect.isfunction(function) and name.endswith("_") and not name.startswith("_"):
            builders[f"init.{name}"] = partial(_initialised, function)
    for name, wrap in _WRAPPERS.items():
        builders[name] = lambda wrap=wrap: wrap(nn.Linear(24, 24))
    return [Case(name, build) for name, build in builders.items()]


def _holds_tensors(layer: type[nn.Module]) -> bool:
    """Exactly these take a dtype. An abstract base is left to its subclasses."""
    return "dtype" in inspect.signature(layer).parameters and not layer.__name__.endswith("Base")


def _called(function: Callable[..., Any], *first: Any) -> Any:
    parameters = list(inspect.signature(function).parameters.values())[len(first) :]
    required = [each.name for each in parameters if each.default is each.empty]
    return function(*first, **{name: _ARGUMENTS[name] for name in required})


def _after_first_call(lazy: type[nn.Module]) -> nn.Module:
    layer, suffix = _called(lazy), lazy.__name__[-2:]
    dimensions = int(suffix[0]) if suffix[0].isdigit() else 0
    layer(torch.arange(2 * 8 * 4.0**dimensions).view(2, 8, *[4] * dimensions))
    return layer


def _initialised(function: Callable[..., Any]) -> nn.Module:
    layer = nn.Conv1d(8, 12, 3) if function is nn.init.dirac_ else nn.Linear(24, 40)
    _called(function, layer.weight)
    return layer
