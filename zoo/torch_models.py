"""How the sweep builds and reads PyTorch models."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zoo.cases import Case, Framework, Tensor

_MACHINERY = frozenset(vars(nn.Module()))


def tensors(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        held = {
            "parameter": module._parameters,
            "buffer": module._buffers,
            "attribute": {k: v for k, v in vars(module).items() if k not in _MACHINERY},
        }
        for kind, values in held.items():
            for name, tensor in _nested(prefix, values):
                saved = name.rpartition(".")[2] not in module._non_persistent_buffers_set
                found[name] = read(tensor, kind if saved else f"non-persistent {kind}")
    return found


def _nested(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name.lstrip("."), value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(f"{name}.{key}", each)


def read(tensor: torch.Tensor, kind: str) -> Tensor:
    values = None
    if not (nn.parameter.is_lazy(tensor) or tensor.is_meta):
        data = tensor.detach().to_dense()
        values = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    # An attribute that was computed from a parameter has no history once it is filled.
    trainable = tensor.requires_grad and kind != "attribute"
    kind = f"{kind} {type(tensor).__name__}"
    return Tensor(values, str(tensor.dtype), trainable, id(tensor), kind)


@contextmanager
def _unwritten_memory_is_nan() -> Iterator[None]:
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _family(module: str) -> Callable[[], list[Case]]:
    def cases() -> list[Case]:
        with _unwritten_memory_is_nan():  # Its first use imports much, so do that before forking.
            torch.empty(1, 1, device="meta").tril()
        return importlib.import_module(f"zoo.{module}").cases()

    return cases


FRAMEWORK = Framework(
    backend="torch",
    seed=torch.default_generator.manual_seed,
    tensors=tensors,
    families={
        "torch.nn": _family("torch_layers"),
        "peft": _family("peft_models"),
        "transformers": _family("transformers_models"),
        "timm": _family("timm_models"),
    },
    plainly=_unwritten_memory_is_nan,
)
